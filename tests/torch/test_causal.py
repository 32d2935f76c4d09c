"""The causal convolution in PyTorch, against F.conv1d on each sequence by itself."""

import re
import subprocess
import sys
from contextlib import nullcontext
from importlib.util import find_spec
from itertools import pairwise, permutations
from unittest import mock

import numpy as np
import pytest

torch = pytest.importorskip("torch")

from torch.autograd import forward_ad
from torch.nn import functional

import pycudnn
from pycudnn._causal import functions
from pycudnn._core.cache import NAMED_CACHES
from pycudnn._gpu import native
from pycudnn.torch import causal_conv1d_fn, causal_conv1d_update, causal_conv1d_varlen_states
from tests.support.causal_in_torch import alone
from tests.support.frontend import randn, serving

BOUNDS = [0, 9, 9, 11, 30]


@pytest.fixture(params=["plain", "operators", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """CPU tensors go through plain PyTorch, and again through the operators that a GPU gets."""
    if request.param == "cuda":
        request.getfixturevalue("torch")
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            yield "cuda"
    else:
        with serving("cpu") if request.param == "operators" else nullcontext():
            yield "cpu"


def with_gradients(results, leaves):
    torch.manual_seed(1)
    cotangents = [torch.randn(each.shape, dtype=each.dtype, device=each.device) for each in results]
    return *results, *torch.autograd.grad(results, leaves, cotangents)


@pytest.mark.parametrize("is_last", [False, True])
@pytest.mark.parametrize(("length", "width", "dilation"), [(40, 4, 1), (2, 4, 1), (21, 3, 4), (24, 1, 1)])
def test_rows_with_states(device, length, width, dilation, is_last):
    shapes = (2, length, 10) if is_last else (2, 10, length), (6, width), (6,), (2, 6, (width - 1) * dilation)
    wide, weight, bias, state = leaves = randn(device, *shapes)
    x = (wide.mT if is_last else wide)[:, 2:8]
    y, final = causal_conv1d_fn(x, weight, bias, None, state, True, activation="swish", dilation=dilation)
    assert (y.stride(1) == 1) == is_last
    expected = alone(x, weight, bias, state, dilation)
    torch.testing.assert_close(with_gradients((y, final), leaves), with_gradients(expected, leaves))


def test_packed_sequences_with_states_equal_each_on_its_own(device):
    x, weight, bias, states = leaves = randn(device, (1, 6, 30), (6, 4), (6,), (4, 6, 3))
    bounds = torch.tensor(BOUNDS, device=device)
    found = causal_conv1d_fn(x, weight, bias, None, states, True, activation="silu", cu_seqlens=bounds)
    parts = (alone(x[..., a:b], weight, bias, states[None, n]) for n, (a, b) in enumerate(pairwise(BOUNDS)))
    ys, finals = zip(*parts, strict=True)
    expected = torch.cat(ys, 2), torch.cat(finals)
    torch.testing.assert_close(with_gradients(found, leaves), with_gradients(expected, leaves))


def test_ids_with_padding_and_states(device):
    x, weight, bias, state = leaves = randn(device, (1, 6, 16), (6, 4), (6,), (1, 6, 3))
    ids = torch.tensor([[5] * 2 + [-1] * 3 + [0] * 9 + [7] * 2], device=device, dtype=torch.int32)
    found = causal_conv1d_fn(x, weight, bias, ids, state, True, activation="silu")
    first, padding, *others = x.split([2, 3, 9, 2], 2)
    (middle, _), (last, final) = (alone(each, weight, bias) for each in others)
    expected = torch.cat([alone(first, weight, bias, state)[0], 0 * padding, middle, last], 2), final
    torch.testing.assert_close(with_gradients(found, leaves), with_gradients(expected, leaves))


def test_tokens_in_no_sequence_give_zeros(device):
    x, weight, bias = randn(device, (1, 6, 12), (6, 4), (6,))
    bounds = torch.tensor([2, 9], device=device)
    y, final = causal_conv1d_fn(x, weight, bias, None, None, True, None, "silu", cu_seqlens=bounds)
    inside, expected_final = alone(x[..., 2:9], weight, bias)
    torch.testing.assert_close((y, final), (functional.pad(inside, (2, 3)), expected_final))


def test_chunks_may_pass_one_state_along_in_place(device):
    x, weight, bias = (each.detach() for each in randn(device, (2, 6, 20), (6, 4), (6,)))
    state = x.new_zeros(2, 6, 3)
    chunks = [causal_conv1d_fn(each, weight, bias, None, state, True, state, "silu")[0] for each in x.split(2, 2)]
    torch.testing.assert_close((torch.cat(chunks, 2), state), alone(x, weight, bias))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("is_compiled", [False, True])
def test_states_that_are_overwritten_still_give_the_gradients(device, compiler, is_compiled):
    def chunk(x, weight, bias, state):
        return causal_conv1d_fn(x, weight, bias, None, state, True, state, "silu")[0]

    torch.compiler.reset()
    run = torch.compile(chunk, backend=compiler, fullgraph=True) if is_compiled else chunk
    x, weight, bias, first = leaves = randn(device, (2, 6, 8), (6, 4), (6,), (2, 6, 3))
    state = first.clone()
    y = torch.cat([run(each, weight, bias, state) for each in x.split(4, 2)], 2)
    expected = with_gradients(alone(x, weight, bias, first), leaves)
    torch.testing.assert_close(with_gradients((y, state), leaves), expected)


@pytest.mark.quick
def test_a_packed_sequence_may_overwrite_its_state_too(device):
    x, weight, bias, first = leaves = randn(device, (1, 6, 8), (6, 4), (6,), (1, 6, 3))
    state, bounds = first.clone(), torch.tensor([0, 8], device=device)
    found = causal_conv1d_fn(x, weight, bias, None, state, True, state, "silu", cu_seqlens=bounds)
    torch.testing.assert_close(with_gradients(found, leaves), with_gradients(alone(*leaves), leaves))


def test_a_state_that_is_carried_under_autocast_keeps_its_dtype(device):
    x, weight, state = (each.detach() for each in randn(device, (2, 8, 5), (8, 4), (2, 8, 3), dtype=torch.float32))
    with torch.autocast(device, torch.bfloat16):
        expected = causal_conv1d_fn(x, weight, initial_states=state)
        y, final = causal_conv1d_fn(x, weight, None, None, state, True, state)
    assert final is state
    torch.testing.assert_close((y, state), (expected, x[..., 2:].bfloat16().float()), rtol=0, atol=0)


@pytest.mark.quick
def test_autograd_notices_that_a_step_overwrote_a_state_which_it_saved(device):
    x, weight, state = randn(device, (2, 6), (6, 4), (2, 6, 4))
    loss = ((state := state.detach()) * weight).sum()
    with torch.no_grad():
        causal_conv1d_update(x, state, weight)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.quick
def test_a_prompt_and_the_steps_after_it_give_the_gradients_of_the_whole(device):
    x, weight, bias, first = leaves = randn(device, (2, 6, 8), (6, 4), (6,), (2, 6, 3))
    state = first.clone()
    outputs = [causal_conv1d_fn(x[..., :6], weight, bias, None, state, activation="silu")]
    state.copy_(x[..., 3:6])
    outputs += [causal_conv1d_update(each, state, weight, bias, "silu") for each in x[..., 6:].split(1, 2)]
    expected = with_gradients(alone(x, weight, bias, first), leaves)
    torch.testing.assert_close(with_gradients((torch.cat(outputs, 2), state), leaves), expected)


def test_second_derivatives(device):
    def penalised(function):
        y, final = function(x, weight, bias, x[..., :3].cos())
        gradients = torch.autograd.grad(y.square().sum() + final.sin().sum(), leaves, create_graph=True)
        return with_gradients(gradients, leaves)

    def ours(x, weight, bias, state):
        return causal_conv1d_fn(x, weight, bias, None, state, True, None, "silu")

    x, weight, bias = leaves = randn(device, (2, 6, 5), (6, 4), (6,))
    torch.testing.assert_close(penalised(ours), penalised(alone))


@pytest.mark.parametrize("with_gradient", [False, True])
@pytest.mark.parametrize("is_ring", [False, True])
@pytest.mark.parametrize("step", [1, 7])
def test_decoding_equals_the_whole_sequence(device, step, is_ring, with_gradient):
    x, weight, bias = leaves = randn(device, (3, 6, 14), (6, 4), (6,))
    states, slots = x.new_zeros(5, 6, 5), torch.tensor([3, -1, 0], device=device, dtype=torch.int32)
    counts, outputs = torch.tensor([0, 1, 13], device=device, dtype=torch.int32), []
    for tokens in x.split(step, 2):
        with torch.set_grad_enabled(with_gradient):
            y = causal_conv1d_update(
                tokens.squeeze(2), states, weight, bias, "silu", counts if is_ring else None, slots
            )
        outputs.append(y.reshape(tokens.shape))
        counts += step
    found, expected = [torch.cat(outputs, 2)], [alone(x, weight, bias)[0] * (slots >= 0)[:, None, None]]
    if with_gradient:
        found, expected = with_gradients(found, leaves), with_gradients(expected, leaves)
    torch.testing.assert_close(found, expected)
    newest_last = states[0].roll(-int(counts[2]) * is_ring, 1)
    assert (torch.equal(newest_last, x[2, :, -5:]), bool(states[[1, 2, 4]].any())) == (True, False)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_decoding_carries_a_tangent(device):
    x, tangent, weight = (each.detach() for each in randn(device, (2, 6), (2, 6), (6, 4)))
    with forward_ad.dual_level():
        y = causal_conv1d_update(forward_ad.make_dual(x, tangent), x.new_zeros(2, 6, 3), weight)
        torch.testing.assert_close(forward_ad.unpack_dual(y).tangent, tangent * weight[:, -1])


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_a_trace_holds_only_the_operators_of_torch(device):
    def layer(x, weight):
        y, states = causal_conv1d_fn(x, weight, return_final_states=True)
        return causal_conv1d_update(y, states, weight)

    first, second, weight = (each.detach() for each in randn(device, (2, 6, 5), (2, 6, 5), (6, 4)))
    traced = torch.jit.trace(layer, (first, weight))
    assert "pycudnn::" not in str(traced.graph)
    torch.testing.assert_close(traced(second, weight), layer(second, weight))


@pytest.mark.parametrize(
    ("dtype", "state_dtype"), list(permutations((torch.float16, torch.bfloat16, torch.float32), 2)), ids=str
)
def test_the_state_of_decoding_has_a_dtype_of_its_own(device, dtype, state_dtype):
    x, state, weight, bias = (each.detach() for each in randn(device, (2, 8, 2), (2, 8, 3), (8, 4), (8,)))
    x, state, weight, bias = x.to(dtype), state.to(state_dtype), weight.float(), bias.float()
    y, final = alone(*(each.double() for each in (x, weight, bias, state)))
    torch.testing.assert_close(causal_conv1d_update(x, state, weight, bias, "silu"), y.to(dtype))
    torch.testing.assert_close(state, final.to(state_dtype), rtol=0, atol=0)


def test_the_last_tokens_of_packed_sequences(device):
    (x,), bounds = randn(device, (30, 6)), torch.tensor(BOUNDS, device=device, dtype=torch.int32)
    expected = torch.stack([functional.pad(x[a:b].mT, (5, 0))[:, -5:] for a, b in pairwise(BOUNDS)])
    for each in (x.detach(), x):
        states = causal_conv1d_varlen_states(each, bounds, 5)
        assert (torch.equal(states, expected), states.stride(1)) == (True, 1)
    torch.testing.assert_close(with_gradients([states], [x]), with_gradients([expected], [x]))


@pytest.mark.quick
def test_the_package_casts_nothing_under_autocast(device, package):
    x, weight, bias = (each.detach() for each in randn(device, (2, 8, 20), (8, 4), (8,), dtype=torch.float32))
    state = x.new_zeros(2, 8, 3, dtype=torch.bfloat16)
    with torch.autocast(device, torch.bfloat16):
        y = package.causal_conv1d_fn(x, weight, bias, activation="silu")
        first = package.causal_conv1d_update(x[..., 0], state, weight, bias, "silu")
    torch.testing.assert_close((y, first), (alone(x, weight, bias)[0], y[..., 0]))


@pytest.mark.parametrize(("width", "dtype"), [(33, torch.float64), (4, torch.float32)])
def test_the_package_takes_what_the_kernels_do_not(device, package, width, dtype):
    x, weight, bias = (each.detach() for each in randn(device, (2, 6, 9), (6, width), (6,)))
    x = x.to(dtype)
    y, state = package.causal_conv1d_fn(x[..., :8], weight, bias, None, None, True, None, "silu")
    last = package.causal_conv1d_update(x[..., 8:], state, weight, bias, "silu")
    torch.testing.assert_close(torch.cat([y, last], 2), alone(x.double(), weight, bias)[0].to(dtype))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("is_compiled", [False, True])
def test_the_functions_that_mamba_ssm_calls_write_into_its_slices(device, compiler, package, is_compiled):
    raw = package.cpp_functions

    def layer(xz, weight, bias, first, dy):
        x, dxz, state = xz.transpose(0, 1)[:, :6], torch.zeros_like(xz), first.clone()
        y = raw.causal_conv1d_fwd_function(x, weight, bias, None, state, state, True)
        _, *others = raw.causal_conv1d_bwd_function(
            x, weight, bias, dy, None, first, None, dxz.transpose(0, 1)[:, :6], True, True
        )
        step = raw.causal_conv1d_update_function(dy, state, weight, bias, True, None, None)
        return y, dxz, *others, step, state

    torch.compiler.reset()
    *leaves, dy = randn(device, (12, 2, 9), (6, 4), (6,), (2, 6, 3), (2, 6, 9))
    run = torch.compile(layer, backend=compiler, fullgraph=True) if is_compiled else layer
    found = run(*(each.detach() for each in (*leaves, dy)))
    y, state = alone(leaves[0].transpose(0, 1)[:, :6], *leaves[1:])
    torch.testing.assert_close(found, (y, *torch.autograd.grad(y, leaves, dy), *alone(dy, *leaves[1:3], state)))
    assert found[0].stride() == (9, 18, 1)


def test_autocast_leaves_the_weights_in_float32(device):
    x, weight, bias = leaves = randn(device, (2, 8, 20), (8, 4), (8,), dtype=torch.float32)
    state = x.new_zeros(2, 8, 3, dtype=torch.bfloat16)
    with torch.autocast(device, torch.bfloat16):
        y = causal_conv1d_fn(x, weight, bias, activation="silu")
        first = causal_conv1d_update(x[..., 0], state, weight, bias, "silu")
    torch.testing.assert_close(y, alone(x.bfloat16().float(), weight, bias)[0].bfloat16())
    torch.testing.assert_close(first, y[..., 0])
    assert {each.dtype for each in torch.autograd.grad(y.sum(), leaves)} == {torch.float32}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_they_compile_once_for_every_length_without_a_break(device, compiler):
    def layer(projection, weight, bias, ids):
        y, states = causal_conv1d_fn(projection[..., :6].mT, weight, bias, ids, None, True, None, "silu")
        states = states.detach().clone()
        with torch.no_grad():
            step = causal_conv1d_update(y[..., -1], states, weight, bias)
        return 2 * y, causal_conv1d_update(y[..., -2:], states.clone(), weight, bias), step, states

    torch.compiler.reset()
    compiled = torch.compile(layer, backend=compiler, fullgraph=True, dynamic=True)
    for length in (11, 17, 40):
        leaves = randn(device, (2, length, 9), (6, 4), (6,))
        ids = (torch.arange(length, device=device, dtype=torch.int32) // 7).repeat(2, 1)
        with torch.compiler.set_stance("default" if length == 11 else "fail_on_recompile"):
            both = compiled(*leaves, ids), layer(*leaves, ids)
        torch.testing.assert_close(*((with_gradients(each[:2], leaves), each[2:]) for each in both))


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
        ({"conv_state": ((2, 6, 4), torch.float64)}, "conv_state.dtype='float64'"),
        ({"conv_state": (2, 6, 4), "cache_seqlens": ((3,), torch.int32)}, "cache_seqlens.shape=(3,) must be (2,)"),
    ],
)
def test_an_error_names_the_argument_before_anything_is_written(device, changes, message):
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


@pytest.mark.gpu
@pytest.mark.parametrize("is_last", [False, pytest.param(True, marks=pytest.mark.quick)])
def test_a_layer_of_full_size_is_right_and_repeats(torch, is_last):
    shape = (2, 2048, 1056) if is_last else (2, 1056, 2048)
    (x,), (weight, bias) = (
        randn("cuda", shape, dtype=torch.bfloat16),
        randn("cuda", (1056, 4), (1056,), dtype=torch.float32),
    )
    x, dy = x.mT if is_last else x, torch.randn(2, 1056, 2048, device="cuda").bfloat16()
    runs = [causal_conv1d_fn(x, weight, bias, activation="silu") for _ in range(2)]
    first, second = ((y, *torch.autograd.grad(y, (x, weight, bias), dy)) for y in runs)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    exact = [each.detach().double().requires_grad_() for each in (x, weight, bias)]
    y, _ = alone(*exact)
    for found, expected in zip(first, (y, *torch.autograd.grad(y, exact, dy.double())), strict=True):
        rtol, atol = (2**-8, 1e-5) if found.dtype == torch.bfloat16 else (1e-5, 2e-4)
        torch.testing.assert_close(found.double(), expected, rtol=rtol, atol=atol)


@pytest.mark.gpu
@pytest.mark.usefixtures("most_of_the_gpu")
def test_offsets_past_2_to_the_31(torch):
    x = torch.zeros(1, 2**19 + 64, 4096, device="cuda", dtype=torch.bfloat16).mT
    weight, bias = randn("cuda", (4096, 4), (4096,), dtype=torch.float32)
    end = x[..., -40:]
    end[..., 3:].normal_()
    y = pycudnn.causal_conv1d(x, weight, bias, activation="silu")
    assert torch.equal(y[..., -40:], pycudnn.causal_conv1d(end, weight, bias, activation="silu"))
    del y
    whole, part = (pycudnn.causal_conv1d_backward(each, each, weight, bias, activation="silu") for each in (x, end))
    torch.testing.assert_close((whole.dx[..., -40:], *whole[1:3]), part[:3], rtol=1e-4, atol=1e-3)


@pytest.mark.gpu
@pytest.mark.quick
@pytest.mark.parametrize("with_gradient", [False, True])
def test_a_decode_step_and_a_packed_pass_can_be_captured(torch, with_gradient):
    x, weight, bias, states = (each.detach() for each in randn("cuda", (1, 64, 30), (64, 4), (64,), (3, 64, 4)))
    weight.requires_grad_(with_gradient)
    bounds, slots = torch.tensor([0, 10, 30], device="cuda"), torch.tensor([0], device="cuda")

    def step(states):
        y = causal_conv1d_fn(x, weight, bias, cu_seqlens=bounds)
        return y, causal_conv1d_update(x[..., 0], states, weight, bias, "silu", None, slots), states

    step(states)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = step(states)
    bounds[1], slots[0] = 17, 2
    expected = step(states.clone())
    graph.replay()
    torch.testing.assert_close(captured, expected, rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.quick
def test_a_step_that_c_repeats_can_be_captured_after_python_has_evicted_it(torch, monkeypatch):
    x, weight, bias, first = (each.detach() for each in randn("cuda", (2, 64, 1), (64, 4), (64,), (2, 64, 3)))
    states = first.clone()
    pycudnn.clear_caches()
    for name in ("calls", "plans"):
        monkeypatch.setattr(NAMED_CACHES[name], "limit", 2)
    with mock.patch.object(functions, "run", wraps=functions.run) as in_python:
        for _ in range(3):
            causal_conv1d_update(x, states.copy_(first), weight, bias, "silu")
    assert in_python.call_count == (1 if native.library() else 3)
    for batch in range(3, 6):
        causal_conv1d_update(x.new_zeros(batch, 64, 1), x.new_zeros(batch, 64, 3), weight, bias, "silu")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = causal_conv1d_update(x, states, weight, bias, "silu")
    states.copy_(first)
    graph.replay()
    torch.testing.assert_close((y, states), alone(x, weight, bias, first))


@pytest.mark.gpu
@pytest.mark.parametrize("library", [pytest.param("cupy", marks=pytest.mark.quick), "jax.numpy"])
def test_other_arrays(library, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    module, rng = pytest.importorskip(library), np.random.default_rng(0)
    arrays = (
        *(rng.standard_normal(shape, np.float32) for shape in ((2, 8, 20), (8, 4), (8,))),
        np.int32(rng.integers(2, size=(2, 20))),
    )
    found = pycudnn.causal_conv1d(*map(module.asarray, arrays), return_final_states=True)
    for ours, expected in zip(found, pycudnn.causal_conv1d(*arrays, return_final_states=True), strict=True):
        np.testing.assert_allclose(ours.tolist(), expected, atol=1e-5)


@pytest.mark.parametrize("order", ["model_first", "package_first"])
@pytest.mark.parametrize("device", ["plain", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
def test_models_of_transformers(device, order):
    if find_spec("transformers") is None:
        pytest.skip("needs transformers")
    subprocess.run([sys.executable, "-m", "tests.support.language_models", order, device], check=True)
