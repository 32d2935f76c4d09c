"""The public functions and plans on device memory, with the host standing in for the GPU."""

import re
import warnings
from dataclasses import replace

import numpy as np
import pytest

import pycudnn
from pycudnn import Options, Plan, Problem, View
from pycudnn.problem import DIRECTIONS
from tests.support.host_device import host_device
from tests.support.problems import random_problem
from tests.support.storage import check_any_strides

PROBLEM = Problem((2, 4, 6), (4, 1, 1), dtype="float32", groups=4)


def _any_strides(problem, seed):
    check_any_strides(problem, seed, host_device())


@pytest.mark.seeds(16)
def test_depthwise_functions_take_any_strides(sanitized, seed):
    sanitized(_any_strides, random_problem(seed, True, DIRECTIONS, dtype=("float16", "float32")[seed // 8 % 2]), seed)


@pytest.mark.seeds(16)
def test_dense_functions_take_any_strides(sanitized, seed):
    sanitized(_any_strides, random_problem(seed, False, DIRECTIONS, dtype="float32"), seed)


def _view(array):
    host_device()
    return View(array.ctypes.data, array.shape, array.dtype, [stride // array.itemsize for stride in array.strides])


def _operands():
    return (
        np.ones(PROBLEM.x_shape, np.float32),
        np.full(PROBLEM.w_shape, 3, np.float32),
        np.zeros(PROBLEM.y_shape, np.float32),
    )


def _check_plan_refusals():
    x, w, y = _operands()
    x_view, w_view, y_view = map(_view, (x, w, y))
    plan = Plan(PROBLEM, device=0)
    channels_last, roomy = np.ones((2, 6, 4), np.float32).swapaxes(1, 2), np.ones(49, np.float32)
    for message, inputs, keywords in [
        ("takes (x, w), not 1 arrays", [x_view], {}),
        ("x.shape=(1, 4, 6) must be (2, 4, 6)", [_view(x[:1]), w_view], {}),
        ("w.dtype='float16' must be 'float32'", [x_view, replace(w_view, dtype="float16")], {}),
        ("strides=(24, 1, 4), which is not packed contiguous", [_view(channels_last), w_view], {}),
        ("x is aligned to 4 bytes", [_view(roomy[1:].reshape(x.shape)), w_view], {}),
        ("accumulate=True", [x_view, w_view], {"beta": 1}),
        ("out overlaps x", [y_view, w_view], {}),
        ("the plan is for 'cuda:0'", [x, w], {"out": y}),
    ]:
        with pytest.raises(pycudnn.Error, match=re.escape(message)):
            plan(*inputs, **{"out": y_view} | keywords)
    assert not y.any()
    assert plan(x_view, w_view, out=y_view, alpha=2) is y_view
    assert (y == 6).all()


def test_a_plan_refuses_operands_that_do_not_match_and_writes_nothing(sanitized):
    sanitized(_check_plan_refusals)


def _check_workspace():
    x, dw, dy = _operands()
    operands = _view(x), _view(dy)
    plan = Plan(replace(PROBLEM, direction="backward_filter"), device=0)
    memory = np.empty(plan.workspace_bytes, np.uint8)
    for message, workspace in [
        (f"workspace holds 4 bytes; {plan.workspace_bytes} are needed", (memory.ctypes.data, 4)),
        ("not a multiple of 16", memory.ctypes.data + 4),
        ("workspace is on the host", memory),
        ("workspace overlaps x", x.ctypes.data),
        ("must be an array on the GPU or an address", "plenty"),
    ]:
        with pytest.raises(pycudnn.Error, match=re.escape(message)):
            plan(*operands, out=_view(dw), workspace=workspace)
    assert (dw == 3).all()
    plan(*operands, out=_view(dw), workspace=memory.ctypes.data)
    assert not dw.any()


def test_a_workspace_is_checked(sanitized):
    sanitized(_check_workspace)


def _check_copy_policy():
    x, w, y = _operands()
    wide = np.ones((2, 4, 12), np.float32)
    strided, w_view, y_view = map(_view, (wide[..., ::2], w, y))
    with pytest.raises(ValueError, match=re.escape("a copy is needed: x has shape=(2, 4, 6) and strides=(48, 12, 2)")):
        pycudnn.conv(strided, w_view, groups=4, out=y_view, options=Options(copy="error"))
    assert not y.any()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for operand in (strided, strided, _view(x)):
            pycudnn.conv(operand, w_view, groups=4, out=y_view, options=Options(copy="warn"))
    assert [(warning.category, warning.filename) for warning in caught] == [(pycudnn.CopyWarning, __file__)] * 2


def test_copies_can_be_reported_or_refused(sanitized):
    sanitized(_check_copy_policy)


def _check_caches():
    x, w, y = _operands()
    pycudnn.clear_caches()
    for stride in (1, 1, [1]):
        pycudnn.conv(_view(x), _view(w), stride=stride, groups=4, out=_view(y))
    assert pycudnn.cache_info()[:3] == (2, 1, 1)
    pycudnn.clear_caches()
    assert pycudnn.cache_info() == (0, 0, 0, 0)


def test_calls_share_plans_and_caches_can_be_cleared(sanitized):
    sanitized(_check_caches)


def _check_pins():
    host_device()
    backward = replace(PROBLEM, direction="backward")
    split = Plan(
        backward, Options(algorithm={"backward_data": "loop", "backward_filter": "depthwise:general"}), device=0
    )
    assert split.algorithm == "loop:1,default+depthwise:general"
    assert Plan(backward, Options(algorithm=split.algorithm), device=0).algorithm == split.algorithm
    fused = Plan(backward, device=0).algorithm
    assert fused.startswith("depthwise:fused")
    assert Plan(backward, Options(algorithm=fused), device=0).algorithm == fused
    for problem in (PROBLEM, backward):
        with pytest.raises(pycudnn.NotSupportedError, match=r"(?s)algorithm='graph' does not apply.*came with cuDNN 8"):
            Plan(problem, Options(algorithm="graph"), device=0)
        with pytest.raises(pycudnn.NotSupportedError, match="no candidate has that name"):
            Plan(problem, Options(algorithm="depthwise:fastest"), device=0)


def test_families_and_names_can_be_pinned(sanitized):
    sanitized(_check_pins)
