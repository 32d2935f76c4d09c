import os
import re
import subprocess
import sys
import tracemalloc
from dataclasses import replace
from pathlib import Path

import pytest
from cuda.pathfinder import find_nvidia_header_directory

import pycudnn
from pycudnn import _workloads
from pycudnn._conv.families.cudnn.knobs import KNOBS
from tests.workloads import FIXED_LOG, GRAPH_LOG, L, counts, net_passes, read, recording, refusal, sample

FIRST_ENGINE = "graph:engine47,k2=15,k6=0,k13=0,k14=0,k22=2"
PASS_NAMES = ("Forward", "BackwardData", "BackwardFilter")
PARTIAL = "line 1: a record lacks its first or last lines, but shows a whole call, which is counted"
SEARCHED = "line 1: a problem was searched but not run, and is listed with one call"


def records(name, header):
    return [each for each in re.split(r"(?m)^(?=[IWE]! CuDNN)", recording(name)) if re.match(header, each)]


EXECUTE, SUCCESS, OTHER_EXECUTE = records(GRAPH_LOG, r"I.* cudnnBackendExecute\(")[:3]
FORWARD = records(FIXED_LOG, r"I.* cudnnConvolutionForward\(")[0]
LAUNCH = records(FIXED_LOG, r"I.* cudnnBackendExecuteInternal\(")[0]


def complaint(severity, thread):
    mark = severity.lower()
    return (
        f"{severity}! CuDNN (v91900 56) function cudnnConvolutionForward() called:\n"
        f"{mark}!         {'Error' if severity == 'E' else 'Warning'}: CUDNN_STATUS_NOT_SUPPORTED; Reason: none\n"
        f"{mark}! Process=614; Thread={thread}; GPU=NULL; Handle=NULL; StreamId=NULL.\n"
    )


@pytest.mark.parametrize("name", [GRAPH_LOG, FIXED_LOG])
def test_a_recorded_log_gives_the_eleven_passes_each_with_one_algorithm(name):
    workload = read(recording(name))
    assert workload.kind == "cuDNN log"
    assert counts(workload) == dict.fromkeys(net_passes(as_cudnn_sees_them=True), 1)
    assert [list(item.ran.values()) for item in workload.items] == [[1]] * 11
    assert [item.problem.direction for item in workload.items[:4]] == ["forward"] * 3 + ["backward_data"]


@pytest.mark.parametrize(
    ("logged", "version"),
    [("7501", "7.5.1"), ("8200", "8.2.0"), ("8902", "8.9.2"), ("90100 70", "9.1.0"), ("91002 21", "9.10.2")],
)
def test_a_log_names_its_cudnn_and_gpu(logged, version):
    workload = read(EXECUTE.replace("91900 56", logged))
    assert (workload.cudnn_versions, workload.gpus) == ((version,), ("NVIDIA H200",))


def test_engines_are_named_with_their_knobs_by_number():
    workload = read(recording(GRAPH_LOG))
    assert [item.ran for item in workload.items[:2]] == [{FIRST_ENGINE: 1}, {"graph:engine5": 1}]
    assert workload.warnings == ()


def test_refused_calls_are_noted_and_the_one_that_ran_is_named():
    workload = read(recording(FIXED_LOG))
    assert workload.items[0].ran == {"fixed:implicit_precomp_gemm,tensor_op": 1}
    assert workload.items[8].ran == {"fixed:0,default": 1}
    (warning,) = workload.warnings
    line = int(re.match(r"line (\d+) and 1 more: cuDNN refused .*workSpaceSizeInBytes < requiredWorkspace", warning)[1])
    assert "cudnnConvolutionBackwardData() called" in recording(FIXED_LOG).split("\n")[line - 1]


def test_knob_numbers_are_those_of_the_header():
    header = Path(find_nvidia_header_directory("cudnn"), "cudnn_graph.h").read_text()
    declared = dict(re.findall(r"CUDNN_KNOB_TYPE_(\w+) +(?:CUDNN_DEPRECATED_ENUM +)?= (\d+)", header))
    ours = {name: str(number) for number, name in enumerate(KNOBS) if name in declared}
    assert len(ours) >= 44
    assert ours.items() <= declared.items()


# Without a handle cuDNN runs nothing, but it logs the plan as it would for any call.
LOGGING_PROGRAM = """
import pycudnn
from pycudnn._conv.families.cudnn import graph
from pycudnn._gpu.device import described_h100
from pycudnn._conv.task import lower
from pycudnn.cudnn._library import library

task = lower(pycudnn.{problem!r})
plan = next(graph.propose(task, described_h100())).build().plain_launches[0].routine.plan
library()._unchecked("cudnnBackendExecute")(None, plan, None)
print(*(candidate.name for candidate in graph.propose(task, described_h100())))
"""


def test_the_installed_cudnn_logs_a_plan_that_reads_back_as_its_problem_and_candidate(tmp_path):
    geometry = {"padding": ((1, 2), 0, 1), "stride": (1, 2, 1), "dilation": (1, 1, 2), "groups": 2}
    problem = pycudnn.Problem((2, 16, 5, 9, 8), (32, 8, 3, 3, 2), dtype="bfloat16", layout="channels_last", **geometry)
    log = tmp_path / "cudnn.log"
    environment = os.environ | {"CUDNN_LOGLEVEL_DBG": "3", "CUDNN_LOGDEST_DBG": str(log)}
    program = [sys.executable, "-c", LOGGING_PROGRAM.format(problem=problem)]
    finished = subprocess.run(program, env=environment, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    (item,) = _workloads.read(str(log)).items
    assert item.problem == problem
    assert len(item.ran) == 1
    assert set(item.ran) <= set(finished.stdout.split())


@pytest.mark.parametrize(
    ("after", "count"),
    [
        (complaint("E", 614), 1),
        (complaint("W", 614), 1),
        (LAUNCH + complaint("E", 614), 1),
        (LAUNCH + complaint("W", 614), 2),
        (complaint("E", 999), 2),
    ],
    ids=["error", "unsupported", "failed launch", "warning after a launch", "another thread's error"],
)
def test_a_complaint_undoes_only_the_call_that_it_refuses(after, count):
    workload = read(FORWARD + LAUNCH + FORWARD + after)
    assert (workload.items[0].count, len(workload.warnings)) == (count, 2 - count)


def test_a_failed_status_undoes_a_backend_call():
    failure = SUCCESS.replace("SUCCESS (0)", "EXECUTION_FAILED (5000)")
    workload = read(EXECUTE + SUCCESS + OTHER_EXECUTE + failure)
    assert [item.ran for item in workload.items] == [{FIRST_ENGINE: 1}]
    assert "CUDNN_STATUS_EXECUTION_FAILED" in workload.warnings[0]


def test_benchmark_trials_are_noted_and_the_last_engine_comes_last():
    trial = EXECUTE.replace("engine_id: type=int; val=47", "engine_id: type=int; val=3")
    workload = read(EXECUTE + trial + EXECUTE + EXECUTE)
    assert list(workload.items[0].ran.items()) == [(FIRST_ENGINE.replace("47", "3"), 1), (FIRST_ENGINE, 3)]
    assert "counts include the trials" in workload.warnings[0]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("CUDNN_DATA_HALF (2)", "CUDNN_DATA_INT8 (3)", "type INT8 is not supported"),
        ("[4,16,16,16]", "[4,16,15,16]", "its output is (4, 16, 15, 16)"),
        ("[16,3,3,3]", "[16,3,3,__import__]", "dimA has the unreadable value"),
        ("dilationA", "other", "convDesc lacks dilationA"),
        ("nbDims: type=int; val=4", "dimA: type=int; val=[1,1,1,1]", "more than one dimA"),
        ("CONVOLUTION_FORWARD", "MATMUL", "a graph without a convolution"),
        ("i! Process", "", "broken off by another"),
        ("i!     variantPack", "".join(f"i!{' ' * depth}a: b\n" for depth in range(5, 99)), "limit of 64"),
    ],
    ids=lambda value: value[:24],
)
def test_a_call_that_cannot_be_counted_gets_a_warning_with_its_line(old, new, cause):
    workload = read("\n\n" + EXECUTE.replace(old, new) + OTHER_EXECUTE)
    assert [item.ran for item in workload.items] == [{"graph:engine5": 1}]
    (warning,) = workload.warnings
    assert warning.startswith("line 3: ")
    assert cause in warning


POINTWISE = "i!                     operation: type=CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR:\n"


@pytest.mark.parametrize(
    ("old", "new", "cause", "is_named"),
    [
        ("TYPE_LDGA", "TYPE_NEWER", "knob CUDNN_KNOB_TYPE_NEWER is unknown", False),
        ("i!                 engine_id", POINTWISE + "i!                 engine_id", "fused", False),
        ("[3072,1,96,3]", "[4096,1,128,4]", "not both packed", True),
        ("CUDNN_CROSS_CORRELATION (1)", "CUDNN_CONVOLUTION (0)", "flips its filter", True),
        ("CUDNN_DATA_FLOAT (0)", "CUDNN_DATA_HALF (2)", "sums in float16", True),
    ],
)
def test_a_call_that_is_not_quite_our_problem_is_counted_with_a_warning(old, new, cause, is_named):
    workload = read(EXECUTE.replace(old, new))
    assert counts(workload) == counts(read(EXECUTE))
    assert bool(workload.items[0].ran) == is_named
    assert cause in workload.warnings[0]


@pytest.mark.parametrize(
    ("old", "new", "field", "value"),
    [
        ("beta: type=float; val=0", "beta: type=float; val=1", "accumulate", True),
        ("alignmentInBytes: type=int64_t; val=32", "alignmentInBytes: type=int64_t; val=4", "alignment", 4),
        ("[27,1,9,3]", "[27,9,3,1]", "w_layout", "contiguous"),
    ],
)
def test_the_details_of_a_call_reach_the_problem(old, new, field, value):
    assert getattr(read(EXECUTE.replace(old, new)).items[0].problem, field) == value


def test_other_output_and_prefixes_change_nothing():
    lines = recording(FIXED_LOG).splitlines()
    mixed = "".join(
        f"12:00:{number} [rank0]: {line}\n" + "loss=0.5 \r 37%|###| i!\n" * (number % 7 == 0)
        for number, line in enumerate(lines)
    )
    assert read('{"epoch": 1}\n' + "warming up\n" * 50_000 + mixed).items == read(recording(FIXED_LOG)).items


def test_a_log_cut_at_either_end_gives_what_is_whole():
    workload = read(EXECUTE[900:] + OTHER_EXECUTE + EXECUTE[:-200])
    assert [item.ran for item in workload.items] == [{"graph:engine5": 1}]
    last = (EXECUTE[900:] + OTHER_EXECUTE).count("\n") + 1
    assert workload.warnings == (
        "line 1: the log begins in the middle of a record, which is not counted",
        f"line {last}: the log is cut off in this record; those before it are counted",
    )


@pytest.mark.parametrize(
    ("name", "direction", "ran", "version", "warnings"),
    [
        ("cudnn8_callback.log", "backward_filter", {"fixed:1,default": 1}, "8.2.0", ()),
        (
            "cudnn8_excerpt_without_footer.log",
            "forward",
            {"fixed:implicit_precomp_gemm,default": 1},
            "8.2.0",
            (PARTIAL,),
        ),
        ("cudnn7_find_only.log", "forward", {}, "7.5.1", (SEARCHED,)),
    ],
)
def test_logs_of_older_releases(name, direction, ran, version, warnings):
    item = _workloads.Item(replace(L, direction=direction), 1, ran)
    assert read(sample(name)) == _workloads.Workload("cuDNN log", (item,), warnings, (version,))


def unmarked(text, prefix=""):
    return re.sub(r"(?m)^[IWEiwe]! ", prefix, text)


PASTED = {
    "callback": unmarked,
    "callback with nulls": lambda text: re.sub(r"\n(?=.)(?!CuDNN)", "\0", unmarked(text)),
    "logger": lambda text: unmarked(text, "2026-01-05 12:00:00,123 cudnn DEBUG: "),
    "julia": lambda text: re.sub("\u2502 (?=CuDNN)", "\u250c Debug: ", unmarked(text, "\u2502 ")),
    "quoted": lambda text: re.sub("(?m)^", "> ", text),
    "spaces collapsed": lambda text: re.sub(" +", " ", text),
    "callback, spaces collapsed": lambda text: re.sub(" +", " ", unmarked(text, "| ")),
    "unbreakable spaces": lambda text: re.sub("  +", lambda run: "\xa0" * len(run[0]), text),
}


@pytest.mark.parametrize("form", PASTED)
@pytest.mark.parametrize("name", [GRAPH_LOG, FIXED_LOG])
def test_a_callback_or_a_web_page_changes_no_call_and_no_refusal(name, form):
    found, expected = read(PASTED[form](recording(name))), read(recording(name))
    assert (found.items, found.gpus, len(found.warnings)) == (expected.items, expected.gpus, len(expected.warnings))


def without_footer(record):
    return record[: record.index("i! Time")]


def without_header(record):
    return record.partition("\n")[2]


ONE_OF_EACH = {
    function: records(name, rf"I.* cudnn{function}\(")[0]
    for name, functions in (
        (GRAPH_LOG, ["BackendExecute"]),
        (FIXED_LOG, [f"Convolution{each}" for each in PASS_NAMES]),
        (FIXED_LOG, [f"GetConvolution{each}Algorithm_v7" for each in PASS_NAMES]),
    )
    for function in functions
}
EXCERPTS = {
    "no footer": without_footer,
    "no footer or newline": lambda record: without_footer(record).rstrip(),
    "no header": without_header,
    "neither, among prose": lambda record: f"I get:\n```\n{without_header(without_footer(record))}```\nWhy?",
    "neither, nor marks": lambda record: unmarked(without_header(without_footer(record))),
}


@pytest.mark.parametrize("form", EXCERPTS)
@pytest.mark.parametrize("function", ONE_OF_EACH)
def test_an_excerpt_that_shows_a_whole_call_is_counted_with_a_warning(function, form):
    workload = read(EXCERPTS[form](ONE_OF_EACH[function]))
    assert workload.items == read(ONE_OF_EACH[function]).items
    assert PARTIAL.removeprefix("line 1") in workload.warnings[0]


def test_several_excerpts_add_up():
    workload = read(without_footer(EXECUTE) + OTHER_EXECUTE + without_header(EXECUTE) + without_footer(EXECUTE))
    assert [item.ran for item in workload.items] == [{FIRST_ENGINE: 3}, {"graph:engine5": 1}]


def test_an_excerpt_that_lacks_part_of_the_call_says_what():
    assert "the record lacks yDesc" in refusal(FORWARD[: FORWARD.index("i!     yDesc")])
    workload = read(EXECUTE[: EXECUTE.index("i!                     CUDNN_KNOB_TYPE_STAGES")])
    assert (counts(workload), workload.items[0].ran) == (counts(read(EXECUTE)), {})
    assert "the record ends among its knobs" in workload.warnings[-1]


NEWER_KEYS = {
    "Forward": {"src": "x", "filter": "w", "dest": "y"},
    "BackwardData": {"filter": "w", "diff": "dy", "grad": "dx"},
    "BackwardFilter": {"src": "x", "diff": "dy", "grad": "dw"},
}


@pytest.mark.parametrize("keys_are_newer", [False, True])
@pytest.mark.parametrize("function", ["Find{}Algorithm", "Find{}AlgorithmEx", "Get{}Algorithm", "Get{}Algorithm_v7"])
@pytest.mark.parametrize("name", PASS_NAMES)
def test_a_search_lists_its_problem_but_adds_no_calls(name, function, keys_are_newer):
    call, search = ONE_OF_EACH[f"Convolution{name}"], ONE_OF_EACH[f"GetConvolution{name}Algorithm_v7"]
    search = search.replace(f"GetConvolution{name}Algorithm_v7", function.format(f"Convolution{name}"))
    for old, new in NEWER_KEYS[name].items() if keys_are_newer else ():
        search = search.replace(f" {old}Desc", f" {new}Desc")
    alone = read(search * 2)
    assert (counts(alone), alone.items[0].ran, alone.warnings) == (counts(read(call)), {}, (SEARCHED,))
    accumulating = re.sub(r"(beta: .*val=)0", r"\g<1>1", call)
    for ran in (call * 2, accumulating):
        assert read(search + ran + search) == read(ran)


def test_a_search_in_one_file_adds_nothing_to_the_calls_in_another(tmp_path):
    (tmp_path / "a").write_text(ONE_OF_EACH["GetConvolutionForwardAlgorithm_v7"])
    (tmp_path / "b").write_text(FORWARD * 3)
    assert _workloads.read(str(tmp_path / "a"), str(tmp_path / "b")).items == read(FORWARD * 3).items


def test_a_log_without_calls_says_how_to_record_them():
    with pytest.raises(pycudnn.ArgumentError, match="CUDNN_LOGLEVEL_DBG=3"):
        read(complaint("E", 1))


def test_warnings_are_bounded_but_never_hide_a_cut():
    faults = "".join(EXECUTE.replace("[4,16,16,16]", f"[4,16,16,{size}]") for size in range(20, 80))
    warnings = read(EXECUTE + faults + EXECUTE[:900]).warnings
    assert len(warnings) <= 22
    assert "cut off" in warnings[-2]
    assert re.fullmatch(r"and 4\d more warnings, with other causes", warnings[-1])


def test_memory_does_not_grow_with_the_log(tmp_path):
    path = tmp_path / "long.log"
    with path.open("w") as file:
        for step in range(5000):
            file.write(EXECUTE.replace("0x7fe1", hex(step)).replace("Thread=612", f"Thread={step}"))
    tracemalloc.start()
    try:
        (item,) = _workloads.read(str(path)).items
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert item.count == 5000
    assert peak < path.stat().st_size / 4
