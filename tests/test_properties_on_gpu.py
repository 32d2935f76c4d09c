"""Properties over geometry, strides and dtypes. Few examples a test, since each may compile kernels."""

from functools import partial

import pytest

import pycudnn
from tests.support.properties import PROPERTIES, for_examples, problems

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("check", PROPERTIES)]


def has_an_image(problem):
    """Every seed starts with the same one-pixel problem, which would use up one of the few examples."""
    return max(problem.x_shape[2:]) > 1


@pytest.mark.quick_when(family="fixed", seed=0)
@pytest.mark.parametrize("family", [None, "graph", "fixed", "loop"])
@pytest.mark.seeds(2)
def test_dense_and_grouped(memory, check, family, seed):
    on_the_gpu = partial(check, memory=memory, options=pycudnn.Options(algorithm=family))
    for_examples(on_the_gpu, problems().filter(has_an_image), 5, seed, shrink=False)


@pytest.mark.seeds(4)
def test_depthwise(memory, check, seed):
    for_examples(partial(check, memory=memory), problems(depthwise=True).filter(has_an_image), 3, seed, shrink=False)
