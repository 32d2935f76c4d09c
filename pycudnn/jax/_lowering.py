"""Lowers each convolution to a call of pycudnn's kernels, to a matrix product, or else to just what lax would give."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import jax
from jax import lax
from jax.interpreters import mlir

from pycudnn._gpu import native
from pycudnn.errors import UnavailableError
from pycudnn.jax._handler import Call
from pycudnn.jax._passes import Run, recognize
from pycudnn.jax._pointwise import is_product, multiply
from pycudnn.jax._routing import faster_plan
from pycudnn.problem import Problem

lower_to_lax = mlir.lower_fun(lax.conv_general_dilated_p.bind, multiple_results=False)


def lower_for_cuda(context: mlir.LoweringRuleContext, lhs: Any, rhs: Any, **params: Any) -> Any:
    types = (*context.avals_in, *context.avals_out)
    found = recognize(types, params) if _may_call(context.module_context) else None
    if found and (run := _call_for(found.problem) or _product_for(found.problem, params["precision"])):
        return mlir.lower_fun(partial(found.compute, run), multiple_results=False)(context, lhs, rhs)
    return lower_to_lax(context, lhs, rhs, **params)


def lower_gradients(
    one_by_one: Callable[..., Any], context: mlir.LoweringRuleContext, *operands: Any, **params: Any
) -> Any:
    """Takes dy, x and w of a layer, with the parameters of its forward pass."""
    dy, x, w = context.avals_in
    found = recognize((x, w, dy), params) if len(context.avals_out) == 2 and _may_call(context.module_context) else None
    if found and (call := _call_for(replace(found.problem, direction="backward", need=(True, True, False)))):
        return mlir.lower_fun(partial(found.gradients, call))(context, *operands)
    return one_by_one(context, *operands, **params)


def _product_for(problem: Problem, precision: Any) -> Run | None:
    return partial(multiply, problem, precision) if is_product(problem, precision) else None


def _may_call(module: mlir.ModuleContext) -> bool:
    """Returns False for an export, which must run without pycudnn, and where XLA would have to split our call."""
    axes = module.axis_context
    if module.lowering_parameters.for_export:
        return False
    if isinstance(axes, mlir.SPMDAxisContext):
        return all(size == 1 or name in axes.manual_axes for name, size in axes.mesh.shape.items())
    return bool(axes.num_devices == 1)


@cache
def _call_for(problem: Problem) -> Call | None:
    """Returns None if the pass is XLA's. Lowering comes before the device is known, so each local GPU gets a plan."""
    plans = {}
    try:
        for device in _devices():
            native.require()
            if (plan := faster_plan(problem, device)) is None:
                return None
            plans[device] = plan
    except UnavailableError as error:
        warnings.warn(f"pycudnn.jax leaves convolutions to XLA, because {error}", stacklevel=1)
        return None
    return Call(plans) if plans else None


def _devices() -> list[int]:
    """Returns the local GPUs. There are none where a function is lowered for another machine."""
    try:
        return [device.local_hardware_id for device in jax.local_devices(backend="cuda")]
    except RuntimeError:
        return []
