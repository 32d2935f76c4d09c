"""CuPy, JAX, the two exchange protocols and raw memory."""

import gc
import weakref
from contextlib import nullcontext

import numpy as np
import pytest

import pycudnn
from pycudnn import reference

pytestmark = pytest.mark.gpu

RNG = np.random.default_rng(0)
X, W = (RNG.integers(-4, 5, shape).astype(np.float32) for shape in ((2, 4, 7, 7), (6, 2, 3, 3)))
Y = reference.conv(X, W, groups=2)


class OnlyDlpack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class OnlyInterface:
    def __init__(self, array):
        self._array = array
        self.__cuda_array_interface__ = array.__cuda_array_interface__


def assert_is_y(values):
    np.testing.assert_allclose(values, Y, rtol=0, atol=1e-3)


@pytest.mark.quick
def test_cupy_on_its_current_stream_and_on_another():
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True) as stream:
        x, w = (
            cupy.asarray(X.transpose(0, 2, 3, 1).copy()).transpose(0, 3, 1, 2),
            cupy.asarray(W[..., ::-1].copy())[..., ::-1],
        )
        y = pycudnn.conv(x, w, groups=2)
        assert (type(y), y.strides[1]) == (cupy.ndarray, 4)
        assert_is_y(y.get())
    y = pycudnn.conv(x, w, groups=2, stream=stream.ptr)
    stream.synchronize()
    assert_is_y(y.get())


def test_jax_results_are_complete_and_its_arrays_never_written(monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    x, w = jax.numpy.asarray(X), jax.numpy.asarray(W)
    y = pycudnn.conv(x, w, groups=2)
    assert isinstance(y, jax.Array)
    assert y.devices() == x.devices()
    assert_is_y(np.asarray(y))
    with pytest.raises(ValueError, match="out is read-only"):
        pycudnn.conv(x, w, groups=2, out=y)


@pytest.mark.quick
@pytest.mark.parametrize("wrap", [OnlyDlpack, OnlyInterface, lambda t: pycudnn.View(t.data_ptr(), t.shape, t.dtype)])
def test_other_arrays_give_an_array_that_exports_both_protocols(torch, wrap):
    x, w = torch.tensor(X, device="cuda"), torch.tensor(W, device="cuda")
    y = pycudnn.conv(wrap(x), wrap(w), groups=2)
    assert isinstance(y, pycudnn.Array)
    exports = torch.from_dlpack(y), torch.as_tensor(OnlyInterface(y), device="cuda")
    assert pycudnn.conv_backward_bias(y).shape == (6,)
    del y
    gc.collect()
    for exported in exports:
        assert_is_y(exported.cpu().numpy())


@pytest.mark.quick
def test_a_mixture_waits_for_each_producer(torch):
    cupy = pytest.importorskip("cupy")
    x, w, late = cupy.asarray(X), torch.tensor(W, device="cuda"), torch.zeros(W.shape, device="cuda")
    pycudnn.conv(x, late, groups=2)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        y = pycudnn.conv(x, late.copy_(w), groups=2)
    assert isinstance(y, cupy.ndarray)
    assert_is_y(y.get())


@pytest.mark.parametrize("enclosed", [False, True])
def test_cupys_current_stream_is_left_as_found(enclosed):
    cupy = pytest.importorskip("cupy")
    x, w = cupy.asarray(X), cupy.asarray(W)
    outer, mine, other = (cupy.cuda.Stream() for _ in range(3))
    with outer if enclosed else nullcontext():
        mine.use()
        y = pycudnn.conv(x, w, groups=2, stream=other)
        found = cupy.cuda.get_current_stream()
    cupy.cuda.Stream.null.use()
    assert found is mine
    other.synchronize()
    assert_is_y(y.get())


@pytest.mark.parametrize("is_current", [False, True])
def test_an_array_keeps_its_stream_alive(torch, is_current):
    cupy = pytest.importorskip("cupy")
    x, w = cupy.asarray(X), cupy.asarray(W)
    x_view, w_view = (pycudnn.View(each.data.ptr, each.shape, each.dtype) for each in (x, w))
    stream = cupy.cuda.Stream()
    with stream if is_current else nullcontext():
        y = pycudnn.conv(x_view, w, groups=2) if is_current else pycudnn.conv(x_view, w_view, groups=2, stream=stream)
    alive = weakref.ref(stream)
    del stream
    gc.collect()
    assert alive() is not None
    assert_is_y(torch.from_dlpack(y).cpu().numpy())
    del y
    gc.collect()
    assert alive() is None


@pytest.mark.quick
@pytest.mark.parametrize("exported", [False, True])
def test_a_call_on_an_array_can_be_captured(torch, exported):
    x, w = torch.tensor(X, device="cuda"), torch.tensor(W, device="cuda")
    ones = torch.ones(4, 1, 1, 1, device="cuda")
    array = pycudnn.conv(pycudnn.View(x.data_ptr(), x.shape, x.dtype), ones, groups=4)
    out = torch.empty(Y.shape, device="cuda")

    def call():
        pycudnn.conv(torch.from_dlpack(array) if exported else array, w, groups=2, out=out)

    call()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        call()
    out.fill_(float("nan"))
    graph.replay()
    assert_is_y(out.cpu().numpy())
