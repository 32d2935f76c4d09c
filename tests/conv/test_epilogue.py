"""`activation` and `residual`: what they mean, what is refused, and their values in every family."""

from dataclasses import replace

import numpy as np
import pytest

import pycudnn
from pycudnn import ArgumentError, ArgumentTypeError, Options, Problem, reference
from pycudnn._conv.operation import Convolution
from pycudnn._core.activations import ACTIVATIONS, activated, steepest_slope
from pycudnn._core.dtypes import FLOATS
from pycudnn.problem import LAYOUTS, arguments_of
from tests.support.checks import check_family
from tests.support.epilogue import check_extreme_values, layer
from tests.support.problems import random_problem, with_random_epilogue
from tests.support.simulated_gpu import simulated_gpu
from tests.support.storage import check_any_strides

RNG = np.random.default_rng(0)
X, W, BIAS = (RNG.standard_normal(shape) for shape in ((2, 4, 6, 5), (4, 4, 3, 3), (4,)))
RESIDUAL = RNG.standard_normal(X.shape)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize(("name", "torchs"), [("conv", "conv2d"), ("conv_transpose", "conv_transpose2d")])
def test_the_formula_is_torchs(name, torchs, activation):
    torch = pytest.importorskip("torch")
    functional = torch.nn.functional

    def activate(z):
        is_tanh = activation == "gelu_tanh"
        return (functional.gelu(z, approximate="tanh") if is_tanh else getattr(functional, activation)(z)).numpy()

    convolved = getattr(functional, torchs)(*map(torch.from_numpy, (X, W, BIAS)), padding=1)
    residual, out = torch.from_numpy(RESIDUAL), np.ones_like(X)
    keywords = {"padding": 1, "activation": activation, "residual": RESIDUAL}
    np.testing.assert_allclose(
        getattr(reference, name)(X, W, BIAS, **keywords), activate(convolved + residual), 0, 1e-13
    )
    getattr(pycudnn, name)(X, W, BIAS, out=out, alpha=-0.5, beta=3, **keywords)
    np.testing.assert_allclose(out, activate(-0.5 * convolved + residual) + 3, 0, 1e-13)


@pytest.mark.parametrize("function", [pycudnn.conv, pycudnn.conv_transpose, reference.conv, reference.conv_transpose])
def test_each_call_has_its_own_negative_slope(function):
    x, w = np.array([[[-10.0, 10.0]]]), np.ones((1, 1, 1))
    results = [function(x, w, activation="leaky_relu", negative_slope=each).ravel().tolist() for each in (0.5, 0, -2)]
    assert results == [[-5, 10], [0, 10], [20, 10]]


@pytest.mark.parametrize(("activation", "slope"), [*((each, 0.01) for each in ACTIVATIONS), ("leaky_relu", -4.0)])
def test_no_activation_is_steeper_than_the_error_bounds_assume(activation, slope):
    z = np.linspace(-10, 10, 200_001)
    assert np.abs(np.diff(activated(z, activation, slope)) / np.diff(z)).max() <= steepest_slope(activation, slope)


def test_a_float32_bias_is_not_rounded_before_it_is_added():
    x, w = np.full((1, 1, 1), -2048, np.float16), np.ones((1, 1, 1), np.float16)
    y = pycudnn.conv(x, w, np.array([2048.5], np.float32))
    assert (y.dtype, y.item()) == (np.float16, 0.5)


def test_the_residual_does_not_decide_the_layout_and_may_be_the_input():
    channels_last = np.moveaxis(np.moveaxis(RESIDUAL, 1, -1).copy(), -1, 1)
    assert pycudnn.conv(X, W, padding=1, residual=channels_last).flags.c_contiguous
    np.testing.assert_array_equal(pycudnn.conv(X, W, padding=1, residual=X), reference.conv(X, W, padding=1) + X)


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"activation": "swish"}, ArgumentError, "activation='swish' must be one of 'relu', "),
        ({"activation": np.tanh}, ArgumentError, "activation="),
        ({"activation": False}, ArgumentError, "activation=False"),
        ({"activation": "relu", "negative_slope": 0.2}, ArgumentError, "needs activation='leaky_relu', not 'relu'"),
        ({"activation": "leaky_relu", "negative_slope": np.nan}, ArgumentError, "negative_slope=nan must be finite"),
        ({"activation": "leaky_relu", "negative_slope": "0.2"}, ArgumentTypeError, "must be a real number"),
        ({"residual": RESIDUAL[:1]}, ArgumentError, r"residual.shape=\(1, 4, 6, 5\) must be \(2, 4, 6, 5\)"),
        ({"residual": RESIDUAL.astype(np.float32)}, ArgumentTypeError, "residual.dtype='float32' must be 'float64'"),
        ({"residual": True}, ArgumentTypeError, "residual"),
        ({"bias": BIAS.astype(np.float32)}, ArgumentTypeError, "bias.dtype='float32' must be 'float64'"),
    ],
)
def test_a_bad_epilogue_is_refused_before_anything_is_written(keywords, error, message):
    out = np.ones_like(X)
    with pytest.raises(error, match=message):
        pycudnn.conv(X, W, padding=1, out=out, **keywords)
    assert (out == 1).all()


def test_out_may_not_be_the_residual():
    out = RESIDUAL.copy()
    with pytest.raises(ArgumentError, match="overlaps residual"):
        pycudnn.conv(X, W, padding=1, residual=out, out=out)
    np.testing.assert_array_equal(out, RESIDUAL)


@pytest.mark.parametrize("epilogue", [{"activation": "relu"}, {"residual": True}])
def test_a_gradient_has_no_epilogue(epilogue):
    with pytest.raises(ArgumentError, match="needs direction='forward', not 'backward_data'"):
        Problem(X.shape, W.shape, dtype="float32", direction="backward_data", **epilogue)


def test_a_problem_names_an_epilogue_only_if_it_has_one():
    plain = Problem(X.shape, W.shape, dtype="float16", bias=True)
    fused = replace(plain, activation="gelu", residual=True, bias_dtype="float32")
    assert arguments_of(fused).keys() - arguments_of(plain).keys() == {"activation", "residual", "bias_dtype"}
    assert Problem(**arguments_of(fused)) == fused != plain
    leaky = replace(plain, activation="leaky_relu", negative_slope=0)
    assert Problem(**arguments_of(leaky)) == leaky != replace(leaky, negative_slope=0.01)


def test_a_stored_search_serves_any_epilogue_of_a_dense_layer_but_not_of_a_depthwise_one(tmp_path):
    dense = layer("graph", None, False, "float16", "channels_last")
    options = Options(search="exhaustive", store=tmp_path)
    with simulated_gpu():
        pycudnn.Plan(dense, options, device=0)
        stored = pycudnn.Plan(
            replace(dense, activation="silu", residual=True), Options(search="stored", store=tmp_path), device=0
        )
        unfused = [each.name for each in pycudnn.search(dense, options, device=0) if ":fused," not in each.name]
    assert stored.algorithm == unfused[0]
    depthwise = [layer("depthwise", each, False, "float16", "channels_last") for each in (None, "relu", "gelu")]
    assert len({repr(Convolution(each).store_key(Options())) for each in depthwise}) == 3


FAMILIES = ["depthwise", "depthwise:general", "graph", "fixed", "loop", "matmul"]


@pytest.mark.gpu
@pytest.mark.quick_when(dtype="bfloat16", activation="silu", residual=True, layout="channels_last")
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("residual", [False, True])
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize(
    ("family", "dtype"),
    [(each, dtype) for each in FAMILIES for dtype in FLOATS if (each, dtype) != ("matmul", "float64")],
)
def test_every_activation(gpu, memory, family, dtype, activation, residual, layout):
    check_family(layer(family, activation, residual, dtype, layout), 0, family, gpu, memory, most=1)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["graph", "fixed", "loop"])
@pytest.mark.seeds(28)
def test_any_layer(gpu, memory, family, seed):
    problem = with_random_epilogue(random_problem(seed, False, ("forward",)), seed)
    check_family(problem, seed // 3, family, gpu, memory, most=2)


@pytest.mark.gpu
@pytest.mark.quick_when(algorithm="graph")
@pytest.mark.parametrize("algorithm", ["depthwise", "graph"])
def test_extreme_values(memory, algorithm):
    check_extreme_values(algorithm, memory)


@pytest.mark.gpu
@pytest.mark.quick_when(seed=1)
@pytest.mark.seeds(28)
def test_any_strides(memory, seed):
    check_any_strides(with_random_epilogue(random_problem(seed, seed % 3 == 0, ("forward",)), seed), seed, memory)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["depthwise", "graph"])
def test_verification_passes_the_right_candidates(family):
    problem = replace(layer(family, "hardswish", True, "bfloat16", "channels_last"), accumulate=True)
    results = pycudnn.search(problem, pycudnn.Options(algorithm=family, verify=True))
    assert results[0].error is not None
    assert not [each for each in results if each.status in ("wrong", "failed")]
