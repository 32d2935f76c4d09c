"""Activations and residuals in our kernels and after cuDNN's, on the host under AddressSanitizer."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

import pycudnn
from pycudnn import ArgumentError, Options, View, reference
from pycudnn._conv.families import depthwise
from pycudnn._conv.operation import Convolution
from pycudnn._conv.rewrites import reshaped
from pycudnn._conv.task import lower
from pycudnn._core import activations
from pycudnn._engine import search
from pycudnn._gpu.device import described_h100
from tests.support.checks import check_family, check_random_banding, check_random_tiling
from tests.support.epilogue import check_extreme_values, layer
from tests.support.harness import check_program, oracle_for
from tests.support.host_device import host_device
from tests.support.problems import random_problem, with_random_epilogue
from tests.support.storage import check_any_strides


def _on_host(check, seed):
    check(seed, host_device(), with_epilogue=True)


@pytest.mark.seeds(14)
def test_any_tiling(sanitized, seed):
    sanitized(_on_host, check_random_tiling, seed)


@pytest.mark.seeds(5)
def test_any_banding(sanitized, seed):
    sanitized(_on_host, check_random_banding, 3 * seed)


def _family(family, seed):
    # The stand-in for cuDNN computes in float32, to which bfloat16 is widened.
    dtype = {"dtype": ("float32", "bfloat16")[seed // 2 % 2]} if family == "loop" else {}
    problem = with_random_epilogue(random_problem(seed, "depthwise" in family, ("forward",), **dtype), 3 * seed)
    check_family(problem, seed // 2, family, host_device(), most=1)


@pytest.mark.parametrize("family", ["depthwise:general", "loop"])
@pytest.mark.seeds(8)
def test_the_general_kernel_and_the_pass_after_cudnn(sanitized, family, seed):
    sanitized(_family, family, seed)


def _extreme_values():
    check_extreme_values("loop", host_device())


def test_extreme_values(sanitized):
    sanitized(_extreme_values)


def _any_strides(seed):
    problem = layer("depthwise", "relu6", True, "float32", "contiguous")
    check_any_strides(problem, seed, host_device(), Options(algorithm="depthwise:general"))


@pytest.mark.seeds(6)
def test_a_residual_takes_any_strides(sanitized, seed):
    sanitized(_any_strides, seed)


def _rewritten(rewrite):
    problem = layer("depthwise", "relu6", True, "float32", "contiguous")
    with mock.patch.multiple(reshaped, _CUDNN_LIMIT_BYTES=0, _SLICE_BYTES=1):
        candidate = next(rewrite(depthwise.propose_general, lower(problem), host_device()))
    check_program(candidate.build(), candidate.name, oracle_for(problem, 1), host_device())


@pytest.mark.parametrize("rewrite", [reshaped.in_batch_slices, reshaped.in_other_layout])
def test_rewrites_carry_the_residual(sanitized, rewrite):
    sanitized(_rewritten, rewrite)


def _verdicts():
    host_device()
    problem = replace(layer("depthwise", "gelu", True, "float32", "contiguous"), accumulate=True)
    options = Options(algorithm="depthwise:general", verify=True)
    right = pycudnn.search(problem, options, device=0)
    with mock.patch.dict(activations.ACTIVATIONS, gelu=activations.ACTIVATIONS["gelu_tanh"]):
        return [each.status for each in (*right, *pycudnn.search(problem, options, device=0))]


def test_verification_tells_the_two_gelus_apart(sanitized):
    assert sanitized(_verdicts) == ["ok", "wrong"]


def _plans():
    host_device()
    problem, options = (
        layer("depthwise", "relu6", True, "float32", "contiguous"),
        Options(algorithm="depthwise:general"),
    )
    arrays = [each.astype(np.float32) for each in oracle_for(problem, 0).values.values()]
    x, w, bias, residual, out = (View(each.ctypes.data, each.shape, "float32") for each in arrays)
    expected = reference.conv(*arrays[:3], padding=1, groups=16, activation="relu6", residual=arrays[3])
    plan = pycudnn.Plan(problem, options, device=0)
    for more, keywords in (([residual], {}), ([], {"residual": residual})):
        arrays[-1][...] = np.nan
        plan(x, w, bias, *more, out=out, **keywords)
        np.testing.assert_allclose(arrays[-1], expected, atol=1e-5)
    with pytest.raises(TypeError, match=r"takes \(x, w, bias, residual\), not 3 arrays"):
        plan(x, w, bias, out=out)
    with pytest.raises(ArgumentError, match="residual=True"):
        pycudnn.Plan(replace(problem, residual=False), options, device=0)(x, w, residual=residual, out=out)


def test_a_plan_takes_the_residual_by_position_or_name(sanitized):
    sanitized(_plans)


@pytest.mark.parametrize(
    ("changes", "kernels"),
    [
        ({}, ["depthwise_tiled"]),
        ({"x_shape": (64, 16, 32, 32), "w_shape": (16, 1, 13, 13), "padding": 6}, ["depthwise_banded"]),
        ({"w_shape": (16, 16, 3, 3), "groups": 1}, ["grouped_output"]),
        ({"w_shape": (64, 16, 3, 3), "groups": 1}, ["cudnnBackendExecute", "epilogue"]),
    ],
)
def test_the_whole_epilogue_costs_at_most_one_launch(changes, kernels):
    problem = replace(layer("depthwise", "silu", True, "float16", "channels_last"), bias_dtype="float32", **changes)
    program = search.choose(Convolution(problem), Options(), described_h100(), None).program
    assert [str(each).partition("<")[0] for each in program.plain_launches] == kernels
