"""What the GPU still needs is kept alive, what it does not is freed, and freeing leaves captures alone."""

import gc
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

import pycudnn
from pycudnn import Options, Plan, Problem, View, cudnn
from pycudnn._cuda import driver, streams
from tests.arrays.test_other_arrays import OnlyDlpack, OnlyInterface
from tests.support.graphs import fused_layer

pytestmark = pytest.mark.gpu

SHAPE = (4, 32, 256)


def ones(torch, *shape):
    return torch.ones(shape, device="cuda")


def view_of(tensor):
    return View(tensor.data_ptr(), tensor.shape, tensor.dtype)


def soon(condition):
    deadline = time.monotonic() + 5
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.005)
    return condition()


@pytest.mark.quick
@pytest.mark.parametrize(
    "wrap", [OnlyDlpack, OnlyInterface, lambda tensor: tensor], ids=["dlpack", "interface", "torch"]
)
def test_a_temporary_lives_until_a_busy_stream_has_read_it_and_no_longer(torch, wrap):
    w, y, busy = ones(torch, 32, 1, 3), ones(torch, 4, 32, 254), torch.cuda.Stream()
    x = ones(torch, *SHAPE)
    pycudnn.conv(wrap(x), wrap(w), groups=32, out=wrap(y), stream=busy.cuda_stream)
    y.fill_(7), x.fill_(2), torch.full_like(x, 5)
    torch.cuda.synchronize()
    with torch.cuda.stream(busy):
        torch.cuda._sleep(200_000_000)
    pycudnn.conv(wrap(x), wrap(w), groups=32, out=wrap(y), stream=busy.cuda_stream)
    alive = weakref.ref(x)
    del x
    successors = [torch.full(SHAPE, 100.0, device="cuda") for _ in range(4)]
    assert not busy.query()
    torch.cuda.synchronize()
    assert y.unique().tolist() == [6]
    assert all(each.unique().tolist() == [100] for each in successors)
    assert soon(lambda: alive() is None)


@pytest.mark.parametrize("from_an_allocator", [False, True])
def test_scratch_memory_of_another_library_lives_until_the_call_has_run(torch, from_an_allocator):
    cupy, alive = pytest.importorskip("cupy"), []

    def allocate(nbytes, *_):
        alive.append(weakref.ref(memory := cupy.empty(nbytes, "uint8")))
        return memory

    problem = Problem(SHAPE, (32, 1, 1), dtype="float32", groups=32, direction="backward_filter")
    x, plan = ones(torch, *SHAPE), Plan(problem, Options(allocator=allocate if from_an_allocator else None))
    for cycles in (1, 200_000_000):
        torch.cuda._sleep(cycles)
        dw = plan(x, x, workspace=None if from_an_allocator else allocate(plan.workspace_bytes))
    assert alive[-1]() is not None
    assert dw.unique().tolist() == [1024]
    assert soon(lambda: alive[-1]() is None)


def fill_the_caches(torch):
    """Loads a kernel of ours and one that cuDNN compiles, and fills the workspace cache. Returns an Array."""
    x, w = ones(torch, 4, 32, 14, 14), ones(torch, 64, 32, 3, 3)
    halves = (each.half().contiguous(memory_format=torch.channels_last) for each in (x, w))
    pycudnn.conv(*halves, ones(torch, 64).half(), activation="gelu", options=Options(algorithm="graph"))
    return pycudnn.conv_backward_filter(view_of(x), view_of(x), (32, 1, 1, 1), groups=32)


@pytest.mark.parametrize("from_another_thread", [pytest.param(False, marks=pytest.mark.quick), True])
@pytest.mark.parametrize("after_a_call", [False, True])
def test_clearing_the_caches_leaves_a_capture_intact(torch, after_a_call, from_another_thread):
    x, w, arrays = ones(torch, *SHAPE), ones(torch, 32, 1, 3), [fill_the_caches(torch)]
    pycudnn.conv(x, w, groups=32)

    def free_everything():
        arrays.clear()
        pycudnn.clear_caches()
        gc.collect()

    with ThreadPoolExecutor(1) as pool, torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = pycudnn.conv(x, w, groups=32) if after_a_call else 3 * x
        pool.submit(free_everything).result() if from_another_thread else free_everything()
        y += 1
    graph.replay()
    assert y.unique().tolist() == [4]
    assert pycudnn.cache_info()[:3] == (0, 0, 0)


@pytest.mark.quick
def test_captured_code_is_freed_with_its_graph(torch):
    plan = Plan(Problem(SHAPE, (32, 1, 3), dtype="float32", groups=32), Options(algorithm="depthwise"))
    x, w = ones(torch, *SHAPE), ones(torch, 32, 1, 3)
    kernel = weakref.ref(plan._choice.program.plain_launches[0].routine.kernel)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = plan(x, w)
    del plan
    pycudnn.clear_caches()
    gc.collect()
    assert kernel() is not None
    graph.replay()
    assert y.unique().tolist() == [3]
    del graph
    assert soon(lambda: (pycudnn.clear_caches(), gc.collect(), kernel())[-1] is None)


@pytest.mark.quick
def test_any_number_of_streams_may_be_captured_at_once_and_their_handles_are_reused(torch, gpu):
    """This layer's engines fork streams that belong to the handle."""
    x, w, options = ones(torch, 8, 96, 14, 14), ones(torch, 96, 24, 1, 1), Options(algorithm="graph")
    results = [torch.zeros_like(x) for _ in range(18)]
    relaxed = driver.bindings().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    pycudnn.conv(view_of(x), view_of(w), groups=4, out=view_of(results[0]), options=options)
    turns, graphs = [], []
    for _ in range(2):
        captured = [streams.new_stream() for _ in results]
        for stream, y in zip(captured, results, strict=True):
            driver.call("cuStreamBeginCapture", stream, relaxed)
            pycudnn.conv(view_of(x), view_of(w), groups=4, out=view_of(y), stream=stream, options=options)
        turns.append({gpu.handles.capturing(stream) for stream in captured})
        for stream in captured:
            graphs.append(driver.call("cuStreamEndCapture", stream))
            driver.call("cuStreamDestroy", stream)
    assert len(turns[0]) == len(results)
    assert turns[0] == turns[1]
    for graph, y in zip(graphs, 2 * results, strict=True):
        y.zero_()
        driver.call("cuGraphLaunch", executable := driver.call("cuGraphInstantiate", graph, 0), 0)
        assert y.unique().tolist() == [24]
        driver.call("cuGraphExecDestroy", executable)
        driver.call("cuGraphDestroy", graph)


def compiled_plan(handle):
    graph, named = fused_layer("abs")
    for engine in graph.engines(handle):
        with suppress(pycudnn.NotSupportedError):
            if "runtime_compilation" in engine.notes:
                return cudnn.Plan(engine), named
    raise AssertionError("cuDNN has no engine that compiles")


@pytest.mark.quick
def test_a_graph_outlives_the_thin_layers_plan_and_handle(torch):
    with cudnn.Handle() as handle:
        plan, named = compiled_plan(handle)
        values = {
            each: torch.empty_strided(each.shape, each.strides, device="cuda").fill_(1).half() for each in plan.tensors
        }
        pointers = {each: value.data_ptr() for each, value in values.items()}
        workspace = torch.empty(plan.workspace_bytes, dtype=torch.uint8, device="cuda")
        share = weakref.ref(plan._share)
        with plan, torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            plan.run(pointers, workspace=workspace.data_ptr(), stream=torch.cuda.current_stream().cuda_stream)
    pycudnn.clear_caches()
    graph.replay()
    assert values[named["y"]].unique().tolist() == [1 + 32 * taps for taps in (4, 6, 9)]
    del graph
    assert soon(lambda: (pycudnn.clear_caches(), share())[-1] is None)


@pytest.mark.parametrize("with_its_handle", [False, True])
def test_dropping_a_plan_of_the_thin_layer_leaves_a_capture_intact(torch, with_its_handle):
    x, handles = ones(torch, 4), [cudnn.Handle()]
    plans = [compiled_plan(handles[0])]
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = x + 1
        plans.clear()
        if with_its_handle:
            handles.clear()
        gc.collect()
        y += 1
    graph.replay()
    assert y.unique().tolist() == [3]
