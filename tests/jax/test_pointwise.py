"""Pointwise layers become matrix products, and no other layer does."""

from functools import partial

import pytest

jax = pytest.importorskip("jax")

from pycudnn.jax import conv_general_dilated
from tests.support import jax_calls as calls
from tests.support.jax_calls import Case, layer

pytestmark = pytest.mark.usefixtures("as_for_cuda")

pointwise = partial(layer, (2, 5, 4, 6), (1, 1, 6, 3))


def lowered(case, function=None):
    passes = partial(calls.three_passes, function or case.of(conv_general_dilated))
    return jax.jit(passes).lower(*case.operands()).as_text()


def one_tap(numbers, x_shape, w_shape):
    return Case(
        x_shape, w_shape, {"window_strides": [1] * (len(x_shape) - 2), "padding": "VALID", "dimension_numbers": numbers}
    )


@pytest.mark.parametrize(
    ("case", "products"),
    [
        pytest.param(pointwise(), 3, id="plain"),
        pytest.param(pointwise(dtype="bfloat16", rhs_dilation=(2, 3)), 3, id="dilated"),
        pytest.param(one_tap(("NWC", "OIW", "NWC"), (2, 5, 6), (3, 6, 1)), 3, id="1-D"),
        pytest.param(one_tap(("NDHWC", "DHWIO", "NWHDC"), (2, 3, 4, 5, 6), (1, 1, 1, 6, 3)), 3, id="3-D"),
        pytest.param(one_tap(("NCW", "OIW", "NCW"), (2, 6, 5), (3, 6, 1)), 0, id="channels first"),
        pytest.param(layer((2, 5, 4, 6), (1, 1, 3, 4)), 0, id="grouped"),
        pytest.param(layer((2, 5, 4, 6), (1, 3, 6, 3)), 0, id="three taps"),
        pytest.param(pointwise(stride=2), 0, id="strided"),
        pytest.param(pointwise(stride=2, padding=((2, 2), (2, 1))), 0, id="strided and padded to its size"),
        pytest.param(pointwise(padding=((1, -1), (0, 0))), 0, id="shifted"),
        pytest.param(pointwise(padding=((0, 0), (0, 0)), lhs_dilation=(2, 1)), 0, id="transposed"),
    ],
)
def test_just_the_passes_that_are_products_become_products(case, products):
    calls.check_case(case)
    text = lowered(case)
    assert (text.count("stablehlo.dot_general"), text.count("stablehlo.convolution")) == (products, 3 - products)


def test_second_derivatives_and_tangents():
    calls.check_case(pointwise(), calls.two_orders)


def test_the_precision_is_that_of_the_convolution():
    assert lowered(pointwise(precision="highest")).count("precision = [HIGHEST, HIGHEST]") == 3
    with jax.default_matmul_precision("BF16_BF16_F32"):
        assert "stablehlo.dot_general" not in lowered(pointwise())


def test_each_shard_has_its_products():
    case, rows = pointwise(), jax.P("batch")
    sharded = partial(jax.shard_map, mesh=calls.cpu_mesh("Auto"), in_specs=(rows, jax.P()), out_specs=rows)
    calls.assert_like_lax(
        lambda convolve, *each: calls.three_passes(sharded(case.of(convolve)), *each), *case.operands()
    )
    assert lowered(case, sharded(case.of(conv_general_dilated))).count("stablehlo.dot_general") == 3
