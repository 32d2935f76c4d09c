"""Properties over geometry, strides and dtypes: of the NumPy path, and of our device code run on the host."""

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
