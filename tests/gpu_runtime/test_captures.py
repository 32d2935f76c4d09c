"""CUDA graph captures beside other work."""

import threading
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

import pycudnn
from pycudnn import Options

pytestmark = pytest.mark.gpu

# For these, cuDNN has engines that fork streams of their own.
LAYERS = {"grouped": ((8, 96, 14, 14), 4, 1), "strided": ((8, 64, 28, 28), 1, 2), "depthwise": ((8, 32, 14, 14), 32, 1)}


def gradients(torch, layer, route, dtype):
    """Returns a function of nothing, on whole numbers, so that every algorithm gives the same bits."""
    x_shape, groups, stride = LAYERS[layer]
    shapes = x_shape, (x_shape[1], x_shape[1] // groups, 3, 3), (*x_shape[:2], *[x_shape[2] // stride] * 2)
    x, w, dy = (torch.randint(-1, 2, shape, device="cuda", dtype=dtype) for shape in shapes)
    if route == "enable":
        geometry = [stride] * 2, [1, 1], [1, 1], False, [0, 0], groups, [True, True, False]
        return lambda: torch.ops.aten.convolution_backward(dy, x, w, None, *geometry)[:2]
    options = Options(algorithm=route)
    return lambda: pycudnn.conv_backward(dy, x, w, stride=stride, padding=1, groups=groups, options=options)[:2]


@pytest.fixture(params=["enable", "graph", "fixed"])
def route(request, torch):
    from tests.support.frontend import serving

    with serving("cuda"):
        if request.param == "enable":
            pycudnn.torch.enable()
        yield request.param


@pytest.mark.quick_when(layer="grouped", dtype="float32")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("layer", LAYERS)
def test_a_warm_call_on_another_stream_leaves_a_capture_alone(torch, route, layer, dtype):
    call, other = gradients(torch, layer, route, getattr(torch, dtype)), torch.cuda.Stream()
    expected = call()
    other.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(other):
        call()
    # Relaxed, so that torch may allocate for the other stream meanwhile.
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="relaxed"):
        captured = [call()]
        with torch.cuda.stream(other):
            eager = call()
        captured.append(call())
    other.synchronize()
    torch.testing.assert_close(eager, expected, rtol=0, atol=0.01)
    graph.replay()
    torch.testing.assert_close(captured, [expected] * 2, rtol=0, atol=0.01)


@pytest.mark.quick_when(route="enable")
def test_captures_on_many_streams_beside_a_thread_that_keeps_calling(torch, route):
    call, stop = gradients(torch, "grouped", route, torch.float32), threading.Event()
    expected = call()
    torch.cuda.synchronize()

    def keep_calling(stream):
        with torch.cuda.stream(stream):
            while not stop.is_set():
                torch.testing.assert_close(call(), expected, rtol=0, atol=0.01)

    with ThreadPoolExecutor(1) as pool:
        # torch has a pool of streams for each priority.
        thread = pool.submit(keep_calling, torch.cuda.Stream(priority=-1))
        try:
            for _ in range(20):
                with torch.cuda.stream(torch.cuda.Stream()):
                    (graph := torch.cuda.CUDAGraph()).capture_begin(capture_error_mode="thread_local")
                    captured = [call() for _ in range(4)]
                    graph.capture_end()
                    graph.replay()
                    torch.testing.assert_close(captured, [expected] * 4, rtol=0, atol=0.01)
        finally:
            stop.set()
        thread.result()


@pytest.mark.quick_when(state="fallback")
@pytest.mark.parametrize("state", ["fallback", "built", "specialize=now"])
@pytest.mark.parametrize("module", ["torch", "pycudnn"])
def test_a_length_that_only_c_has_run_can_be_captured(torch, module, state):
    from tests.support.frontend import only_pycudnn, serving
    from tests.support.specializing import cold, whole_numbers

    conv1d = torch.conv1d if module == "torch" else pycudnn.torch.conv1d
    w = whole_numbers("cuda", 24, 1, 4).requires_grad_()
    first, x = (whole_numbers("cuda", 2, 24, length).requires_grad_() for length in (300, 304))

    def step(x):
        y = conv1d(x, w, groups=24)
        return y.detach(), *torch.autograd.grad(y, (x, w), y.detach())

    options = Options(specialize="now" if state == "specialize=now" else "auto")
    with serving("cuda"), cold(), pycudnn.torch.enable(options), only_pycudnn():
        step(first)
        expected = step(x)
        if state == "built":
            pycudnn.wait_for_builds()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            captured = step(x)
    graph.replay()
    torch.testing.assert_close(captured, expected, rtol=0, atol=0)


def test_a_thread_may_synchronise_the_device_while_another_searches(torch):
    problem = pycudnn.Problem((8, 32, 20, 20), (48, 32, 3, 3), dtype="bfloat16", layout="channels_last", padding=1)
    synchronisations = 0
    with ThreadPoolExecutor(1) as pool:
        searching = pool.submit(pycudnn.search, problem, Options(search="exhaustive"), device=0)
        while not wait([searching], timeout=0.001).done:
            torch.cuda.synchronize()
            synchronisations += 1
    results = searching.result()
    assert synchronisations > 10
    assert [each for each in results if each.status == "failed"] == []
    assert results[0].time_us > 0
