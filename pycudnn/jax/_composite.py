"""Makes a primitive of several steps, so that they reach a rule together. Any other rule takes it apart."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

# It takes arrays and the primitive's parameters, and returns a list of arrays.
Function = Callable[..., list[Any]]


def composite(name: str, function: Function) -> Primitive:
    """Returns a primitive that means what the function does."""
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_impl(function)
    primitive.def_abstract_eval(lambda *types, **params: jax.make_jaxpr(partial(function, **params))(*types).out_avals)
    ad.primitive_jvps[primitive] = partial(_jvp, function)
    ad.primitive_transposes[primitive] = partial(transpose, function)
    batching.fancy_primitive_batchers[primitive] = partial(_batch, primitive, function)
    mlir.register_lowering(primitive, mlir.lower_fun(function))
    return primitive


def transpose(function: Function, cotangents: Sequence[Any], *operands: Any, **params: Any) -> list[Any]:
    linear = {at: each.aval for at, each in enumerate(operands) if ad.is_undefined_primal(each)}
    transposed = jax.linear_transpose(partial(_with_some, function, operands, params), linear)
    (results,) = transposed(list(map(ad.instantiate_zeros, cotangents)))
    return [results.get(at) for at in range(len(operands))]


def _jvp(function: Function, operands: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
    given = {at: each for at, each in enumerate(tangents) if not isinstance(each, ad.Zero)}
    return jax.jvp(partial(_with_some, function, operands, params), ({at: operands[at] for at in given},), (given,))


def _batch(
    primitive: Primitive, function: Function, axis: Any, operands: Sequence[Any], axes: Sequence[Any], **params: Any
) -> Any:
    if all(each is None for each in axes):
        results = primitive.bind(*operands, **params)
        return results, [None] * len(results)
    results = jax.vmap(partial(function, **params), tuple(axes), spmd_axis_name=axis.spmd_name)(*operands)
    return results, [0] * len(results)


def _with_some(function: Function, operands: Sequence[Any], params: Any, replaced: dict[int, Any]) -> list[Any]:
    return function(*(replaced.get(at, each) for at, each in enumerate(operands)), **params)
