"""Pointwise layers: the `matmul` family, and the untimed choice between it and cuDNN."""

import pytest

import pycudnn
from pycudnn import Options, Plan, Problem
from pycudnn.problem import LAYOUTS, PASSES
from tests.support.checks import check_family
from tests.support.problems import patchify_problem, pointwise_problem
from tests.support.storage import check_any_strides

pytestmark = pytest.mark.gpu


@pytest.mark.quick_when(seed=(0, 4, 8))
@pytest.mark.seeds(72)
def test_every_candidate_is_right(gpu, memory, seed):
    check_family(pointwise_problem(seed), seed // 18, "matmul", gpu, memory)


@pytest.mark.quick_when(seed=(0, 5))
@pytest.mark.seeds(72)
def test_patchify_layers_are_right(gpu, memory, seed):
    names = check_family(patchify_problem(seed), seed // 18, "matmul", gpu, memory)
    assert all(name.endswith(",patches") for name in names)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("direction", PASSES)
def test_large_patchify_layers_are_right(gpu, memory, direction, layout):
    shapes = (9, 40, 30, 28), (136, 40, 2, 2)
    problem = Problem(*shapes, dtype="bfloat16", layout=layout, direction=direction, stride=2)
    check_family(problem, 0, "matmul", gpu, memory, most=1)


def test_a_patch_embedding_with_a_bias_is_a_matrix_product_unasked():
    problem = Problem((8, 3, 96, 96), (192, 3, 12, 12), dtype="float16", layout="channels_last", stride=12, bias=True)
    assert Plan(problem).algorithm.endswith(",patches")


@pytest.mark.seeds(18)
def test_any_strides_and_a_bias_at_any_address(memory, seed):
    check_any_strides(pointwise_problem(seed), seed // 2, memory, Options(algorithm="matmul"))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("direction", PASSES)
@pytest.mark.parametrize(
    ("x_shape", "filters"),
    # On the first four, cuDNN's first choice adds partial sums in 16 bits in some pass.
    [((128, 28, 1, 1), 672), ((1, 1024, 14, 14), 256), ((1, 512, 7, 7), 2048), ((128, 256, 56, 56), 64)]
    + [((batch, 4096, 4, 4), 24) for batch in (1, 4, 32)],
)
def test_the_untimed_choice_sums_in_float32_and_can_be_pinned(x_shape, filters, direction, layout):
    problem = Problem(x_shape, (filters, x_shape[1], 1, 1), dtype="bfloat16", layout=layout, direction=direction)
    name = Plan(problem).algorithm
    (result,) = pycudnn.search(problem, Options(algorithm=name, verify=True))
    assert (result.name, result.status, result.reason) == (name, "ok", "")


@pytest.mark.quick
def test_a_bias_takes_no_launch_of_its_own():
    problem = Problem((32, 96, 14, 14), (384, 96, 1, 1), dtype="bfloat16", layout="channels_last", bias=True)
    assert len(Plan(problem)._choice.program.plain_launches) == 1
