"""`conv_double_backward` on host arrays, and on device memory with the host standing in for the GPU."""

import re
from dataclasses import replace

import numpy as np
import pytest

import pycudnn
from pycudnn import Problem, conv_double_backward
from pycudnn._conv.double_backward import INPUTS, OUTPUTS, DoubleBackward
from pycudnn._engine import search
from pycudnn._gpu.device import described_h100
from tests.support.double_backward import (
    COTANGENTS,
    SUBSETS,
    assert_right,
    check_double_backward,
    keywords_of,
    random_values,
    terms_of,
)
from tests.support.host_device import host_device
from tests.support.problems import random_problem

DENSE = Problem((2, 4, 6, 5), (6, 2, 3, 2), dtype="float32", groups=2, padding=1)
DEPTHWISE = Problem((2, 8, 12), (8, 1, 3), dtype="float16", groups=8, padding="causal", dw_dtype="float32")


def _inputs(problem, given=COTANGENTS):
    values = random_values(problem, given)
    return {name: values[name].astype(problem.dtype) for name in ("dy", "x", "w", *given)}


@pytest.mark.seeds(16)
def test_it_is_the_derivative_of_conv_backward(seed):
    problem = random_problem(seed, depthwise=seed % 2, dtype="float64")
    inputs, keywords = _inputs(problem), keywords_of(problem)
    results = conv_double_backward(**inputs, **keywords)

    def projection(dy, x, w, **cotangents):
        return sum(map(np.vdot, pycudnn.conv_backward(dy, x, w, **keywords), cotangents.values()))

    # The projection is affine in each argument, so a difference is exact.
    for name, gradient in zip(("dy", "x", "w"), results, strict=True):
        step = np.random.default_rng(seed).standard_normal(gradient.shape)
        change = projection(**inputs | {name: inputs[name] + step}) - projection(**inputs)
        assert change == pytest.approx(np.vdot(gradient, step), abs=1e-8)


@pytest.mark.parametrize("given", SUBSETS)
@pytest.mark.parametrize("need", [(True, True, True), (True, False, False), (False, True, True), (False, False, False)])
def test_a_result_is_none_unless_it_is_needed_and_has_a_term(given, need):
    values = random_values(DENSE, given)
    results = conv_double_backward(**_inputs(DENSE, given), need=need, **keywords_of(DENSE))
    for (name, terms), needed in zip(terms_of(DENSE, values).items(), need, strict=True):
        assert (getattr(results, name) is not None) == bool(needed and terms)
        if needed and terms:
            assert_right(DENSE, values, name, getattr(results, name))


@pytest.mark.parametrize(
    ("channels_last", "expected"),
    [("dy", (True, True, False)), ("ddx", (True, True, False)), ("w", (False, False, True)), ("ddw", (False,) * 3)],
)
def test_activations_follow_activations_and_dw_follows_w(channels_last, expected):
    inputs = _inputs(DENSE)
    inputs[channels_last] = inputs[channels_last].transpose(0, 2, 3, 1).copy().transpose(0, 3, 1, 2)
    results = conv_double_backward(**inputs, **keywords_of(DENSE))
    assert tuple(result.strides[1] == result.itemsize for result in results) == expected


def test_bad_arguments_are_refused_before_anything_is_written():
    inputs, ddy = _inputs(DENSE), np.zeros(DENSE.y_shape, np.float32)
    for message, changes in [
        ("ddx.shape=(1, 4, 6, 5) must be (2, 4, 6, 5)", {"ddx": inputs["ddx"][:1]}),
        ("ddw.dtype='float64' must be 'float32'", {"ddw": inputs["ddw"].astype(np.float64)}),
        ("ddb.shape=(5,) must be (6,)", {"ddb": inputs["ddb"][1:]}),
        ("x=None must be an array", {"x": None}),
        ("out[2].shape=(2, 4, 6, 5) must be (6, 2, 3, 2)", {"out": (ddy, None, np.empty_like(inputs["x"]))}),
        ("out[1] overlaps ddx", {"out": (ddy, inputs["ddx"], None)}),
        ("a nonzero beta needs an out for dx", {"beta": 1}),
        ("does not ask for it", {"need": (False, True, True)}),
    ]:
        with pytest.raises(pycudnn.Error, match=re.escape(message)):
            conv_double_backward(**inputs | {"out": (ddy, None, None)} | changes, **keywords_of(DENSE))
    assert not ddy.any()


def _on_device(problem, given, seed):
    check_double_backward(problem, given, seed, host_device())


@pytest.mark.parametrize(
    ("problem", "given", "seed"),
    [
        (DEPTHWISE, COTANGENTS, 0),
        (replace(DENSE, accumulate=True), COTANGENTS, 1),
        (replace(DENSE, w_shape=(4, 3, 3, 2), transposed=True), ("ddw", "ddb"), 1),
        (DENSE, ("ddx",), 1),
        (replace(DENSE, accumulate=True), ("ddb",), 1),
        (replace(DENSE, x_shape=(0, 4, 6, 5)), ("ddb",), 1),
    ],
)
def test_device_memory_of_any_strides(sanitized, problem, given, seed):
    sanitized(_on_device, problem, given, seed)


@pytest.mark.parametrize("groups", [2, 64])
def test_it_takes_four_launches_whatever_the_number_of_groups(groups):
    problem = Problem((2, groups, 8, 8), (groups, 1, 3, 3), dtype="float32", groups=groups)
    operation = DoubleBackward(problem, frozenset(INPUTS + OUTPUTS))
    assert len(search.choose(operation, pycudnn.Options(), described_h100(), None).program.launches) == 4
