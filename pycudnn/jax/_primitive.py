"""A JAX primitive that means just what lax's convolution means, and differs only in how it is lowered on CUDA.

The function and each transformation rule run lax's own, and put our primitive in the place of every convolution that
it makes. So arguments, errors, shapes, shardings and derivatives of any order are lax's.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla

from pycudnn.jax._lowering import lower_for_cuda, lower_to_lax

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


conv_p.def_impl(partial(xla.apply_primitive, conv_p))
conv_p.def_effectful_abstract_eval(_LAX.abstract_eval)
ad.defjvp(
    conv_p,
    lambda tangent, _, rhs, **params: conv_p.bind(tangent, rhs, **params),
    lambda tangent, lhs, _, **params: conv_p.bind(lhs, tangent, **params),
)
ad.primitive_transposes[conv_p] = _transpose
batching.fancy_primitive_batchers[conv_p] = _batch
mlir.register_lowering(conv_p, lower_to_lax)
mlir.register_lowering(conv_p, lower_for_cuda, platform="cuda")
