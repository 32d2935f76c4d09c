"""Which `Problem` each of lax's convolutions becomes, and which of those XLA keeps."""

from dataclasses import replace

import numpy as np
import pytest

jax = pytest.importorskip("jax")

from pycudnn import Problem, UnavailableError
from pycudnn._gpu.device import described_h100
from pycudnn.jax import _lowering, _routing, conv_general_dilated
from tests.support import jax_calls as calls
from tests.support.jax_calls import Case, layer

DEPTHWISE = layer((2, 8, 8, 4), (3, 3, 1, 4))


def test_a_strided_layer_becomes_its_three_passes_in_its_own_layout(served):
    calls.check_case(layer((2, 8, 8, 4), (3, 3, 2, 8), stride=2))
    forward = Problem(
        (2, 4, 8, 8), (8, 2, 3, 3), dtype="float32", layout="channels_last", stride=2, padding="same", groups=2
    )
    transposed = replace(forward, x_shape=forward.y_shape, transposed=True)
    assert set(served) == {forward, transposed, replace(forward, direction="backward_filter")}


@pytest.mark.parametrize(
    "case",
    [
        layer((2, 8, 8, 3), (3, 3, 3, 8), stride=2),
        layer((2, 4, 4, 4), (4, 4, 2, 6), padding=((2, 2), (2, 3)), lhs_dilation=(2, 2)),
        Case((2, 4, 9), (4, 1, 4), {"window_strides": (1,), "padding": ((3, 0),), "feature_group_count": 4}),
    ],
    ids=["dense", "transposed", "causal"],
)
def test_every_pass_keeps_the_batch_and_the_layout(served, case):
    calls.check_case(case)
    layout = "channels_last" if "dimension_numbers" in case.keywords else "contiguous"
    assert {(each.x_shape[0], each.layout) for each in served} == {(2, layout)}
    is_depthwise = case.rhs_shape[1] == 1
    gradients = ["backward"] if is_depthwise else ["backward_filter", "forward"]
    assert [each.direction for each in served] == ["forward", *gradients]


@pytest.mark.parametrize(
    "case",
    [
        DEPTHWISE._replace(dtype="complex64"),
        DEPTHWISE._replace(lhs_shape=(0, 8, 8, 4)),
        layer((2, 2, 2, 4), (3, 3, 1, 4), padding="VALID"),
        Case((2, 3), (4, 3), {"window_strides": (), "padding": ()}),
    ],
    ids=["complex", "empty batch", "empty result", "no spatial axis"],
)
def test_what_is_no_problem_of_ours_goes_to_lax(served, case):
    def passes(convolve, *operands):
        return [each.real for each in calls.three_passes(case.of(convolve), *operands)]

    calls.assert_like_lax(passes, *case.operands())
    assert served == []


def test_an_integer_convolution_goes_to_lax(served):
    case = DEPTHWISE._replace(dtype="int32")
    calls.assert_like_lax(lambda convolve, x, w: case.of(convolve)(x, w), *case.operands()[:2])
    assert served == []


def test_a_wider_result_is_never_rounded_to_the_operands_dtype(served):
    case = layer((2, 8, 8, 4), (3, 3, 1, 4), dtype="bfloat16", preferred_element_type=np.float32)
    calls.check_case(case)
    assert {each.dtype for each in served} == {"float32"}


@pytest.mark.parametrize(
    ("x_shape", "w_shape", "dtype", "family"),
    [
        ((32, 96, 56, 56), (96, 1, 7, 7), "float32", "depthwise"),
        ((32, 216, 28, 28), (216, 24, 3, 3), "bfloat16", "grouped"),
        ((32, 216, 28, 28), (216, 24, 3, 3), "float32", None),
        ((32, 128, 28, 28), (128, 128, 3, 3), "bfloat16", None),
        ((1, 8, 7, 7), (8, 1, 13, 13), "float32", "depthwise"),
        ((1, 8, 3, 3), (256, 1, 28, 28), "float32", None),
    ],
)
def test_xla_keeps_the_passes_that_cudnn_runs_best(monkeypatch, x_shape, w_shape, dtype, family):
    monkeypatch.setattr(_routing, "gpu", lambda _: described_h100())
    geometry = {"padding": "same", "groups": x_shape[1] // w_shape[1]}
    problem = Problem(x_shape, w_shape, dtype=dtype, layout="channels_last", **geometry)
    assert _routing._family(problem, 0) == family


def test_without_the_c_library_it_warns_and_lowers_to_lax(monkeypatch, request):
    def require():
        raise UnavailableError("the C replay was not built")

    request.addfinalizer(_lowering._call_for.cache_clear)
    _lowering._call_for.cache_clear()
    monkeypatch.setattr(_lowering.native, "require", require)
    monkeypatch.setattr(_lowering, "_devices", lambda: [0])
    traced = jax.jit(DEPTHWISE.of(conv_general_dilated)).trace(*DEPTHWISE.operands()[:2])
    with pytest.warns(UserWarning, match="to XLA, because the C replay was not built"):
        assert "stablehlo.convolution" in traced.lower(lowering_platforms=("cuda",)).as_text()
