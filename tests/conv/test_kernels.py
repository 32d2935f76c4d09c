"""Our own kernels against the reference. test_sanitizer.py runs the GPU's cases again under compute-sanitizer."""

from dataclasses import replace

import numpy as np
import pytest

import pycudnn
from pycudnn._conv import rewrites
from pycudnn._conv.families.depthwise import banded, general
from pycudnn._conv.operation import Convolution
from pycudnn._conv.task import TRANSPOSED_NAMES, lower
from pycudnn._core.operands import Strided
from pycudnn._engine.search import Testbed
from pycudnn._gpu.launch.copying import copy
from pycudnn._gpu.launch.program import Program
from pycudnn.problem import DIRECTIONS, PASSES
from tests.support.checks import check_family, check_random_banding, check_random_tiling, first_that_builds
from tests.support.copies import LARGE_COPIES, check_large_copy
from tests.support.grouped import check_random_boxing, narrow_problem
from tests.support.harness import check_program, oracle_for
from tests.support.host_device import host_device
from tests.support.problems import random_problem, with_random_epilogue
from tests.support.slices import check_bias_gradient_in_place
from tests.support.storage import check_any_strides


@pytest.mark.quick_when(seed=(0, 5, 10, 15))
@pytest.mark.seeds(64, gpu=128)
def test_any_tiling(target, seed):
    check_random_tiling(seed, *target)


@pytest.mark.quick_when(seed=(1, 6))
@pytest.mark.seeds(32, gpu=96)
def test_any_tiling_for_any_size(target, seed):
    check_random_tiling(seed, *target, with_epilogue=target.is_gpu and seed % 7 == 6, for_any_size=True)


@pytest.mark.quick_when(seed=(0, 4, 5))
@pytest.mark.seeds(24, gpu=96)
def test_any_banding(target, seed):
    check_random_banding(seed, *target)


@pytest.mark.gpu
@pytest.mark.quick_when(seed=1)
@pytest.mark.parametrize("check", [check_random_tiling, check_random_banding])
@pytest.mark.seeds(48)
def test_slices_are_read_in_place(gpu, memory, check, seed):
    check(seed, gpu, memory, with_epilogue=seed % 14 > 10, on_slices=True)


@pytest.mark.gpu
@pytest.mark.quick_when(seed=0)
@pytest.mark.seeds(16)
def test_the_bias_gradient_of_a_slice(gpu, memory, seed):
    check_bias_gradient_in_place(seed, gpu, memory)


@pytest.mark.quick_when(seed=(0, 4, 8))
@pytest.mark.seeds(36, gpu=144)
def test_any_grouped_tiling_and_box(target, seed):
    check_random_boxing(seed, *target)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", [0, 4, 8, 9, 13, 17])
def test_every_grouped_candidate(gpu, memory, seed):
    check_family(narrow_problem(seed), seed, "grouped", gpu, memory)


@pytest.mark.quick_when(case=tuple(LARGE_COPIES[:2]))
@pytest.mark.parametrize("case", LARGE_COPIES)
def test_large_copies_go_by_tiles_or_vectors(target, case):
    check_large_copy(*case, *target)


@pytest.mark.gpu
@pytest.mark.quick_when(seed=2)
@pytest.mark.parametrize("check", [check_random_tiling, check_random_banding, check_random_boxing])
@pytest.mark.seeds(28)
def test_any_epilogue(gpu, memory, check, seed):
    check(seed, gpu, memory, with_epilogue=True)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["depthwise:general", "fixed"])
@pytest.mark.seeds(14)
def test_the_epilogue_of_the_simple_kernels(gpu, memory, family, seed):
    check_family(
        with_random_epilogue(random_problem(seed, True, ("forward",)), seed), seed // 3, family, gpu, memory, 1
    )


@pytest.mark.quick_when(seed=(0, 2))
@pytest.mark.seeds(24)
def test_the_general_kernel(target, seed):
    problem, values = random_problem(seed, depthwise=True), seed // 3 if target.is_gpu else seed
    assert check_family(problem, values, "depthwise:general", *target) == ["depthwise:general"]


@pytest.mark.quick_when(seed=0)
@pytest.mark.seeds(12, gpu=16)
def test_the_bias_gradient(target, seed):
    problem = random_problem(seed, depthwise=False, directions=("backward",), need=(False, False, True))
    assert check_family(problem, seed, None, *target) == ["depthwise:channel_sum"]


@pytest.mark.gpu
@pytest.mark.seeds(16)
def test_repacking(memory, seed):
    check_any_strides(random_problem(seed, True, DIRECTIONS), seed, memory, pycudnn.Options(algorithm="depthwise"))


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize(
    ("x_shape", "taps"),
    [((70, 48, 28, 28), (3, 3)), ((3, 16, 20, 14), (31, 27)), ((2, 22, 6, 9, 8), (5, 5, 5)), ((5, 40, 2051), (4,))],
)
def test_default_tilings(gpu, memory, x_shape, taps, direction, layout):
    groups = x_shape[1]
    problem = pycudnn.Problem(
        x_shape, (groups, 1, *taps), dtype="bfloat16", layout=layout, direction=direction, padding="same", groups=groups
    )
    (name,) = check_family(problem, 0, "depthwise", gpu, memory, most=1, allow_banded=False)
    assert "general" not in name


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize("direction", PASSES)
@pytest.mark.parametrize("shapes", [((27, 72, 14, 30), (72, 1, 7, 9)), ((5, 72, 7, 14, 30), (72, 1, 5, 3, 3))])
def test_a_banded_block_walks_many_items(gpu, memory, shapes, direction, layout):
    problem = pycudnn.Problem(*shapes, dtype="float16", layout=layout, direction=direction, padding="same", groups=72)
    task = lower(problem)
    _, few_blocks = first_that_builds(banded.ranked_bandings(task, gpu.limits), task, gpu, partitions=2)
    check_program(few_blocks, "depthwise:banded", oracle_for(problem, 0), gpu, memory)


@pytest.mark.quick_when(accumulate=True)
@pytest.mark.parametrize("accumulate", [False, True])
def test_an_empty_batch(target, accumulate):
    problem = pycudnn.Problem((0, 5, 6, 8), (3, 5, 5, 6), dtype="float32", direction="backward", accumulate=accumulate)
    assert check_family(problem, 0, None, *target) == ["depthwise:empty"]


@pytest.mark.gpu
@pytest.mark.seeds(16)
def test_the_epilogue(gpu, memory, seed):
    """Around our general kernel, so that nothing of cuDNN's runs under the sanitizer."""
    problem = random_problem(seed, depthwise=True, directions=("forward",), bias=True)
    plain = general.build(lower(replace(problem, bias=False)), gpu).bound(alpha=1.0, beta=0.0)
    complete = rewrites.with_scales(plain, lower(problem), gpu)
    complete = complete.bound(**TRANSPOSED_NAMES) if problem.transposed else complete
    check_program(complete, "graph:stand-in", oracle_for(problem, seed // 8), gpu, memory)


@pytest.mark.gpu
@pytest.mark.quick_when(direction="forward")
@pytest.mark.parametrize("direction", DIRECTIONS)
def test_the_kernels_of_the_search(direction):
    problem = pycudnn.Problem((3, 5, 41, 37), (5, 1, 3, 3), dtype="float16", direction=direction, groups=5)
    options = pycudnn.Options(search="exhaustive", verify=True, algorithm="depthwise:general")
    if direction == "backward":
        options = pycudnn.Options(verify=True, algorithm="depthwise")
    assert pycudnn.search(problem, options)[0].status == "ok"


def _family(problem, seed, family):
    return check_family(problem, seed, family, host_device(), most=1, allow_banded=False)


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize("direction", ["forward", "backward_data", "backward_filter"])
@pytest.mark.parametrize(("x_shape", "taps"), [((2, 6, 14, 14), (27, 27)), ((2, 4, 5, 6, 8), (5, 5, 5))])
def test_filters_too_large_for_registers(sanitized, x_shape, taps, direction, layout):
    groups = x_shape[1]
    problem = pycudnn.Problem(
        x_shape, (groups, 1, *taps), dtype="bfloat16", layout=layout, direction=direction, padding="same", groups=groups
    )
    (name,) = sanitized(_family, problem, 1, "depthwise")
    assert name != "depthwise:general"


def _copied(source, target):
    def form(array):
        return Strided(array.shape, tuple(stride // array.itemsize for stride in array.strides), array.dtype.name)

    program = copy(form(source), form(target), host_device())
    Testbed(host_device(), 0, None).run(program, source=source.ctypes.data, target=target.ctypes.data)


def _check_copies():
    base = np.arange(2 * 6 * 5 * 8, dtype=np.float32).reshape(2, 6, 5, 8)
    for source in (
        base[:, ::2, :, 1:],
        base[::-1, :, ::-1],
        base.transpose(0, 3, 1, 2),
        np.broadcast_to(base[:1, :, :1], base.shape),
    ):
        target = np.full(source.shape, np.nan, np.float16)
        _copied(source, target)
        np.testing.assert_array_equal(target, source)
    padded = np.full((2, 6, 7, 6), np.nan, np.float32)
    _copied(base, padded)
    np.testing.assert_array_equal(padded, np.pad(base[..., :6], ((0, 0), (0, 0), (0, 2), (0, 0))))


def test_copies_follow_any_strides_and_pad_with_zeros(sanitized):
    sanitized(_check_copies)


def _check_faulty(fault):
    problem = pycudnn.Problem((1, 2, 9), (2, 1, 3), dtype="float32", groups=2)
    options = pycudnn.Options(algorithm="depthwise:general")
    wrong = {
        "shifted": replace(problem, padding=((1, 0),), x_shape=(1, 2, 8)),
        "overrun": replace(problem, x_shape=(2, 2, 9)),
    }
    idle = Program()
    program = (
        pycudnn._engine.search.choose(Convolution(wrong[fault]), options, host_device(), None).program
        if fault in wrong
        else idle
    )
    check_program(program, "depthwise:faulty", oracle_for(problem, 0), host_device())


@pytest.mark.parametrize(("fault", "report"), [("idle", "wrong"), ("shifted", "wrong"), ("overrun", "worker died")])
def test_the_harness_catches_faults(sanitized, fault, report):
    with pytest.raises(AssertionError, match=report):
        sanitized(_check_faulty, fault)
