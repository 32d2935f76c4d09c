"""Our primitive under JAX's transformations, on the CPU."""

import inspect
from functools import partial

import numpy as np
import pytest

jax = pytest.importorskip("jax")

from jax import lax

from pycudnn.jax import conv_general_dilated
from tests.support import jax_calls as calls
from tests.support.jax_calls import layer

DEPTHWISE = layer((4, 7, 6, 4), (3, 3, 1, 4), stride=2)


def test_the_signature_is_that_of_lax():
    ours, theirs = (inspect.signature(each).parameters for each in (conv_general_dilated, lax.conv_general_dilated))
    assert [(name, each.default) for name, each in ours.items()] == [(n, each.default) for n, each in theirs.items()]


@pytest.mark.seeds(24)
def test_random_calls_equal_lax_in_values_and_gradients(served, seed):
    calls.check_case(calls.random_case(seed))


@pytest.mark.seeds(4)
def test_random_calls_equal_lax_in_tangents_and_second_derivatives(served, seed):
    calls.check_case(calls.random_case(1000 + seed), calls.two_orders)


@pytest.mark.seeds(6)
def test_vmap_equals_lax(served, seed):
    case = calls.random_case(2000 + seed)
    axes = [(0, None, 0), (None, 1, None), (2, 0, 1)][seed % 3]
    operands = zip(case.operands(), axes, strict=False)
    mapped = [each if axis is None else np.stack([each, np.flip(each)], axis) for each, axis in operands]
    calls.assert_like_lax(
        lambda convolve, *each: jax.vmap(partial(calls.three_passes, case.of(convolve)), axes)(*each), *mapped
    )


def test_every_convolution_that_a_rule_makes_is_ours():
    def counts(convolve):
        function = jax.vmap(partial(calls.two_orders, DEPTHWISE.of(convolve)))
        names = [
            each.primitive.name for each in jax.make_jaxpr(function)(*(a[None] for a in DEPTHWISE.operands())).eqns
        ]
        return names.count("conv_general_dilated"), names.count("pycudnn_conv_general_dilated")

    assert counts(conv_general_dilated) == counts(lax.conv_general_dilated)[::-1]


def test_eager_calls_have_the_bits_of_lax():
    operands = [np.random.default_rng(0).standard_normal(each.shape, np.float32) for each in DEPTHWISE.operands()]
    with jax.default_device(jax.devices("cpu")[0]), jax.checking_leaks():
        ours, theirs = (
            calls.three_passes(DEPTHWISE.of(each), *operands)
            for each in (conv_general_dilated, lax.conv_general_dilated)
        )
    for actual, expected in zip(ours, theirs, strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)


def test_it_can_be_rematerialised_in_a_scan(served):
    case = layer((2, 5, 5, 4), (3, 3, 1, 4))

    def gradients(convolve, x, w):
        block = jax.checkpoint(lambda x, w: (case.of(convolve)(x, w), None))
        return jax.grad(lambda x, w: lax.scan(block, x, jax.numpy.stack([w, -w]))[0].sum(), (0, 1))(x, w)

    calls.assert_like_lax(gradients, *case.operands()[:2])
    assert {each.direction for each in served} == {"forward", "backward"}


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_shard_map_serves_each_shard_and_sums_the_filter_gradient(served, kind, check_vma):
    mesh, rows = calls.cpu_mesh(kind), jax.P("batch")
    sharded = partial(jax.shard_map, mesh=mesh, in_specs=(rows, jax.P()), out_specs=rows, check_vma=check_vma)
    x, w, dy, *_ = operands = DEPTHWISE.operands()
    expected = calls.three_passes(DEPTHWISE.of(lax.conv_general_dilated), *operands)
    with jax.set_mesh(mesh):
        passes = jax.jit(partial(calls.three_passes, sharded(DEPTHWISE.of(conv_general_dilated))))
        calls.assert_same(passes(jax.device_put(x, rows), w, jax.device_put(dy, rows)), expected)
    assert [each.x_shape[0] for each in served] == [2, 2]


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_what_xla_partitions_is_left_to_it(served, kind):
    x, w, dy, *_ = DEPTHWISE.operands()
    with jax.set_mesh(calls.cpu_mesh(kind)):
        x, dy, w = *jax.device_put((x, dy), jax.P("batch")), jax.device_put(w, jax.P())
        ours, theirs = (
            jax.jit(partial(calls.three_passes, DEPTHWISE.of(each)))(x, w, dy)
            for each in (conv_general_dilated, lax.conv_general_dilated)
        )
    calls.assert_same(ours, theirs)
    assert [each.sharding for each in ours] == [each.sharding for each in theirs]
    assert served == []


def test_an_exported_function_needs_nothing_of_ours(served):
    x, w, *_ = DEPTHWISE.operands()
    any_batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, ...", like=x.shape), x.dtype)
    for form in (x, any_batch):
        exported = jax.export.export(jax.jit(DEPTHWISE.of(conv_general_dilated)), platforms=["cpu"])(form, w)
        calls.assert_same(exported.call(x, w), DEPTHWISE.of(lax.conv_general_dilated)(x, w))
    assert served == []


@pytest.mark.parametrize(
    "changes",
    [
        {"lhs": [1.0]},
        {"rhs": np.ones((3, 3, 1, 4), np.float16)},
        {"rhs": np.ones((3, 1, 4), np.float32)},
        {"window_strides": (1,)},
        {"padding": "FULL"},
        {"padding": (1, 1)},
        {"lhs_dilation": (2, 2)},
        {"dimension_numbers": ("NHWC", "HWIO", "NHWD")},
        {"feature_group_count": 3},
        {"batch_group_count": 2},
        {"precision": "best"},
        {"preferred_element_type": np.int8},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_a_bad_argument_gets_the_error_of_lax_while_tracing(changes):
    x, w, *_ = DEPTHWISE.operands()
    errors = []
    for convolve in (conv_general_dilated, lax.conv_general_dilated):
        with pytest.raises((AttributeError, RuntimeError, TypeError, ValueError)) as caught:
            jax.eval_shape(partial(convolve, **{"lhs": x, "rhs": w} | DEPTHWISE.keywords | changes))
        errors.append((caught.type, str(caught.value)))
    assert errors[0] == errors[1]
