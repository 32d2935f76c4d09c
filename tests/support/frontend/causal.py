"""The causal convolution in PyTorch, against F.conv1d on each sequence by itself."""

import re
from itertools import pairwise

import pytest
import torch
from torch.nn import functional

import pycudnn
from pycudnn.torch import causal_conv1d_fn, causal_conv1d_update, causal_conv1d_varlen_states
from tests.support.frontend.common import randn

BOUNDS = [0, 9, 9, 11, 30]


def alone(x, weight, bias, state=None, dilation=1):
    """y and the final state."""
    reach = (weight.shape[1] - 1) * dilation
    line = functional.pad(x, (reach, 0)) if state is None else torch.cat([state, x], 2)
    # One more token, since conv1d refuses an empty result.
    z = functional.conv1d(functional.pad(line, (0, 1)), weight[:, None], bias, dilation=dilation, groups=len(weight))
    return functional.silu(z[..., :-1]), line[..., line.shape[2] - reach :]


def with_gradients(results, leaves):
    torch.manual_seed(1)
    cotangents = [torch.randn(each.shape, dtype=each.dtype, device=each.device) for each in results]
    return *results, *torch.autograd.grad(results, leaves, cotangents)


class TestCausal:
    @pytest.mark.parametrize("is_last", [False, True])
    @pytest.mark.parametrize(("length", "width", "dilation"), [(40, 4, 1), (2, 4, 1), (21, 3, 4), (24, 1, 1)])
    def test_rows_with_states(self, device, length, width, dilation, is_last):
        shapes = (2, length, 10) if is_last else (2, 10, length), (6, width), (6,), (2, 6, (width - 1) * dilation)
        wide, weight, bias, state = leaves = randn(device, *shapes)
        x = (wide.mT if is_last else wide)[:, 2:8]
        y, final = causal_conv1d_fn(x, weight, bias, None, state, True, activation="swish", dilation=dilation)
        assert (y.stride(1) == 1) == is_last
        expected = alone(x, weight, bias, state, dilation)
        torch.testing.assert_close(with_gradients((y, final), leaves), with_gradients(expected, leaves))

    def test_packed_sequences_with_states_equal_each_on_its_own(self, device):
        x, weight, bias, states = leaves = randn(device, (1, 6, 30), (6, 4), (6,), (4, 6, 3))
        bounds = torch.tensor(BOUNDS, device=device)
        found = causal_conv1d_fn(x, weight, bias, None, states, True, activation="silu", cu_seqlens=bounds)
        parts = (alone(x[..., a:b], weight, bias, states[None, n]) for n, (a, b) in enumerate(pairwise(BOUNDS)))
        ys, finals = zip(*parts, strict=True)
        expected = torch.cat(ys, 2), torch.cat(finals)
        torch.testing.assert_close(with_gradients(found, leaves), with_gradients(expected, leaves))

    def test_ids_with_padding_and_states(self, device):
        x, weight, bias, state = leaves = randn(device, (1, 6, 16), (6, 4), (6,), (1, 6, 3))
        ids = torch.tensor([[5] * 2 + [-1] * 3 + [0] * 9 + [7] * 2], device=device, dtype=torch.int32)
        found = causal_conv1d_fn(x, weight, bias, ids, state, True, activation="silu")
        first, padding, *others = x.split([2, 3, 9, 2], 2)
        (middle, _), (last, final) = (alone(each, weight, bias) for each in others)
        expected = torch.cat([alone(first, weight, bias, state)[0], 0 * padding, middle, last], 2), final
        torch.testing.assert_close(with_gradients(found, leaves), with_gradients(expected, leaves))

    def test_tokens_in_no_sequence_give_zeros(self, device):
        x, weight, bias = randn(device, (1, 6, 12), (6, 4), (6,))
        bounds = torch.tensor([2, 9], device=device)
        y, final = causal_conv1d_fn(x, weight, bias, None, None, True, None, "silu", cu_seqlens=bounds)
        inside, expected_final = alone(x[..., 2:9], weight, bias)
        torch.testing.assert_close((y, final), (functional.pad(inside, (2, 3)), expected_final))

    def test_chunks_may_pass_one_state_along_in_place(self, device):
        x, weight, bias = (each.detach() for each in randn(device, (2, 6, 20), (6, 4), (6,)))
        state = x.new_zeros(2, 6, 3)
        chunks = [causal_conv1d_fn(each, weight, bias, None, state, True, state, "silu")[0] for each in x.split(2, 2)]
        torch.testing.assert_close((torch.cat(chunks, 2), state), alone(x, weight, bias))

    @pytest.mark.parametrize("is_ring", [False, True])
    @pytest.mark.parametrize("step", [1, 7])
    def test_decoding_equals_the_whole_sequence(self, device, step, is_ring):
        x, weight, bias = randn(device, (3, 6, 14), (6, 4), (6,))
        states, slots = x.new_zeros(5, 6, 5), torch.tensor([3, -1, 0], device=device, dtype=torch.int32)
        counts, outputs = torch.tensor([0, 1, 13], device=device, dtype=torch.int32), []
        for tokens in x.detach().split(step, 2):
            y = causal_conv1d_update(
                tokens.squeeze(2), states, weight, bias, "silu", counts if is_ring else None, slots
            )
            outputs.append(y.reshape(tokens.shape))
            counts += step
        assert not y.requires_grad
        torch.testing.assert_close(torch.cat(outputs, 2), alone(x, weight, bias)[0] * (slots >= 0)[:, None, None])
        newest_last = states[0].roll(-int(counts[2]) * is_ring, 1)
        assert (torch.equal(newest_last, x[2, :, -5:]), bool(states[[1, 2, 4]].any())) == (True, False)

    def test_the_last_tokens_of_packed_sequences(self, device):
        (x,) = randn(device, (30, 6))
        states = causal_conv1d_varlen_states(x, torch.tensor(BOUNDS, device=device, dtype=torch.int32), 5)
        expected = torch.stack([functional.pad(x[a:b].mT, (5, 0))[:, -5:] for a, b in pairwise(BOUNDS)])
        assert (torch.equal(states, expected), states.stride(1)) == (True, 1)

    def test_autocast_leaves_the_weights_in_float32(self, device):
        x, weight, bias = leaves = randn(device, (2, 8, 20), (8, 4), (8,), dtype=torch.float32)
        state = x.new_zeros(2, 8, 3, dtype=torch.bfloat16)
        with torch.autocast(device, torch.bfloat16):
            y = causal_conv1d_fn(x, weight, bias, activation="silu")
            first = causal_conv1d_update(x[..., 0], state, weight, bias, "silu")
        torch.testing.assert_close(y, alone(x.bfloat16().float(), weight, bias)[0].bfloat16())
        torch.testing.assert_close(first, y[..., 0])
        assert {each.dtype for each in torch.autograd.grad(y.sum(), leaves)} == {torch.float32}

    @pytest.mark.filterwarnings("ignore::DeprecationWarning")
    def test_they_compile_once_for_every_length_without_a_break(self, device, compiler):
        def layer(projection, weight, bias, ids):
            y, states = causal_conv1d_fn(projection[..., :6].mT, weight, bias, ids, None, True, None, "silu")
            states = states.detach().clone()
            return 2 * y, causal_conv1d_update(y[..., -1].detach(), states, weight, bias), states

        torch.compiler.reset()
        compiled = torch.compile(layer, backend=compiler, fullgraph=True, dynamic=True)
        for length in (11, 17, 40):
            leaves = randn(device, (2, length, 9), (6, 4), (6,))
            ids = (torch.arange(length, device=device, dtype=torch.int32) // 7).repeat(2, 1)
            with torch.compiler.set_stance("default" if length == 11 else "fail_on_recompile"):
                (y, *rest), (eager, *eager_rest) = compiled(*leaves, ids), layer(*leaves, ids)
            torch.testing.assert_close(
                (with_gradients([y], leaves), rest), (with_gradients([eager], leaves), eager_rest)
            )

    @pytest.mark.parametrize(
        ("changes", "message"),
        [
            ({"x": (6, 9)}, "x.shape=(6, 9) must be (batch, channels, length)"),
            ({"x": None}, "x is a NoneType"),
            ({"weight": (6, 1, 4)}, "weight.shape=(6, 1, 4) must be (channels, width)"),
            ({"weight": (5, 4)}, "weight.shape=(5, 4) must be (6, 4)"),
            ({"weight": (6, 33)}, "a width of 1 to 32"),
            ({"weight": ((6, 4), torch.float64)}, "weight.dtype='float64'"),
            ({"bias": (7,)}, "bias.shape=(7,) must be (6,)"),
            ({"bias": ((6,), torch.float32, "meta")}, "bias is on device='meta'"),
            ({"seq_idx": (2, 9)}, "seq_idx.dtype='float32' must be one of int32, int64"),
            ({"seq_idx": ((2, 8), torch.int32)}, "seq_idx.shape=(2, 8) must be (2, 9)"),
            ({"cu_seqlens": ((3,), torch.int32)}, "must have a batch of 1"),
            ({"seq_idx": ((2, 9), torch.int32), "cu_seqlens": ((3,), torch.int32)}, "give only one"),
            ({"initial_states": (2, 6, 4)}, "initial_states.shape=(2, 6, 4) must be (2, 6, 3)"),
            ({"initial_states": ((2, 6, 3), torch.float16)}, "initial_states.dtype='float16' must be 'float32'"),
            ({"final_states_out": (1, 6, 3), "return_final_states": True}, "final_states_out.shape=(1, 6, 3)"),
            ({"activation": "relu"}, "activation='relu'"),
            ({"dilation": 0}, "dilation=0"),
            ({"conv_state": (2, 6, 2)}, "conv_state.shape=(2, 6, 2) must be (slots, channels, at least 3)"),
            ({"conv_state": (3, 6, 4)}, "conv_state.shape=(3, 6, 4) must be (2, 6, 4)"),
            ({"conv_state": ((2, 6, 4), torch.float16)}, "conv_state.dtype='float16'"),
            ({"conv_state": (2, 6, 4), "cache_seqlens": ((3,), torch.int32)}, "cache_seqlens.shape=(3,) must be (2,)"),
        ],
    )
    def test_an_error_names_the_argument_before_anything_is_written(self, device, changes, message):
        def made(shape, dtype=torch.float32, device=device):
            return torch.ones(shape, dtype=dtype, device=device)

        given = {"x": (2, 6, 9), "weight": (6, 4)} | changes
        for name, value in given.items():
            if isinstance(value, tuple):
                given[name] = made(*value) if isinstance(value[0], tuple) else made(value)
        if given["x"] is not None:
            given["x"] += 1
        with pytest.raises((pycudnn.ArgumentError, pycudnn.ArgumentTypeError), match=re.escape(message)):
            (causal_conv1d_update if "conv_state" in given else causal_conv1d_fn)(**given)
        assert all((given[name] == 1).all() for name in given.keys() & {"conv_state", "final_states_out"})
