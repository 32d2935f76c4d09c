"""`pycudnn::convolution` and `pycudnn::convolution_backward` have the schemas of aten's, and need no `enable`.

The derivative of each is made of the two, so they are differentiable to any order.
"""

from dataclasses import replace
from numbers import Integral
from typing import Any

import torch

from pycudnn.torch._conv import kernels
from pycudnn.torch._conv.second_derivative import ATEN, Operators, second_derivative
from pycudnn.torch._custom_op import CustomOp, Derivative
from pycudnn.torch._override import Operator, Tensor
from pycudnn.torch._routing import is_transformed
from pycudnn.torch._state import STATE

_GEOMETRY = (
    "SymInt[] stride, SymInt[] padding, SymInt[] dilation, bool transposed, SymInt[] output_padding, SymInt groups"
)


def is_integer(value: Any) -> bool:
    """Returns False for a bool, or for a float that equals an integer, so that torch's function judges those."""
    return type(value) is int or (isinstance(value, Integral) and not isinstance(value, bool))


def count_for_torch(tensor: Any) -> None:
    """Counts a call that is handed to one of torch's functions, unless `enable` is going to see it."""
    # Compiled code would depend on the count, and be compiled again for every value.
    if not torch.compiler.is_compiling() and not (
        STATE.settings.is_enabled and isinstance(tensor, torch.Tensor) and tensor.device.type == STATE.device_type
    ):
        STATE.counts["torch"] += 1


def _operators() -> Operators:
    """Returns the operators for a backward pass, which may run under a transform that the forward pass did not."""
    return ATEN if is_transformed() else OURS


def _save_forward(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, w, bias, *ctx.geometry = inputs
    ctx.bias_sizes = None if bias is None else bias.shape
    ctx.save_for_backward(x, w)


def _differentiate_forward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    need = ctx.needs_input_grad[:3]
    dx, dw, db = _operators().backward(dy, *ctx.saved_tensors, ctx.bias_sizes, *ctx.geometry, need)
    return dx if need[0] else None, dw if need[1] else None, db if need[2] else None, *[None] * 6


def _save_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor | None, ...]) -> None:
    dy, x, w, _, *ctx.geometry, _ = inputs
    ctx.save_for_backward(dy, x, w)
    ctx.set_materialize_grads(False)


def _differentiate_backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
    need = ctx.needs_input_grad[:3]
    return *second_derivative(_operators(), ctx.saved_tensors, cotangents, ctx.geometry, need), *[None] * 8


def _like(aten: Operator, schema: str, derivative: Derivative) -> CustomOp:
    operator = replace(aten, name=f"pycudnn::{aten.short_name}", is_on=lambda _: True, same_as=aten.name)
    return CustomOp(operator, schema, lambda *arguments: aten.overload(*arguments), derivative)


OURS = Operators(
    _like(
        kernels.CONVOLUTION,
        f"(Tensor input, Tensor weight, Tensor? bias, {_GEOMETRY}) -> Tensor",
        Derivative(_save_forward, _differentiate_forward),
    ),
    _like(
        kernels.CONVOLUTION_BACKWARD,
        f"(Tensor grad_output, Tensor input, Tensor weight, SymInt[]? bias_sizes, {_GEOMETRY}, bool[3] output_mask)"
        " -> (Tensor, Tensor, Tensor)",
        Derivative(_save_backward, _differentiate_backward),
    ),
)
