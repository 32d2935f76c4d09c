"""Faults reported against other libraries, and then others of each one's kind.

The default must be right. A pinned family must be right or raise `NotSupportedError`; `-rP` shows which it did.
"""

import argparse
import math
from dataclasses import replace

import numpy as np
import pytest

import pycudnn
from pycudnn import Options, Problem
from pycudnn._conv.operation import Convolution
from pycudnn._engine.search import choose
from pycudnn._gpu.device import described_h100
from pycudnn.problem import LAYOUTS, PASSES
from tests.support.calls import call_function
from tests.support.host_device import host_device
from tests.support.oracle import Oracle, chosen_algorithms
from tests.support.problems import random_problem
from tests.support.reported import CASES, REFUSED, call_refused_case, expanded_operands, problems
from tests.support.storage import check_any_strides
from tests.support.tensors import as_float64, tensors_of
from tests.support.whole_numbers import WholeNumbers
from tools.data import layers


@pytest.mark.parametrize("name", REFUSED)
def test_an_empty_image_gets_a_clear_error(name):
    with pytest.raises(pycudnn.ArgumentError, match=REFUSED[name]):
        call_refused_case(name, np.ones)


@pytest.mark.parametrize("name", [name for name in CASES if name not in REFUSED])
def test_a_case_is_planned_without_tf32_or_a_runaway_workspace(name):
    for problem in problems(name):
        choice = choose(Convolution(problem), pycudnn.Options(), described_h100(), None)
        assert choice.program.workspace_bytes <= 1 << 30
        assert not choice.is_coarse


def _check_values(problem):
    check_any_strides(replace(problem, accumulate=True), 1, host_device())


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if 0 < math.prod(case["x"]) <= 2**16])
def test_a_small_case_is_right_with_alpha_and_beta(sanitized, name):
    (problem,) = problems(name)
    # The stand-in for cuDNN computes only in float32.
    sanitized(_check_values, problem if problem.groups == problem.x_shape[1] else replace(problem, dtype="float32"))


@pytest.mark.parametrize("direction", PASSES)
@pytest.mark.seeds(6)
def test_the_sampled_check_of_large_cases_tells_right_from_wrong(monkeypatch, direction, seed):
    pytest.importorskip("torch").manual_seed(seed)
    numbers = WholeNumbers(random_problem(seed * 7, False, [direction], bias=False), "cpu", beta=float(seed % 2))
    assert numbers.fault(None) == ""
    monkeypatch.setattr("tests.support.whole_numbers.call_function", lambda *arguments, **keywords: None)
    assert numbers.fault(None)


def _benchmark_layers(*flags):
    parser = argparse.ArgumentParser()
    layers.add_filters(parser)
    return {case.layer for case in layers.chosen_cases(parser, parser.parse_args(flags))}


def test_the_slow_cases_are_in_the_benchmark_when_asked_for():
    slow = {name: layers.layer_name(problems(name)[0]) for name, case in CASES.items() if case["concern"] == "slow"}
    assert _benchmark_layers("--model", "reported") == set(slow.values())
    assert _benchmark_layers("--model", "reported_pytorch_34977") == {slow["pytorch#34977"]}
    assert _benchmark_layers() == {layers.layer_name(problem) for _, problem in layers.read_layers(layers.LAYERS)}


FAMILIES = (None, "depthwise", "graph", "fixed", "loop", "matmul")
HUGE = ("pytorch#163539", "pytorch#152816", "Paddle#70837")
EMPTY = "Theano#3715"
ORDINARY = [name for name in CASES if name not in (*HUGE, *REFUSED, EMPTY)]


def faults_of_families(fault, families=FAMILIES, **options):
    """`fault` takes options and says what went wrong. Only text is kept, so that no traceback holds GPU memory."""
    faults = {}
    for family in families:
        try:
            # The default runs the depthwise kernels for any size, so their family runs the specialised ones.
            faults[family] = fault(Options(algorithm=family, specialize="now" if family else "auto", **options))
        except pycudnn.NotSupportedError as error:
            print(f"{family}: refused: {str(error).splitlines()[-1].strip()}")
            faults[family] = "" if family else str(error)
        except (pycudnn.Error, AssertionError) as error:
            faults[family] = f"{type(error).__name__}: {error}"
        else:
            print(f"{family}: {faults[family] or 'right'}")
    return {family: text for family, text in faults.items() if text}


def rounding_fault(oracle, device):
    """For `faults_of_families`: every element on real-valued operands, within the oracle's bound."""

    def fault(options):
        tensors = tensors_of(oracle, oracle.tensors, device)
        with chosen_algorithms() as chosen:
            results = call_function(oracle.problem, tensors, alpha=oracle.alpha, beta=oracle.beta, options=options)
        for name, result in results.items():
            oracle.assert_right(name, as_float64(result), "+".join(chosen), tf32=options.allow_tf32)
        return ""

    return fault


@pytest.fixture
def device(torch):
    yield "cuda"
    torch.cuda.empty_cache()


@pytest.fixture
def check_huge(device, most_of_the_gpu):
    def check(problem):
        assert faults_of_families(WholeNumbers(problem, device).fault) == {}

    return check


@pytest.mark.gpu
@pytest.mark.parametrize("name", HUGE)
def test_a_huge_case(check_huge, name):
    check_huge(*problems(name))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "problem",
    [
        replace(*problems("pytorch#163539"), direction="backward_data"),
        Problem((1, 1, 2**31 + 4096), (1, 1, 3), dtype="bfloat16", padding=1),
    ],
    ids=["a data gradient past 2^31 bytes", "an axis past 2^31"],
)
def test_other_huge_sizes(check_huge, problem):
    check_huge(problem)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "problem"),
    [pytest.param(name, each, id=f"{name}-{each.direction}") for name in ORDINARY for each in problems(name)],
)
def test_a_case(device, name, problem):
    numbers = WholeNumbers(problem, device, expanded_operands(name))
    assert faults_of_families(numbers.fault, deterministic=name == "pytorch#28777") == {}


@pytest.mark.gpu
@pytest.mark.quick
@pytest.mark.parametrize("name", REFUSED)
def test_an_empty_image_gets_a_clear_error_in_every_family(torch, device, name):
    for family in FAMILIES:
        with pytest.raises(pycudnn.ArgumentError, match=REFUSED[name]):
            call_refused_case(name, lambda shape: torch.ones(shape, device=device), options=Options(algorithm=family))


@pytest.mark.gpu
@pytest.mark.parametrize("direction", PASSES)
@pytest.mark.parametrize(
    ("name", "dtype", "layout"),
    [
        ("pytorch#192902", "float16", "channels_last"),
        ("pytorch#192902", "float32", "contiguous"),
        ("pytorch#34977", "float16", "contiguous"),
    ],
)
def test_the_other_formats_that_a_report_names(device, name, dtype, layout, direction):
    problem = replace(problems(name)[0], dtype=dtype, layout=layout, w_layout=None, direction=direction)
    assert faults_of_families(WholeNumbers(problem, device, expanded_operands(name)).fault, [None]) == {}


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["mxnet#11241", "NNlib.jl#310"])
def test_a_cold_search_leaves_what_is_added_to(device, name):
    pycudnn.clear_caches()
    numbers = WholeNumbers(*problems(name), device, beta=1.0)
    assert faults_of_families(numbers.fault, search="exhaustive", time_budget=1.0) == {}


@pytest.mark.gpu
@pytest.mark.quick
def test_sums_of_non_negative_data_are_not_negative(torch, device):
    (problem,) = problems("tensorflow#1299")
    # Most windows hold only zeros, which is where a transform's noise shows.
    x = torch.rand(problem.x_shape, device=device).sub_(0.99).clamp_(min=0).mul_(1e6)
    y = pycudnn.conv(x, torch.ones(problem.w_shape, device=device), padding=problem.padding)
    assert (y.min().item(), y.max().item() > 0) == (0, True)


@pytest.mark.gpu
@pytest.mark.parametrize("direction", PASSES)
@pytest.mark.parametrize(
    ("x_shape", "w_shape"),
    [((70000, 2, 3, 3), (3, 2, 2, 2)), ((2, 2, 3, 3), (70000, 2, 2, 2)), ((1, 2, 70000, 2), (3, 2, 2, 2))],
    ids=["batch", "filters", "rows"],
)
def test_an_axis_past_16_bits(device, x_shape, w_shape, direction):
    problem = Problem(x_shape, w_shape, dtype="float32", direction=direction)
    assert faults_of_families(WholeNumbers(problem, device, beta=1.0).fault) == {}


@pytest.mark.gpu
@pytest.mark.quick_when(direction="backward")
@pytest.mark.parametrize("direction", [*PASSES, "backward"])
@pytest.mark.parametrize(
    "problem",
    [problems(EMPTY)[0], Problem((0, 4, 5), (4, 1, 3), dtype="bfloat16", groups=4, stride=2, transposed=True)],
    ids=[EMPTY, "transposed depthwise"],
)
def test_an_empty_batch(device, problem, direction):
    for beta in (0.0, 2.0):
        assert (
            faults_of_families(rounding_fault(Oracle(replace(problem, direction=direction), beta=beta), device)) == {}
        )


ODD_GEOMETRY = {
    "a filter larger than the image": ((2, 3), (5, 7), {"padding": (2, 3)}),
    "padding wider than the filter": ((4, 5), (2, 1), {"padding": (4, 3)}),
    "a stride longer than the image": ((4, 5), (3, 2), {"stride": (9, 6), "padding": ((0, 1), (2, 0))}),
    "taps that meet only padding": ((3, 3), (2, 3), {"dilation": (5, 4), "padding": (2, 4)}),
    "output padding past the stride": ((3, 4), (3, 2), {"dilation": 3, "transposed": True, "output_padding": 2}),
}


@pytest.mark.gpu
@pytest.mark.quick_when(name="taps that meet only padding", direction="backward_data")
@pytest.mark.parametrize("direction", PASSES)
@pytest.mark.parametrize("name", ODD_GEOMETRY)
def test_odd_geometry(device, name, direction):
    """One channel per group, so that every family applies."""
    sizes, taps, geometry = ODD_GEOMETRY[name]
    problem = Problem((2, 4, *sizes), (4, 1, *taps), dtype="float32", groups=4, direction=direction, **geometry)
    assert faults_of_families(rounding_fault(Oracle(problem), device)) == {}


@pytest.mark.gpu
@pytest.mark.parametrize("direction", PASSES)
@pytest.mark.parametrize(("groups", "dtype", "layout"), [(1, "float16", "channels_last"), (8, "float64", "contiguous")])
def test_expanded_filters_and_gradients(device, groups, dtype, layout, direction):
    shapes = (3, 8, 6, 5), (8, 8 // groups, 3, 2)
    problem = Problem(*shapes, dtype=dtype, layout=layout, direction=direction, groups=groups, stride=2, dilation=2)
    for expanded in (["w"], ["dy"], ["x", "w", "dy"]):
        assert faults_of_families(WholeNumbers(problem, device, expanded).fault) == {}, expanded


@pytest.mark.gpu
@pytest.mark.parametrize("direction", PASSES)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_alpha_and_beta_have_the_width_of_the_sums(device, dtype, direction):
    """Neither is a float32, so float64 shows a narrowed one, and the other types one that is read as half a double."""
    problem = Problem((3, 8, 6, 8), (8, 1, 3, 3), dtype=dtype, direction=direction, groups=8, padding=1)
    assert faults_of_families(rounding_fault(Oracle(problem, alpha=1 / 3, beta=-0.1), device)) == {}


@pytest.mark.gpu
@pytest.mark.parametrize("allow_tf32", [False, True])
def test_a_sample_alone_is_as_precise_as_in_its_batch(device, allow_tf32):
    (problem,) = problems("pytorch#107514")
    for batch in (problem.x_shape[0], 1):
        oracle = Oracle(replace(problem, x_shape=(batch, *problem.x_shape[1:])))
        assert faults_of_families(rounding_fault(oracle, device), allow_tf32=allow_tf32) == {}


@pytest.mark.gpu
@pytest.mark.parametrize("direction", PASSES)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("taps", "groups"), [(1, 1), (3, 2)])
def test_float32_is_never_tf32_unasked(device, taps, groups, layout, direction):
    shapes = (4, 64, 8, 8), (64, 64 // groups, taps, taps)
    problem = Problem(*shapes, dtype="float32", layout=layout, direction=direction, groups=groups, padding="same")
    fault = rounding_fault(Oracle(problem), device)
    assert faults_of_families(fault, ["fixed"], allow_tf32=True) == {}  # This choice must not be reused.
    assert faults_of_families(fault) == {}
    assert faults_of_families(fault, ["fixed"], search="exhaustive") == {}


@pytest.mark.gpu
@pytest.mark.parametrize("direction", PASSES)
@pytest.mark.parametrize("limit", [0, 1 << 24, 1 << 30])
def test_a_call_takes_no_more_memory_than_its_workspace_limit(torch, device, limit, direction):
    numbers = WholeNumbers(replace(*problems("pytorch#26950"), direction=direction), device)
    requests = []

    def allocator(nbytes, index, stream):
        requests.append(nbytes)
        return torch.empty(nbytes, dtype=torch.uint8, device=device)

    def fault(options):
        numbers.fault(options)  # The first call may verify its choice, on operands of its own.
        requests.clear()
        return numbers.fault(options) or (f"it took {requests} bytes" if sum(requests) > limit else "")

    assert faults_of_families(fault, workspace_limit=limit, allocator=allocator) == {}
