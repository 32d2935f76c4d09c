"""Activations and residuals on every family. test_kernels.py has the random tilings, for the sanitizer."""

from dataclasses import replace

import pytest

import pycudnn
from pycudnn._core.activations import ACTIVATIONS
from pycudnn._core.dtypes import FLOATS
from pycudnn.problem import LAYOUTS
from tests.support.checks import check_family
from tests.support.epilogue import check_extreme_values, layer
from tests.support.problems import random_problem, with_random_epilogue
from tests.support.storage import check_any_strides

pytestmark = pytest.mark.gpu

FAMILIES = ["depthwise", "depthwise:general", "graph", "fixed", "loop", "matmul"]


@pytest.mark.quick_when(dtype="bfloat16", activation="silu", residual=True, layout="channels_last")
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("residual", [False, True])
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize(
    ("family", "dtype"),
    [(each, dtype) for each in FAMILIES for dtype in FLOATS if (each, dtype) != ("matmul", "float64")],
)
def test_every_activation(gpu, memory, family, dtype, activation, residual, layout):
    check_family(layer(family, activation, residual, dtype, layout), 0, family, gpu, memory, most=1)


@pytest.mark.parametrize("family", ["graph", "fixed", "loop"])
@pytest.mark.seeds(28)
def test_any_layer(gpu, memory, family, seed):
    problem = with_random_epilogue(random_problem(seed, False, ("forward",)), seed)
    check_family(problem, seed // 3, family, gpu, memory, most=2)


@pytest.mark.quick_when(algorithm="graph")
@pytest.mark.parametrize("algorithm", ["depthwise", "graph"])
def test_extreme_values(memory, algorithm):
    check_extreme_values(algorithm, memory)


@pytest.mark.quick_when(seed=1)
@pytest.mark.seeds(28)
def test_any_strides(memory, seed):
    check_any_strides(with_random_epilogue(random_problem(seed, seed % 3 == 0, ("forward",)), seed), seed, memory)


@pytest.mark.parametrize("family", ["depthwise", "graph"])
def test_verification_passes_the_right_candidates(family):
    problem = replace(layer(family, "hardswish", True, "bfloat16", "channels_last"), accumulate=True)
    results = pycudnn.search(problem, pycudnn.Options(algorithm=family, verify=True))
    assert results[0].error is not None
    assert not [each for each in results if each.status in ("wrong", "failed")]
