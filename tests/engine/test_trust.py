"""Verification, the store, repeatability and bounded memory."""

import json
import subprocess
import sys
from dataclasses import replace

import pytest

import pycudnn
from pycudnn import Options, Plan, Problem
from pycudnn._conv.families.cudnn import graph
from pycudnn._conv.task import lower
from pycudnn._engine.search.result import attempt
from pycudnn.problem import DIRECTIONS, LAYOUTS, PASSES
from tests.support.calls import call_function
from tests.support.checks import check_family
from tests.support.faults import check_faults_are_caught
from tests.support.harness import check_program
from tests.support.oracle import Oracle
from tests.support.problems import random_problem
from tests.support.tensors import as_float64, tensors_of

pytestmark = pytest.mark.gpu

DENSE = Problem((16, 64, 28, 28), (64, 64, 3, 3), dtype="bfloat16", padding=1)


def run_script(name, *arguments):
    command = [sys.executable, "-m", f"tests.support.scripts.{name}", *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def unexpected_failures(results):
    """The engines that are always verified are so because they fail on some shapes."""
    suspects = ("graph:engine58,", "graph:engine62,k25", "graph:engine63,", "graph:engine70")
    return [each for each in results if each.status in ("wrong", "failed") and not each.name.startswith(suspects)]


def report_of(process):
    output, errors = process.communicate()
    assert (process.returncode, errors) == (0, "")
    return json.loads(output)


@pytest.mark.quick_when(search="exhaustive")
@pytest.mark.parametrize("search", ["heuristic", "exhaustive"])
def test_wrong_stray_and_unrepeatable_candidates_are_never_chosen(search):
    check_faults_are_caught(search)


@pytest.mark.quick_when(depthwise=False, seed=0)
@pytest.mark.parametrize("depthwise", [False, True])
@pytest.mark.seeds(16)
def test_verification_passes_right_candidates(depthwise, seed):
    problem = random_problem(seed * 5, depthwise, DIRECTIONS)
    results = pycudnn.search(
        problem, Options(verify=True, allow_tf32=True, algorithm="depthwise" if depthwise else None)
    )
    assert results[0].status == "ok"
    assert unexpected_failures(results) == []


@pytest.mark.parametrize("direction", PASSES)
@pytest.mark.parametrize(
    "problem",
    [
        Problem(
            (32, 3, 224, 224), (64, 3, 7, 7), dtype="bfloat16", layout="channels_last", stride=2, padding=3, bias=True
        ),
        Problem((64, 256, 14, 14), (256, 256, 3, 3), dtype="float32", padding=1),
        Problem((64, 96, 56, 56), (96, 1, 7, 7), dtype="float16", padding=3, groups=96),
    ],
)
def test_verification_passes_them_at_full_size(problem, direction):
    results = pycudnn.search(replace(problem, direction=direction), Options(verify=True, allow_tf32=True))
    assert unexpected_failures(results) == []


@pytest.mark.usefixtures("most_of_the_gpu")
@pytest.mark.parametrize("direction", PASSES)
@pytest.mark.parametrize("family", ["graph", "fixed"])
def test_a_batch_past_cudnns_limits_is_sliced(family, direction):
    problem = Problem(
        (2100, 16, 256, 256), (16, 16, 3, 3), dtype="float16", layout="channels_last", direction=direction
    )
    assert ",batch=" in Plan(problem, Options(algorithm=family, verify=True)).algorithm


@pytest.mark.parametrize(
    ("w_shape", "stride", "padding"), [((16, 3, 6, 6), 2, 2), ((24, 3, 4, 4), 4, 0), ((8, 3, 4, 4), 2, (0, 2))]
)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_space_to_depth(gpu, memory, w_shape, stride, padding, layout):
    problem = Problem(
        (3, 3, 32, 24), w_shape, dtype="float16", layout=layout, stride=stride, padding=padding, bias=True
    )
    assert any(name.endswith(",space_to_depth") for name in check_family(problem, 1, "graph", gpu, memory))


def test_racing_processes_agree_and_a_later_one_times_and_compiles_nothing(tmp_path):
    racers = [run_script("stored_choices", tmp_path) for _ in range(8)]
    first, *others = map(report_of, racers)
    later = report_of(run_script("stored_choices", tmp_path))
    assert [report["choices"] for report in (*others, later)] == [first["choices"]] * 8
    assert sum(report["timings"] for report in (first, *others)) > 0
    assert (later["timings"], later["compilations"]) == (0, 0)


@pytest.mark.quick_when(dtype="float32", layout="contiguous", direction="backward")
@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("dtype", "groups"), [("float32", 1), ("bfloat16", 1), ("float16", 4), ("bfloat16", 64)])
def test_deterministic_gives_equal_bits_over_100_runs(torch, dtype, groups, layout, direction):
    problem = replace(
        DENSE, w_shape=(64, 64 // groups, 3, 3), groups=groups, dtype=dtype, layout=layout, direction=direction
    )
    oracle = Oracle(problem)
    inputs = tensors_of(oracle, oracle.inputs)
    first, *others = (call_function(problem, inputs, options=Options(deterministic=True)) for _ in range(100))
    assert all(torch.equal(results[name], first[name]) for results in others for name in first)


@pytest.mark.quick
@pytest.mark.parametrize("raw", [False, True])
def test_a_captured_graph_keeps_its_scratch_memory(torch, raw):
    oracle = Oracle(DENSE)
    tensors = tensors_of(oracle, oracle.tensors)
    views = {name: pycudnn.View(tensor.data_ptr(), tensor.shape, tensor.dtype) for name, tensor in tensors.items()}
    assert Plan(DENSE).workspace_bytes > 0
    call_function(DENSE, views if raw else tensors)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        call_function(DENSE, views if raw else tensors, stream=torch.cuda.current_stream().cuda_stream)
    larger = torch.randn(128, 64, 56, 56, device="cuda", dtype=torch.bfloat16)
    pycudnn.conv(pycudnn.View(larger.data_ptr(), larger.shape, larger.dtype) if raw else larger, views["w"])
    torch.cuda.synchronize()
    pycudnn.clear_caches()
    torch.cuda.empty_cache()
    tensors["y"].fill_(float("nan"))
    graph.replay()
    oracle.assert_right("y", as_float64(tensors["y"]), "graph")


def test_a_time_budget_ends_the_search_early():
    problem = replace(DENSE, padding=2)
    results = pycudnn.search(problem, Options(search="exhaustive", time_budget=0))
    assert [result.time_us is not None for result in results if result.status == "ok"] == [True]


@pytest.mark.quick
def test_running_out_of_memory_falls_back_and_is_then_reported_as_that(torch):
    def allocator(nbytes, device, stream):
        return torch.empty(1 << 50, dtype=torch.uint8, device=device)

    oracle = Oracle(DENSE)
    inputs = tensors_of(oracle, oracle.inputs)
    y = call_function(DENSE, inputs, options=Options(allocator=allocator))["y"]
    oracle.assert_right("y", as_float64(y), "graph")
    with pytest.raises(pycudnn.OutOfMemoryError):
        call_function(DENSE, inputs, options=Options(allocator=allocator, algorithm=Plan(DENSE).algorithm))


def test_ten_thousand_shapes_leave_memory_bounded():
    early, late = report_of(run_script("many_shapes"))
    print(early, late)
    assert (late["calls"], late["plans"]) == (4096, 4096)
    assert late["host_mib"] < early["host_mib"] + 64
    assert late["device_mib"] < early["device_mib"] + 64


def test_importing_before_a_fork_is_safe():
    assert report_of(run_script("forked")) == ["graph", "graph"]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_default_for_a_float16_stem_sums_in_float32(gpu, memory, layout):
    problem = Problem((16, 3, 224, 224), (64, 3, 7, 7), dtype="float16", layout=layout, stride=2, padding=3)
    assert check_family(problem, 0, None, gpu, memory, most=1) == [Plan(problem).algorithm]


@pytest.mark.parametrize("direction", PASSES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_cudnns_depthwise_engines_are_right_for_layers_of_different_sizes_in_sequence(gpu, memory, layout, direction):
    """Wrong results were reported for that, in cuDNN before 9.24."""
    runs = []
    for batch, channels, size in ((2, 32, 28), (4, 32, 14), (2, 96, 28), (1, 32, 56)):
        shapes = (batch, channels, size, size), (channels, 1, 3, 3)
        problem = Problem(*shapes, dtype="bfloat16", layout=layout, direction=direction, padding=1, groups=channels)
        with gpu.current():
            # The first usable configuration of each engine.
            usable = reversed([each for each in graph.in_cudnns_order(lower(problem), gpu) if not each.objection])
            candidates = {graph.engine_of(each.name)[0]: each for each in usable}
        oracle, trials = Oracle(problem), (attempt(each, Options(), gpu) for each in candidates.values())
        runs += [(trial.program, trial.result.name, oracle) for trial in trials if trial.program]
    print(sorted({name for _, name, _ in runs}))
    assert len(runs) >= 4
    for run in (*runs, *reversed(runs)):
        check_program(*run, gpu, memory)
