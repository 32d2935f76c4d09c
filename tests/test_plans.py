"""Search, plans, streams and CUDA graphs."""

import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

import pycudnn
from pycudnn import Options, Plan, Problem
from pycudnn._conv import families
from pycudnn._conv.families.cudnn import graph
from tests.support.calls import call_function
from tests.support.oracle import Oracle
from tests.support.tensors import as_float64, tensors_of

pytestmark = pytest.mark.gpu

DEPTHWISE = Problem((4, 16, 20, 20), (16, 1, 3, 3), dtype="float16", layout="channels_last", padding=1, groups=16)
FAMILIES = ["graph", "fixed", "loop", "depthwise"]
EXHAUSTIVE = Options(search="exhaustive")


def test_exhaustive_search_times_all_families_and_its_names_can_be_pinned():
    results = pycudnn.search(DEPTHWISE, EXHAUSTIVE)
    usable = [result for result in results if result.status == "ok"]
    assert {result.family for result in usable} == set(FAMILIES)
    assert results[: len(usable)] == sorted(usable, key=lambda result: result.time_us)
    assert usable[0].time_us > 0
    assert [result for result in results if result.status == "failed"] == []
    for result in {result.family: result for result in usable}.values():
        plan = Plan(DEPTHWISE, Options(algorithm=result.name))
        assert (plan.algorithm, plan.workspace_bytes) == (result.name, result.workspace_bytes)


def test_heuristic_search_is_untimed_and_leads_with_the_default():
    results = pycudnn.search(DEPTHWISE)
    assert {result.time_us for result in results} == {None}
    assert results[0].name == Plan(DEPTHWISE).algorithm


@pytest.mark.parametrize("problem", [DEPTHWISE, replace(DEPTHWISE, w_shape=(16, 16, 3, 3), groups=1)])
def test_a_backward_plan_is_searched_and_pinned_as_a_whole(torch, problem):
    problem = replace(problem, direction="backward")
    oracle = Oracle(problem)
    for result in pycudnn.search(problem, EXHAUSTIVE):
        plan = Plan(problem, Options(algorithm=result.name))
        assert plan.algorithm == result.name
        for name, gradient in plan(*tensors_of(oracle, oracle.inputs).values())._asdict().items():
            oracle.assert_right(name, as_float64(gradient), result.name)


@pytest.mark.quick
def test_knobs_that_the_heuristics_do_not_list_are_verified_and_run(torch, monkeypatch):
    problem = replace(DEPTHWISE, w_shape=(16, 16, 3, 3), groups=1)
    usable = (result.name for result in pycudnn.search(problem, Options(algorithm="graph")) if result.status == "ok")
    pinned = Options(algorithm=next(name for name in usable if re.fullmatch(r"graph:engine\d+(,k\d+=\d+)+", name)))
    monkeypatch.setattr(families, "ORDER", [graph.FAMILY.offering(lambda *_: ())])
    (result,) = pycudnn.search(problem, pinned)
    assert (result.name, result.status, result.error is not None) == (pinned.algorithm, "ok", True)
    oracle = Oracle(problem)
    oracle.assert_right("y", as_float64(Plan(problem, pinned)(*tensors_of(oracle, oracle.inputs).values())), "graph")


def test_the_workspace_limit_holds():
    problem = Problem((16, 64, 28, 28), (64, 64, 3, 3), dtype="bfloat16", padding=1)
    assert Plan(problem).workspace_bytes > 0
    assert Plan(problem, Options(workspace_limit=0, search="exhaustive")).workspace_bytes == 0


@pytest.mark.quick_when(direction="forward")
@pytest.mark.parametrize("direction", ["forward", "backward_data", "backward_filter"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_first_call_can_be_captured_and_outlives_the_plan(torch, family, direction):
    problem = replace(DEPTHWISE, direction=direction, bias=True, accumulate=True)
    oracle = Oracle(problem, alpha=0.5, beta=2.0)
    *inputs, out = tensors_of(oracle, oracle.tensors).values()
    pycudnn.clear_caches()
    plan = Plan(problem, Options(algorithm=family))
    workspace = torch.empty(plan.workspace_bytes, dtype=torch.uint8, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        allocations = torch.cuda.memory_stats()["allocation.all.allocated"]
        plan(*inputs, out=out, alpha=0.5, beta=2.0, workspace=workspace)
        assert torch.cuda.memory_stats()["allocation.all.allocated"] == allocations
    del plan
    pycudnn.clear_caches()
    graph.replay()
    oracle.assert_right(*oracle.outputs, as_float64(out), family)


@pytest.mark.quick
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_miss_during_capture_is_an_error_that_leaves_the_capture_intact(torch):
    oracle = Oracle(DEPTHWISE)
    inputs = tensors_of(oracle, oracle.inputs)
    pycudnn.clear_caches()
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(pycudnn.CaptureError, match="before capturing"):
        call_function(DEPTHWISE, inputs)


@pytest.mark.quick_when(explicit=False)
@pytest.mark.parametrize("explicit", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_stream_is_read_at_every_call(torch, family, explicit):
    oracle, options = Oracle(DEPTHWISE), Options(algorithm=family)
    inputs = tensors_of(oracle, oracle.inputs)
    call_function(DEPTHWISE, inputs, options=options)
    late = torch.zeros_like(inputs["x"])
    torch.cuda.synchronize()
    with torch.cuda.stream(side := torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        late.copy_(inputs["x"])
    with torch.cuda.stream(torch.cuda.default_stream() if explicit else side):
        y = call_function(
            DEPTHWISE, inputs | {"x": late}, options=options, stream=side.cuda_stream if explicit else None
        )["y"]
    torch.cuda.synchronize()
    oracle.assert_right("y", as_float64(y), family)


@pytest.mark.parametrize("family", FAMILIES)
def test_threads_on_their_own_streams_share_a_plan(torch, family):
    problem = replace(DEPTHWISE, direction="backward_filter")
    plan = Plan(problem, Options(algorithm=family, deterministic=True))
    inputs = [list(tensors_of(Oracle(problem, seed), ("x", "dy")).values()) for seed in range(8)]
    alone = [plan(*each) for each in inputs]
    torch.cuda.synchronize()

    def repeats(index):
        with torch.cuda.stream(torch.cuda.Stream()):
            results = [plan(*inputs[index]) for _ in range(10)]
            return all(torch.equal(result, alone[index]) for result in results)

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(repeats, range(8))) == [True] * 8


@pytest.mark.quick
def test_the_workspace_cache_is_seen_and_cleared(torch):
    x, dw = torch.ones(4, 8, 6, 6, device="cuda"), torch.empty(8, 1, 1, 1, device="cuda")
    x_view, dw_view = (pycudnn.View(tensor.data_ptr(), tensor.shape, tensor.dtype) for tensor in (x, dw))
    pycudnn.conv_backward_filter(x_view, x_view, dw.shape, groups=8, out=dw_view)
    assert dw.unique().tolist() == [144]
    assert min(pycudnn.cache_info()) > 0
    pycudnn.clear_caches()
    assert pycudnn.cache_info() == (0, 0, 0, 0)


def test_the_command_times_and_exits_silently():
    arguments = "search --input 8x16x20x20 --weight 16x8x3x3 --groups 2 --dtype bfloat16 --direction forward --json"
    finished = subprocess.run([sys.executable, "-m", "pycudnn", *arguments.split()], capture_output=True, text=True)
    assert (finished.returncode, finished.stderr) == (0, "")
    report = json.loads(finished.stdout)
    assert report["timed"]
    assert report["searches"][0]["candidates"][0]["time_us"] > 0
