"""Every candidate of cuDNN's families against the float64 reference, element by element."""

from contextlib import closing

import pytest

import pycudnn
from pycudnn._gpu.gpu import gpu as find_gpu
from pycudnn.problem import DIRECTIONS
from tests.support.checks import check_family
from tests.support.gpu_memory import GpuMemory
from tests.support.grouped import without_grouped_kernels
from tests.support.problems import grouped_problem, random_problem
from tests.support.storage import check_any_strides
from tests.support.workers import Worker, build_cudnn6

pytestmark = pytest.mark.gpu


@pytest.mark.quick_when(seed=(0, 4, 8))
@pytest.mark.parametrize("family", ["graph", "fixed", "loop"])
@pytest.mark.seeds(120)
def test_dense_and_grouped(gpu, memory, family, seed):
    check_family(random_problem(seed, depthwise=False), seed // 24, family, gpu, memory)


@pytest.mark.quick_when(family=("graph", "fixed", "loop"), seed=3)
@pytest.mark.parametrize("family", ["graph", "fixed", "loop", "depthwise"])
@pytest.mark.seeds(24)
def test_depthwise(gpu, memory, family, seed):
    check_family(random_problem(seed, depthwise=True), seed // 3, family, gpu, memory)


@pytest.mark.parametrize("family", ["graph", "fixed"])
@pytest.mark.parametrize("taps", [1, 3, 5])
@pytest.mark.seeds(24)
def test_shapes_that_the_fastest_engines_take(gpu, memory, family, taps, seed):
    like = random_problem(seed, depthwise=False)
    problem = pycudnn.Problem(
        (8, 64, 16, 16),
        (32, 64, taps, taps),
        dtype=like.dtype,
        layout=like.layout,
        direction=like.direction,
        padding="same",
    )
    check_family(problem, 0, family, gpu, memory)


@pytest.mark.quick_when(depthwise=False, seed=(1, 3))
@pytest.mark.parametrize("depthwise", [False, True])
@pytest.mark.seeds(32)
def test_the_functions_take_any_strides(memory, depthwise, seed):
    check_any_strides(random_problem(seed, depthwise, DIRECTIONS), seed, memory)


@pytest.fixture(scope="module")
def with_cudnn6(tmp_path_factory):
    with closing(Worker(PYCUDNN_LIBRARY=build_cudnn6(tmp_path_factory.mktemp("cudnn6"), on_host=False))) as worker:
        yield worker


@without_grouped_kernels()
def _check_default_choices(seeds):
    gpu = find_gpu(0)
    for seed in seeds:
        problem = grouped_problem(seed)
        names = check_family(problem, seed, None, gpu, GpuMemory(gpu))
        assert pycudnn.Plan(problem).algorithm == names[0]
        assert {name.partition(":")[0] for name in names} == {"loop"}
    return pycudnn.cudnn.version()


def test_cudnn_6_loops_over_groups_by_itself(with_cudnn6):
    assert with_cudnn6(_check_default_choices, range(24)) == (6, 0, 21)
