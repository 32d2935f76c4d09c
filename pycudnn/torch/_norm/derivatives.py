"""Differentiates `pycudnn::norm`. The first derivative is `norm_backward`, and higher ones use torch's formulas."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import functional

from pycudnn.torch._activations import activated
from pycudnn.torch._norm.operators import ACTIVATION_CODES, NORM, NORM_BACKWARD, NORM_IN_PLACE, Inputs
from pycudnn.torch._override import Tensor


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor | None]) -> None:
    given, (y, mean, inv_std, *_) = Inputs(*inputs), output
    activation = ACTIVATION_CODES[given.activation]
    has_residual = given.residual is not None and activation is not None
    # The next layer keeps y anyway, so that is saved rather than the residual wherever it shows the slope.
    y_shows_slope = activation in ("relu", "relu6") or (activation == "leaky_relu" and given.negative_slope > 0)
    last = (None, None) if not has_residual else (None, y) if y_shows_slope else (given.residual, None)
    ctx.save_for_backward(given.x, mean, inv_std, given.weight, given.bias, *last)
    ctx.given = Inputs._make((*[None] * 6, *given[6:]))
    ctx.mark_non_differentiable(*(each for each in output[1:] if each is not None))
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, dy: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
    if dy is None:
        return (None,) * len(Inputs._fields)
    (x, *saved), needed = ctx.saved_tensors, ctx.needs_input_grad
    if torch.is_grad_enabled():
        *gradients, dz = _with_graph(ctx.given, needed[:3], dy, x, *saved)
    else:
        *gradients, dz = NORM_BACKWARD(x, dy, None, *saved, needed[:3], *ctx.given[-5:])
    return *gradients, (dy if dz is None else dz) if needed[3] else None, *[None] * (len(Inputs._fields) - 4)


def _with_graph(given: Inputs, needed: Sequence[bool], dy: Tensor, *saved: Tensor) -> list[Tensor | None]:
    """Computes the forward pass again with torch's functions, and has autograd differentiate that."""
    x, mean, inv_std, weight, bias, residual, y = saved
    # With views, a gradient does not flow from one input on to another that it was made from.
    inputs: list[Tensor] = [None if each is None else each.view_as(each) for each in (x, weight, bias)]
    x, weight, bias = inputs
    wide, per_channel = x.to(mean.dtype), (-1, *[1] * (x.dim() - 2))
    if given.groups:
        linear = torch.group_norm(wide, given.groups, eps=given.eps)
    elif given.training:
        linear = functional.batch_norm(wide, None, None, training=True, eps=given.eps)
    else:
        linear = (wide - mean.view(per_channel)) * inv_std.view(per_channel)
    linear = linear if weight is None else linear * weight.view(per_channel)
    linear = linear if bias is None else linear + bias.view(per_channel)

    dz = dy.to(linear.dtype)
    if activation := ACTIVATION_CODES[given.activation]:
        if y is None:
            z = linear + (0 if residual is None else residual)
        else:
            z = y.detach().to(linear.dtype).requires_grad_()
        (dz,) = torch.autograd.grad(activated(z, activation, given.negative_slope), z, dz, create_graph=True)
    wanted = [each for each, is_needed in zip(inputs, needed, strict=True) if is_needed]
    found = iter(torch.autograd.grad(linear, wanted, dz, create_graph=True) if wanted else ())
    return [*(next(found) if is_needed else None for is_needed in needed), dz.to(dy.dtype)]


class PycudnnNorm(torch.autograd.Function):  # type: ignore[misc]
    """Records an eager call, which spares the copies of the running statistics."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Any:
        _save(ctx, inputs, output := NORM_IN_PLACE(*inputs))
        return output

    backward = staticmethod(_differentiate)


# `Function.apply` only adds care for the wrappers of `torch.func`, which never come this way.
recorded_norm = super(torch.autograd.Function, PycudnnNorm).apply
torch.library.register_autograd(NORM, _differentiate, setup_context=_save)
