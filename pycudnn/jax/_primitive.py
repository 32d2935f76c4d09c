"""A JAX primitive that means just what lax's convolution means, and differs only in how it is lowered on CUDA.

The function and each transformation rule run lax's own, and put our primitive in the place of every convolution that
it makes. So arguments, errors, shapes, shardings and derivatives of any order are lax's.

One kernel makes both gradients of a depthwise layer, but JAX would transpose each term of the tangent by itself. So a
second primitive holds both terms, and its transpose is a third that has both gradients.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress
from typing import Any

import jax
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, partial_eval, xla

from pycudnn.jax import _composite
from pycudnn.jax._lowering import lower_for_cuda, lower_gradients, lower_to_lax
from pycudnn.jax._passes import recognize

_LAX = lax.conv_general_dilated_p
conv_p = Primitive("pycudnn_conv_general_dilated")


def conv_general_dilated(
    lhs: jax.Array,
    rhs: jax.Array,
    window_strides: Sequence[int],
    padding: str | Sequence[tuple[int, int]],
    lhs_dilation: Sequence[int] | None = None,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: lax.ConvGeneralDilatedDimensionNumbers = None,
    feature_group_count: int = 1,
    batch_group_count: int = 1,
    precision: lax.PrecisionLike = None,
    preferred_element_type: jax.typing.DTypeLike | None = None,
    out_sharding: jax.sharding.NamedSharding | jax.sharding.PartitionSpec | None = None,
) -> jax.Array:
    """Computes `jax.lax.conv_general_dilated`, with pycudnn's kernels for the passes where they are faster."""
    geometry = (window_strides, padding, lhs_dilation, rhs_dilation, dimension_numbers)
    rest = (feature_group_count, batch_group_count, precision, preferred_element_type, out_sharding)
    return _with_our_primitive(lambda: lax.conv_general_dilated(lhs, rhs, *geometry, *rest))


def _with_our_primitive(compute: Callable[[], Any]) -> Any:
    """Runs a function that makes one array, with our primitive wherever it uses lax's."""
    traced = jax.make_jaxpr(compute)()
    equations = [each.replace(primitive=conv_p) if each.primitive is _LAX else each for each in traced.jaxpr.eqns]
    (result,) = jax.core.eval_jaxpr(traced.jaxpr.replace(eqns=equations), traced.consts)
    return result


def _jvp(operands: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
    (lhs, rhs), (lhs_tangent, rhs_tangent) = operands, tangents
    result = conv_p.bind(lhs, rhs, **params)
    if isinstance(lhs_tangent, ad.Zero):
        return result, conv_p.bind(lhs, rhs_tangent, **params)
    if isinstance(rhs_tangent, ad.Zero):
        return result, conv_p.bind(lhs_tangent, rhs, **params)
    found = recognize([jax.typeof(each) for each in (lhs, rhs, result)], params)
    tangent = _tangent_p.bind if found and found.is_depthwise_layer else _tangent
    return result, *tangent(*tangents, *operands, **params)


def _transpose(cotangent: Any, lhs: Any, rhs: Any, **params: Any) -> Any:
    rule = partial(ad.get_primitive_transpose(_LAX), cotangent, lhs, rhs, **params)
    # These two may give a symbolic zero, which is no array.
    if isinstance(cotangent, ad.Zero) or cotangent.size == 0:
        return rule()
    if ad.is_undefined_primal(lhs):
        return _with_our_primitive(lambda: rule()[0]), None
    return None, _with_our_primitive(lambda: rule()[1])


def _batch(axis_data: Any, operands: Sequence[Any], axes: Sequence[int | None], **params: Any) -> Any:
    result_axis = None

    def compute() -> Any:
        nonlocal result_axis
        result, result_axis = batching.fancy_primitive_batchers[_LAX](axis_data, operands, axes, **params)
        return result

    return _with_our_primitive(compute), result_axis


def _tangent(tangent_x: Any, tangent_w: Any, x: Any, w: Any, **params: Any) -> list[Any]:
    return [conv_p.bind(tangent_x, w, **params) + conv_p.bind(x, tangent_w, **params)]


def _gradients(dy: Any, x: Any, w: Any, *, wanted: Sequence[int], **params: Any) -> list[Any]:
    """`wanted` has 0 for dx and 1 for dw."""
    operands = (ad.UndefinedPrimal(jax.typeof(x)), w), (x, ad.UndefinedPrimal(jax.typeof(w)))
    return [_transpose(dy, *operands[at], **params)[at] for at in wanted]


def _transpose_tangent(cotangents: Sequence[Any], *operands: Any, **params: Any) -> list[Any]:
    if isinstance(cotangents[0], ad.Zero):
        return [None] * len(operands)
    if not all(map(ad.is_undefined_primal, operands[:2])):
        return _composite.transpose(_tangent, cotangents, *operands, **params)
    return [*_gradients_p.bind(*cotangents, *operands[2:], wanted=(0, 1), **params), None, None]


def _without_unused_gradients(are_used: Sequence[bool], *others: Any) -> Any:
    # JAX 0.12 passes one more argument ahead of the equation.
    equation = others[-1]
    wanted, results = tuple(compress(equation.params["wanted"], are_used)), list(compress(equation.outvars, are_used))
    kept = equation.replace(params=equation.params | {"wanted": wanted}, outvars=results) if wanted else None
    return [bool(wanted)] * len(equation.invars), kept


def use_kernels_on(platform: str) -> None:
    mlir.register_lowering(conv_p, lower_for_cuda, platform=platform)
    mlir.register_lowering(_gradients_p, partial(lower_gradients, mlir.lower_fun(_gradients)), platform=platform)


conv_p.def_impl(partial(xla.apply_primitive, conv_p))
conv_p.def_effectful_abstract_eval(_LAX.abstract_eval)
ad.primitive_jvps[conv_p] = _jvp
ad.primitive_transposes[conv_p] = _transpose
batching.fancy_primitive_batchers[conv_p] = _batch
mlir.register_lowering(conv_p, lower_to_lax)

_tangent_p = _composite.composite("pycudnn_conv_tangent", _tangent)
ad.primitive_transposes[_tangent_p] = _transpose_tangent
_gradients_p = _composite.composite("pycudnn_conv_gradients", _gradients)
partial_eval.dce_rules[_gradients_p] = _without_unused_gradients

use_kernels_on("cuda")
