"""`conv_double_backward` in every family, and on every kind of array."""

from dataclasses import replace

import numpy as np
import pytest

from pycudnn import Options, Problem, conv_double_backward
from tests.support.double_backward import (
    COTANGENTS,
    SUBSETS,
    assert_right,
    check_double_backward,
    keywords_of,
    random_values,
)
from tests.support.problems import random_problem
from tests.support.tensors import as_float64

pytestmark = pytest.mark.gpu

DENSE = Problem((2, 4, 6, 5), (6, 2, 3, 2), dtype="float32", groups=2, padding=1)


@pytest.mark.quick_when(seed=0)
@pytest.mark.parametrize("depthwise", [False, True])
@pytest.mark.seeds(8)
def test_random_problems_of_any_strides(memory, depthwise, seed):
    check_double_backward(random_problem(seed, depthwise, ["forward"]), COTANGENTS, seed, memory)


@pytest.mark.quick_when(rank=1)
@pytest.mark.parametrize("family", ["graph", "fixed", "loop", "depthwise"])
@pytest.mark.parametrize(("rank", "transposed"), [(1, True), (3, False)])
def test_every_family(memory, family, rank, transposed):
    shapes = (2, 4, *[6] * rank), (4, 1, *[3] * rank)
    problem = Problem(*shapes, dtype="float32", groups=4, stride=2, padding=1, transposed=transposed)
    check_double_backward(problem, COTANGENTS, 0, memory, Options(algorithm=family))


@pytest.mark.quick_when(batch=0)
@pytest.mark.parametrize("batch", [0, 2])
def test_missing_terms(memory, batch):
    problem = replace(DENSE, x_shape=(batch, 4, 6, 5), accumulate=True)
    for given in SUBSETS:
        check_double_backward(problem, given, 1, memory)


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
