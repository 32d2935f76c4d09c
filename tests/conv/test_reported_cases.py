"""Faults reported against other libraries, as far as they can be looked for without a GPU."""

import argparse
import math
from dataclasses import replace

import numpy as np
import pytest

import pycudnn
from pycudnn._conv.operation import Convolution
from pycudnn._engine.search import choose
from pycudnn._gpu.device import described_h100
from pycudnn.problem import PASSES
from tests.support.host_device import host_device
from tests.support.problems import random_problem
from tests.support.reported import CASES, REFUSED, call_refused_case, problems
from tests.support.storage import check_any_strides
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
