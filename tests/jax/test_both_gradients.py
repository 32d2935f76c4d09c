"""A depthwise layer makes dx and dw in one call, and means what lax's does under any further transformation."""

from functools import partial

import numpy as np
import pytest

jax = pytest.importorskip("jax")

from pycudnn.jax import conv_general_dilated
from tests.support import jax_calls as calls
from tests.support.jax_calls import Case, layer

CASE = layer((2, 4, 3, 2), (3, 2, 1, 4), stride=2)
SHUFFLED = {"dimension_numbers": ("HCNW", "WOHI", "CWNH"), "feature_group_count": 3, "rhs_dilation": (1, 2)}


def gradients(conv, x, w, dy):
    return jax.vjp(conv, x, w)[1](dy)


def tangent(conv, x, w, tx, tw):
    return jax.jvp(conv, (x, w), (tx, tw))[1]


@pytest.mark.parametrize(
    "case", [CASE, Case((5, 3, 2, 6), (2, 6, 3, 1), {"window_strides": (2, 1), "padding": "SAME", **SHUFFLED})]
)
def test_one_call_makes_both(served, case):
    calls.assert_like_lax(lambda convolve, *each: gradients(case.of(convolve), *each), *case.operands()[:3])
    assert [each.direction for each in served] == ["backward"]


@pytest.mark.parametrize(("kept", "direction"), [(0, "forward"), (1, "backward_filter")])
def test_a_gradient_that_is_dropped_is_not_computed(served, kept, direction):
    calls.assert_like_lax(lambda convolve, *each: gradients(CASE.of(convolve), *each)[kept], *CASE.operands()[:3])
    assert [each.direction for each in served] == [direction]


def test_without_a_plan_they_are_those_of_lax(as_for_cuda):
    assert calls.check_case(CASE) == 0


TRANSFORMATIONS = {
    "gradients transposed in dy": lambda conv, x, w, dy, tx, tw: jax.linear_transpose(
        partial(gradients, conv, x, w), dy
    )((tx, tw)),
    "dw transposed in x": lambda conv, x, w, dy, _, tw: jax.linear_transpose(lambda x: gradients(conv, x, w, dy)[1], x)(
        tw
    ),
    "tangent transposed in the operands": lambda conv, x, w, dy, tx, tw: jax.linear_transpose(
        lambda x, w: tangent(conv, x, w, tx, tw), x, w
    )(dy),
    "gradient of a tangent": lambda conv, x, w, dy, tx, tw: jax.vjp(partial(tangent, conv), x, w, tx, tw)[1](dy),
    "tangent of gradients": lambda conv, x, w, dy, tx, _: jax.jvp(lambda x: gradients(conv, x, w, dy), (x,), (tx,)),
    "linearize": lambda conv, x, w, _, tx, tw: jax.linearize(conv, x, w)[1](tx, tw),
    "jacobians": lambda conv, x, w, *_: [each(conv, (0, 1))(x, w) for each in (jax.jacfwd, jax.jacrev)],
    "hessian": lambda conv, x, w, *_: jax.hessian(lambda *each: (conv(*each) ** 2).sum(), (0, 1))(x, w),
    "nothing mapped": lambda conv, x, w, dy, *_: jax.vmap(lambda _: gradients(conv, x, w, dy))(np.arange(2)),
    "in a branch": lambda conv, x, w, dy, *_: gradients(
        lambda x, w: jax.lax.cond(x.sum() > -99, conv, lambda *each: -conv(*each), x, w), x, w, dy
    ),
    "in jit and vmap": lambda conv, x, w, dy, *_: gradients(
        jax.vmap(jax.jit(jax.checkpoint(conv)), (0, None)), x[:, None], w, dy[:, None]
    ),
    "unused": lambda conv, x, w, *_: jax.grad(lambda x, w: (conv(x, w), x.sum())[1], (0, 1))(x, w),
}


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_further_transformations_equal_lax(served, name):
    calls.assert_like_lax(lambda convolve, *each: TRANSFORMATIONS[name](CASE.of(convolve), *each), *CASE.operands())


def test_a_mapped_axis_may_be_sharded(served):
    x, w, dy, *_ = CASE.operands()
    with jax.set_mesh(calls.cpu_mesh("Auto")):
        x, dy = jax.device_put((x[:, None], dy[:, None]), jax.P("batch"))
        mapped = partial(jax.vmap, in_axes=(0, None, 0), spmd_axis_name="batch")
        ours, theirs = (
            jax.jit(mapped(partial(gradients, CASE.of(each))))(x, w, dy)
            for each in (conv_general_dilated, jax.lax.conv_general_dilated)
        )
    calls.assert_same(ours, theirs)
    assert [each.sharding for each in ours] == [each.sharding for each in theirs]


def test_it_runs_without_jit():
    ours, theirs = (CASE.of(each) for each in (conv_general_dilated, jax.lax.conv_general_dilated))
    with jax.default_device(jax.devices("cpu")[0]):
        calls.assert_same(calls.two_orders(ours, *CASE.operands()), calls.two_orders(theirs, *CASE.operands()))
