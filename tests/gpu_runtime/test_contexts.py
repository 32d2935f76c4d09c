"""Calls on the streams of green contexts, and of contexts that a program has made itself."""

from contextlib import contextmanager, nullcontext
from functools import cache
from unittest import mock

import pytest

import pycudnn
from pycudnn import Options
from pycudnn._cuda import driver
from pycudnn._engine.calls.call import GpuCall
from pycudnn._gpu import native
from tests.engine.test_trust import report_of, run_script
from tests.support.gpu_fixtures import strictest_capture_mode

pytestmark = pytest.mark.gpu

# By family: the shapes of x and w, and the groups. For the first two, cuDNN has engines that fork streams of their own.
LAYERS = {
    "graph": ((8, 96, 14, 14), (96, 24, 3, 3), 4),
    "fixed": ((8, 96, 14, 14), (96, 24, 3, 3), 4),
    "matmul": ((8, 256, 28, 28), (256, 256, 1, 1), 1),
    "depthwise": ((8, 64, 28, 28), (64, 1, 3, 3), 64),
    "grouped": ((8, 64, 28, 28), (64, 8, 3, 3), 8),
}


@cache
def green_context(torch, multiprocessors):
    """They are kept, since torch's allocator remembers their streams."""
    torch.cuda.synchronize()
    return torch.cuda.green_contexts.GreenContext.create(num_sms=multiprocessors, device_id=0)


@contextmanager
def inside(torch, how, multiprocessors=32):
    green = green_context(torch, multiprocessors)
    torch.cuda.synchronize()
    if how == "stream":
        with green.Stream():
            yield
    else:
        green.set_context()
        try:
            yield
        finally:
            green.pop_context()


def three_passes(torch, x, w, dy, groups, options=None):
    """Without options they go through torch's operators."""
    padding = w.shape[-1] // 2
    if options is None:
        geometry = [1, 1], [padding] * 2, [1, 1], False, [0, 0], groups
        gradients = torch.ops.aten.convolution_backward(dy, x, w, None, *geometry, [True, True, False])
        return torch.ops.aten.convolution(x, w, None, *geometry), *gradients[:2]
    keywords = {"padding": padding, "groups": groups, "options": options}
    return (
        pycudnn.conv(x, w, **keywords),
        pycudnn.conv_backward_data(dy, w, x.shape, **keywords),
        pycudnn.conv_backward_filter(x, dy, w.shape, **keywords),
    )


def assert_right_behind_slow_work(torch, family, options):
    """The inputs are written only after a pause on the current stream, and the results are read on it at once."""
    x_shape, w_shape, groups = LAYERS[family]
    dtype = torch.float32 if family in ("graph", "fixed") else torch.float16
    values = [torch.randint(-1, 2, shape).float() for shape in (x_shape, w_shape, x_shape)]
    expected = three_passes(torch, *values, groups)
    sources = [each.to("cuda", dtype) for each in values]
    for _ in range(3):
        late = [torch.zeros_like(each) for each in sources]
        torch.cuda._sleep(20_000_000)
        for target, source in zip(late, sources, strict=True):
            target.copy_(source)
        results = [each.float().cpu() for each in three_passes(torch, *late, groups, options)]
        torch.testing.assert_close(results, list(expected), rtol=0, atol=0.01)


@pytest.fixture
def enabled(torch):
    from tests.support.frontend import only_pycudnn, serving

    with serving("cuda"), only_pycudnn():
        pycudnn.torch.enable()
        yield


@pytest.mark.parametrize("multiprocessors", [8, pytest.param(32, marks=pytest.mark.quick)])
@pytest.mark.parametrize("how", ["current", "stream"])
@pytest.mark.parametrize("family", LAYERS)
def test_every_family_is_right_in_a_green_context(torch, family, how, multiprocessors):
    pycudnn.clear_caches()
    with inside(torch, how, multiprocessors):
        assert_right_behind_slow_work(torch, family, Options(algorithm=family))
    assert_right_behind_slow_work(torch, family, Options(algorithm=family))


@pytest.mark.parametrize("how", [pytest.param("current", marks=pytest.mark.quick), "stream"])
@pytest.mark.parametrize("family", ["graph", "matmul", "depthwise"])
def test_enable_is_right_in_a_green_context_and_repeats_calls_in_c(torch, enabled, family, how):
    assert_right_behind_slow_work(torch, family, None)
    pycudnn.wait_for_builds()
    assert_right_behind_slow_work(torch, family, None)
    with inside(torch, how), mock.patch.object(GpuCall, "run", autospec=True, side_effect=GpuCall.run) as in_python:
        assert_right_behind_slow_work(torch, family, None)
    assert in_python.call_count == (0 if native.library() else 6)


@pytest.mark.parametrize("how", ["current", "stream"])
def test_a_search_times_and_verifies_in_a_green_context(torch, how):
    pycudnn.clear_caches()
    with inside(torch, how, 8):
        options = Options(algorithm="graph", search="exhaustive", verify=True, time_budget=2)
        assert_right_behind_slow_work(torch, "matmul", options)


def test_cupy_arrays_leave_a_green_context_current(torch, gpu):
    cupy = pytest.importorskip("cupy")
    x, w = cupy.ones((2, 4, 6), "float32"), cupy.ones((4, 1, 3), "float32")
    with inside(torch, "current"):
        before = int(driver.call("cuCtxGetCurrent"))
        y = pycudnn.conv(x, w, groups=4)
        assert int(driver.call("cuCtxGetCurrent")) == before != gpu.context.address
    assert (y.get() == 3).all()


@pytest.mark.parametrize("is_green", [pytest.param(False, marks=pytest.mark.quick), True])
def test_a_stream_that_waits_for_the_default_stream_can_be_captured(torch, is_green):
    """CuPy's streams are such. Any question to the default stream would invalidate the capture."""
    x, dw = torch.ones(4, 8, 6, device="cuda"), torch.zeros(8, 1, 1, device="cuda")
    x_view, dw_view = (pycudnn.View(each.data_ptr(), each.shape, each.dtype) for each in (x, dw))
    pycudnn.conv_backward_filter(x_view, x_view, dw.shape, groups=8, out=dw_view)
    with inside(torch, "current", 16) if is_green else nullcontext():
        stream = int(driver.call("cuStreamCreate", 0))
        mode = getattr(
            driver.bindings().CUstreamCaptureMode, f"CU_STREAM_CAPTURE_MODE_{strictest_capture_mode().upper()}"
        )
        driver.call("cuStreamBeginCapture", stream, mode)
        pycudnn.conv_backward_filter(x_view, x_view, dw.shape, groups=8, out=dw_view, stream=stream)
        pycudnn.clear_caches()
        executable = driver.call("cuGraphInstantiate", driver.call("cuStreamEndCapture", stream), 0)
        dw.zero_()
        driver.call("cuGraphLaunch", executable, 0)
        assert dw.unique().tolist() == [24]


@pytest.mark.quick
@pytest.mark.parametrize("kind", ["green", "regular"])
def test_contexts_may_come_and_go(kind):
    assert report_of(run_script("contexts", kind)) == {"calls": 48, "wrong": []}
