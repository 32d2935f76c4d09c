"""`conv_double_backward` in every family, and on every kind of array."""

import re
from dataclasses import replace

import numpy as np
import pytest

import pycudnn
from pycudnn import Options, Problem, conv_double_backward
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
from tests.support.tensors import as_float64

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


DENSE = Problem((2, 4, 6, 5), (6, 2, 3, 2), dtype="float32", groups=2, padding=1)


@pytest.mark.gpu
@pytest.mark.quick_when(seed=0)
@pytest.mark.parametrize("depthwise", [False, True])
@pytest.mark.seeds(8)
def test_random_problems_of_any_strides(memory, depthwise, seed):
    check_double_backward(random_problem(seed, depthwise, ["forward"]), COTANGENTS, seed, memory)


@pytest.mark.gpu
@pytest.mark.quick_when(rank=1)
@pytest.mark.parametrize("family", ["graph", "fixed", "loop", "depthwise"])
@pytest.mark.parametrize(("rank", "transposed"), [(1, True), (3, False)])
def test_every_family(memory, family, rank, transposed):
    shapes = (2, 4, *[6] * rank), (4, 1, *[3] * rank)
    problem = Problem(*shapes, dtype="float32", groups=4, stride=2, padding=1, transposed=transposed)
    check_double_backward(problem, COTANGENTS, 0, memory, Options(algorithm=family))


@pytest.mark.gpu
@pytest.mark.quick_when(batch=0)
@pytest.mark.parametrize("batch", [0, 2])
def test_missing_terms(memory, batch):
    problem = replace(DENSE, x_shape=(batch, 4, 6, 5), accumulate=True)
    for given in SUBSETS:
        check_double_backward(problem, given, 1, memory)


@pytest.mark.gpu
@pytest.mark.parametrize("library", ["torch", "cupy", "jax"])
def test_results_are_of_the_first_arguments_kind(torch, library, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    module = pytest.importorskip("jax.numpy" if library == "jax" else library)
    upload, download = {
        "torch": (lambda array: torch.tensor(array, device="cuda"), as_float64),
        "cupy": (module.asarray, lambda array: array.get()),
        "jax": (module.asarray, np.asarray),
    }[library]
    values = random_values(DENSE, COTANGENTS)
    inputs = {name: upload(values[name].astype(np.float32)) for name in ("dy", "x", "w", *COTANGENTS)}
    for name, result in conv_double_backward(**inputs, alpha=0.5, **keywords_of(DENSE))._asdict().items():
        assert type(result) is type(inputs["dy"])
        assert_right(DENSE, values, name, download(result), alpha=0.5)
