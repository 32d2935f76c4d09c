"""The group loop, and the rewrites around cuDNN calls, against the version-6 stand-in."""

from dataclasses import replace

import pytest

import pycudnn
from pycudnn import cudnn
from pycudnn._conv.operation import Convolution
from pycudnn._engine.search import search
from tests.support.checks import check_family
from tests.support.grouped import without_grouped_kernels
from tests.support.host_device import host_device
from tests.support.problems import grouped_problem, random_problem


@without_grouped_kernels()
def _default_choice(problem, seed):
    return check_family(problem, seed, None, host_device(), most=1)[0]


def _statuses(problem):
    return {
        result.name: (result.status, result.reason)
        for result in search(Convolution(problem), pycudnn.Options(), host_device(), None).results
    }


def test_the_stand_in_is_version_6(sanitized):
    assert sanitized(cudnn.version) == (6, 0, 21)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.seeds(24)
def test_groups_are_looped_over_unasked_and_rightly(sanitized, seed, dtype):
    assert sanitized(_default_choice, grouped_problem(seed, dtype=dtype), seed).startswith("loop:")


@pytest.mark.seeds(12)
def test_one_group_needs_no_loop(sanitized, seed):
    problem = random_problem(seed, depthwise=False, dtype="float32")
    problem = replace(problem, groups=1, x_shape=(2, 4, *problem.x_shape[2:]), w_shape=(4, 4, *problem.w_shape[2:]))
    assert sanitized(_default_choice, problem, seed).startswith("fixed:")


def test_the_search_says_what_cudnn_6_lacks(sanitized):
    statuses = sanitized(_statuses, pycudnn.Problem((1, 4, 5, 5), (4, 2, 3, 3), dtype="float32", groups=2))
    assert statuses["loop:implicit_precomp_gemm,default"] == ("ok", "")
    assert statuses["graph:none"] == ("unsupported", "the graph API came with cuDNN 8; this is 6.0.21")
    assert statuses["fixed:none"] == ("unsupported", "groups=2 needs cuDNN 7; this is 6.0.21")
