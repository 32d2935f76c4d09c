"""The causal convolution on CUDA tensors. test_kernels.py has its kernels on operands of any strides."""

import subprocess
import sys
from unittest import mock

import numpy as np
import pytest

pytest.importorskip("torch")

import pycudnn
from pycudnn._causal import functions
from pycudnn._core.cache import NAMED_CACHES
from pycudnn._gpu import native
from pycudnn.torch import causal_conv1d_fn, causal_conv1d_update
from tests.support.frontend.causal import TestCausal, alone, modules, package
from tests.support.frontend.common import randn

pytestmark = pytest.mark.gpu

__all__ = ["TestCausal", "modules", "package"]


@pytest.fixture
def device(torch):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield "cuda"


@pytest.fixture
def compiler():
    return "inductor"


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
def test_models_of_transformers(torch, order):
    pytest.importorskip("transformers")
    subprocess.run([sys.executable, "-m", "tests.support.language_models", order, "cuda"], check=True)
