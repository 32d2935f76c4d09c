"""The .cu files, compiled for the host and run under AddressSanitizer against the reference."""

from dataclasses import replace

import numpy as np
import pytest

import pycudnn
from pycudnn._conv.operation import Convolution
from pycudnn._core.operands import Strided
from pycudnn._engine.search import Testbed
from pycudnn._gpu.launch.copying import copy
from pycudnn._gpu.launch.program import Program
from tests.support.checks import check_family, check_random_banding, check_random_tiling
from tests.support.copies import LARGE_COPIES, check_large_copy
from tests.support.harness import check_program, oracle_for
from tests.support.host_device import host_device
from tests.support.problems import random_problem


def _random_tiling(seed):
    check_random_tiling(seed, host_device())


def _random_tiling_for_any_size(seed):
    check_random_tiling(seed, host_device(), for_any_size=True)


def _random_banding(seed):
    check_random_banding(seed, host_device())


def _family(problem, seed, family):
    return check_family(problem, seed, family, host_device(), most=1, allow_banded=False)


@pytest.mark.seeds(64)
def test_any_tiling_is_right(sanitized, seed):
    sanitized(_random_tiling, seed)


@pytest.mark.seeds(32)
def test_any_tiling_for_any_size_is_right(sanitized, seed):
    sanitized(_random_tiling_for_any_size, seed)


@pytest.mark.seeds(24)
def test_any_banding_is_right(sanitized, seed):
    sanitized(_random_banding, seed)


@pytest.mark.seeds(24)
def test_the_general_kernel_is_right(sanitized, seed):
    problem = random_problem(seed, depthwise=True)
    assert sanitized(_family, problem, seed, "depthwise:general") == ["depthwise:general"]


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


@pytest.mark.seeds(12)
def test_the_bias_gradient_is_right(sanitized, seed):
    problem = random_problem(seed, depthwise=False, directions=("backward",), need=(False, False, True))
    assert sanitized(_family, problem, seed, None) == ["depthwise:channel_sum"]


@pytest.mark.parametrize("accumulate", [False, True])
def test_an_empty_batch_gives_zero_gradients(sanitized, accumulate):
    problem = pycudnn.Problem((0, 5, 6, 8), (3, 5, 5, 6), dtype="float32", direction="backward", accumulate=accumulate)
    assert sanitized(_family, problem, 0, None) == ["depthwise:empty"]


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


def _check_large_copy(case):
    check_large_copy(*case, host_device(), host_device())


@pytest.mark.parametrize("case", LARGE_COPIES)
def test_large_copies_go_by_tiles_or_vectors(sanitized, case):
    sanitized(_check_large_copy, case)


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
