"""Differentiates `convolution_backward` with three differentiable calls, whatever the number of groups."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import torch

from pycudnn.torch._override import Operator, Outcome, Tensor
from pycudnn.torch._state import Flags, Settings


class Operators(NamedTuple):
    """Holds two operators with the schemas of `aten::convolution` and `aten::convolution_backward`."""

    forward: Any
    backward: Any


ATEN = Operators(torch.ops.aten.convolution.default, torch.ops.aten.convolution_backward.default)


def second_derivative(
    operators: Operators,
    primals: Sequence[Tensor],
    cotangents: Sequence[Tensor | None],
    geometry: Sequence[Any],
    need: Sequence[bool],
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """Computes `pycudnn.conv_double_backward` of (dy, x, w) and (ddx, ddw, ddb), so that autograd can go on."""
    (dy, x, w), (ddx, ddw, ddb) = primals, cotangents
    ddy = dx = dw = None
    if need[0]:
        for first, second in ((ddx, w), (x, ddw)):
            if first is not None and second is not None:
                term = operators.forward(first, second, ddb if ddy is None else None, *geometry)
                ddy = term if ddy is None else ddy + term
        if ddy is None and ddb is not None:
            ddy = ddb.reshape(-1, *[1] * (dy.dim() - 2)).expand_as(dy)
    mask = [need[1] and ddw is not None, need[2] and ddx is not None, False]
    if any(mask):
        # Where one is missing, the call reads only the shape and layout of the tensor in its place.
        dx, dw, _ = operators.backward(dy, x if ddx is None else ddx, w if ddw is None else ddw, None, *geometry, mask)
    return ddy, dx if mask[0] else None, dw if mask[1] else None


def _double_backward(_settings: Settings, _flags: Flags, *arguments: Any) -> Outcome:
    ddx, ddw, ddb, dy, w, x, *geometry, need = arguments
    if not x.numel():
        return Outcome()  # torch has rules of its own for empty inputs.
    return Outcome(second_derivative(ATEN, (dy, x, w), (ddx, ddw, ddb), geometry, need))


# Autograd calls this for the second derivative, and torch's own kernel loops over the groups.
DOUBLE_BACKWARD = Operator("aten::_convolution_double_backward", _double_backward, is_on=attrgetter("is_enabled"))
