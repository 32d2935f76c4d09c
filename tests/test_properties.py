"""Properties over geometry, strides and dtypes. Device code gets few examples, since each may compile kernels."""

from functools import partial

import pytest

import pycudnn
from tests.support.host_device import host_device
from tests.support.properties import PROPERTIES, for_examples, problems

pytestmark = pytest.mark.parametrize("check", PROPERTIES)


@pytest.mark.parametrize("depthwise", [False, True])
@pytest.mark.seeds(1)
def test_numpy_arrays(check, depthwise, seed):
    for_examples(check, problems(("float16", "float32", "float64"), depthwise), 40, seed)


def _on_the_host_device(check, algorithm, problem, storage_seed):
    if problem.direction == "backward":
        algorithm = dict.fromkeys(("backward_data", "backward_filter"), algorithm)
    check(problem, storage_seed, host_device(), pycudnn.Options(algorithm=algorithm))


@pytest.mark.parametrize("algorithm", ["loop", "depthwise:general"])
@pytest.mark.seeds(1)
def test_device_code(sanitized, check, algorithm, seed):
    """These two take any geometry without compiling for it."""
    strategy = problems(("float32",), depthwise=algorithm != "loop")
    for_examples(partial(sanitized, _on_the_host_device, check, algorithm), strategy, 12, seed, shrink=False)


def has_an_image(problem):
    """Every seed starts with the same one-pixel problem, which would use up one of the few examples."""
    return max(problem.x_shape[2:]) > 1


@pytest.mark.gpu
@pytest.mark.quick_when(family="fixed", seed=0)
@pytest.mark.parametrize("family", [None, "graph", "fixed", "loop"])
@pytest.mark.seeds(2)
def test_dense_and_grouped(memory, check, family, seed):
    on_the_gpu = partial(check, memory=memory, options=pycudnn.Options(algorithm=family))
    for_examples(on_the_gpu, problems().filter(has_an_image), 5, seed, shrink=False)


@pytest.mark.gpu
@pytest.mark.seeds(4)
def test_depthwise(memory, check, seed):
    for_examples(partial(check, memory=memory), problems(depthwise=True).filter(has_an_image), 3, seed, shrink=False)
