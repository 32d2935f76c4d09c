"""The functions on torch tensors."""

import math
from dataclasses import replace
from types import SimpleNamespace

import pytest

import pycudnn
from pycudnn import Options
from pycudnn.problem import DIRECTIONS
from tests.support.calls import call_function
from tests.support.oracle import Oracle, chosen_algorithms
from tests.support.problems import random_problem
from tests.support.tensors import as_float64, tensors_of

pytestmark = pytest.mark.gpu

FAMILIES = ["graph", "fixed", "loop"]


@pytest.mark.quick
@pytest.mark.parametrize("algorithm", [None, *FAMILIES])
def test_a_pointwise_weight_keeps_its_strides_and_never_decides_the_layout(torch, algorithm):
    w = torch.randn(64, 64, 1, 1, device="cuda")
    x = torch.randn(2, 64, 10, 10, device="cuda")
    expected = torch.einsum("nchw,kc->nkhw", x.double(), w[:, :, 0, 0].double()).float()
    for memory_format, strides in (
        (torch.channels_last, (6400, 1, 640, 64)),
        (torch.contiguous_format, (6400, 100, 10, 1)),
    ):
        y = pycudnn.conv(x.contiguous(memory_format=memory_format), w, options=Options(algorithm=algorithm))
        assert y.stride() == strides
        assert w.stride() == (64, 1, 1, 1)
        torch.testing.assert_close(y, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("depthwise", [False, True])
@pytest.mark.seeds(32)
def test_results_are_allocated_and_right(torch, depthwise, seed):
    problem = replace(random_problem(seed, depthwise, DIRECTIONS), dw_dtype=None, db_dtype=None)
    oracle = Oracle(problem, seed)
    inputs = {name: tensor.requires_grad_() for name, tensor in tensors_of(oracle, oracle.inputs).items()}
    with chosen_algorithms() as chosen:
        results = call_function(problem, inputs)
    assert results.keys() == oracle.outputs.keys()
    for name, result in results.items():
        assert (result.is_cuda, result.requires_grad, result.dtype) == (True, False, getattr(torch, problem.dtype))
        oracle.assert_right(name, as_float64(result), "+".join(chosen))


@pytest.mark.quick_when(groups=1)
@pytest.mark.parametrize("groups", [1, 8])
def test_an_expanded_gradient(torch, groups):
    x = torch.randn(2, 8, 9, 9, device="cuda", dtype=torch.float64, requires_grad=True)
    w = torch.randn(8, 8 // groups, 3, 3, device="cuda", dtype=torch.float64, requires_grad=True)
    y = torch.nn.functional.conv2d(x, w, groups=groups)
    dy = torch.ones((), device="cuda", dtype=torch.float64).expand_as(y)
    dx, dw, db = pycudnn.conv_backward(dy, x, w, groups=groups)
    torch.testing.assert_close((dx, dw), torch.autograd.grad(y.sum(), (x, w)))
    assert db.tolist() == [2 * 7 * 7] * 8
    assert torch.equal(pycudnn.conv_backward_bias(dy), db)


@pytest.mark.parametrize("algorithm", FAMILIES)
def test_float32_is_not_tf32_unless_allowed(torch, algorithm):
    x, w = torch.randn(8, 64, 16, 16, device="cuda"), torch.randn(128, 64, 1, 1, device="cuda")
    exact = torch.nn.functional.conv2d(x.double(), w.double())
    assert (pycudnn.conv(x, w, options=Options(algorithm=algorithm)) - exact).abs().max() < 1e-4


@pytest.mark.parametrize("groups", [1, 16])
def test_a_float16_sum_is_scaled_before_it_is_rounded(torch, groups):
    x = torch.full((8, 16, 32, 32), 16.0, device="cuda", dtype=torch.float16)
    dw = pycudnn.conv_backward_filter(x, x, (16, 16 // groups, 1, 1), groups=groups, alpha=2.0**-10)
    assert dw.unique().tolist() == [2048.0]


@pytest.mark.quick
def test_out_has_its_version_bumped(torch):
    x, w, out = (
        torch.randn(1, 4, 5, device="cuda"),
        torch.randn(4, 1, 1, device="cuda"),
        torch.empty(1, 4, 5, device="cuda"),
    )
    before = (x._version, out._version)
    assert pycudnn.conv(x, w, groups=4, out=out) is out
    assert (x._version, out._version) == (before[0], before[1] + 1)
    with torch.inference_mode():
        assert torch.equal(pycudnn.conv(x, w, groups=4, out=torch.empty_like(x)), out)


def test_the_search_leaves_out_alone(torch):
    one = torch.ones(1, 1, 1, device="cuda")
    pycudnn.clear_caches()
    assert pycudnn.conv(one, one, out=torch.ones_like(one), beta=1, options=Options(search="exhaustive")).item() == 2


@pytest.mark.quick
def test_an_empty_batch(torch):
    x, w = torch.empty(0, 5, 6, 8, device="cuda"), torch.randn(3, 5, 5, 6, device="cuda")
    y = pycudnn.conv(x, w)
    dx, dw, db = pycudnn.conv_backward(y, x, w)
    assert (y.shape, dx.shape) == ((0, 3, 2, 3), x.shape)
    assert torch.equal(dw, torch.zeros_like(w))
    assert db.tolist() == [0, 0, 0]


def test_mixed_devices_are_refused(torch):
    with pytest.raises(ValueError, match="w is on device='cpu' but x is on device='cuda:0'"):
        pycudnn.conv(torch.ones(1, 1, 4, device="cuda"), torch.ones(1, 1, 2))


def test_memory_is_taken_on_the_operands_device_while_torch_names_another(torch, monkeypatch):
    """That happens only with two GPUs, so torch's current device is made up."""
    from pycudnn._core import torch_private

    oracle = Oracle(pycudnn.Problem((4, 8, 6, 6), (8, 1, 3, 3), dtype="float32", groups=8, direction="backward_filter"))
    inputs, made_up = tensors_of(oracle, oracle.inputs), SimpleNamespace(device=1, allocated_on=set())
    empty = torch_private.empty_strided_cuda

    def exchange(index):
        made_up.device, before = index, made_up.device
        return before

    def allocate(*arguments):
        made_up.allocated_on.add(made_up.device)
        return empty(*arguments)

    with monkeypatch.context() as patched:
        patched.setattr(torch_private, "current_device", lambda: made_up.device)
        patched.setattr(torch_private, "empty_strided_cuda", allocate)
        patched.setattr(torch._C, "_cuda_getDevice", lambda: made_up.device)
        patched.setattr(torch.cuda, "_exchange_device", exchange)
        patched.setattr(torch.cuda, "_maybe_exchange_device", exchange)
        dw = call_function(oracle.problem, inputs)["dw"]
    assert (made_up.allocated_on, made_up.device) == ({0}, 1)
    oracle.assert_right("dw", as_float64(dw))


@pytest.mark.quick
def test_scratch_comes_from_the_allocator(torch):
    requests = []

    def allocator(nbytes, device, stream):
        requests.append((nbytes > 0, device, stream))
        return torch.empty(nbytes, dtype=torch.uint8, device=device)

    x = torch.ones(4, 8, 6, 6, device="cuda")
    with torch.cuda.stream(side := torch.cuda.Stream()):
        side.wait_stream(torch.cuda.default_stream())
        dw = pycudnn.conv_backward_filter(x, x, (8, 1, 1, 1), groups=8, options=Options(allocator=allocator))
        assert dw.unique().tolist() == [144]
    assert requests == [(True, 0, side.cuda_stream)]


@pytest.mark.parametrize("specialize", ["now", "never"])
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize(
    ("shape", "pad"),
    [
        *((shape, 1) for shape in ((1, 2, 33000, 33000), (70000, 8, 4, 4), (2, 70000, 4, 4), (3, 128, 2400, 2400))),
        # For the banded kernel.
        *((shape, 3) for shape in ((70000, 32, 8, 8), (16, 70000, 8, 8), (3, 128, 2400, 2400))),
    ],
)
def test_sizes_past_32_bits_and_past_a_grid_axis(torch, shape, pad, layout, specialize, request):
    if math.prod(shape) > 2**30:
        request.getfixturevalue("most_of_the_gpu")
    memory_format = torch.channels_last if layout == "channels_last" else torch.contiguous_format
    x = torch.empty(shape, dtype=torch.bfloat16, device="cuda", memory_format=memory_format).random_(0, 2)
    # Only the corner tap is set, so y is x moved by the padding, and every sum is a count.
    w = torch.zeros(shape[1], 1, 2 * pad + 1, 2 * pad + 1, dtype=torch.bfloat16, device="cuda")
    w[..., 0, 0] = 1
    shared = {"padding": pad, "groups": shape[1], "options": Options(specialize=specialize)}
    y = pycudnn.conv(x, w, **shared)
    assert torch.equal(y[..., pad:, pad:], x[..., :-pad, :-pad])
    assert not y[..., 0, :].any()
    dw, db = torch.empty_like(w, dtype=torch.float32), torch.empty(shape[1], device="cuda")
    dx = pycudnn.conv_backward(y, x, w, out=(None, dw, db), **shared).dx
    assert torch.equal(dx[..., :-pad, :-pad], x[..., :-pad, :-pad])
    counts = y.sum(3, dtype=torch.float32).sum((0, 2), dtype=torch.float64).float()
    alone = pycudnn.conv_backward_filter(x, y, w.shape, out=torch.empty_like(dw), **shared)
    for total in (dw[:, 0, 0, 0], alone[:, 0, 0, 0], db):
        torch.testing.assert_close(total, counts, rtol=1e-6, atol=0)
