"""Folds scales and shifts into a convolution's weight and bias, in float64."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from pycudnn.torch._fusion.scaling import Scaling
from pycudnn.torch._override import Tensor


class Weights(NamedTuple):
    """They share no memory with the model's."""

    w: Tensor
    bias: Tensor | None
    # The scales and shifts that must still follow the convolution, because its dtype cannot hold them folded.
    unfolded: tuple[tuple[Tensor, Tensor], ...] = ()


def fold(
    w: Tensor, bias: Tensor | None, groups: int, transposed: bool, scalings: Sequence[Sequence[Any]], dtype: Any
) -> Weights:
    """The results are rounded once, to `dtype`, which under autocast is not that of w."""
    channels, taps = w.shape[1] * groups if transposed else w.shape[0], [1] * (w.dim() - 2)

    def per_channel(value: Any) -> Tensor:
        return torch.as_tensor(value, dtype=torch.float64, device=w.device).flatten().expand(channels)

    steps = [Scaling._make(None if each is None else per_channel(each) for each in fields) for fields in scalings]
    scale, new_bias, spread = per_channel(1), per_channel(0 if bias is None else bias), None
    terms = [_scale_and_shift(step) for step in steps]
    for step, (step_scale, step_shift) in zip(steps, terms, strict=True):
        scale, new_bias = scale * step_scale, new_bias * step_scale + step_shift
        if step.variance is not None:
            spread = step.factor.abs()
        elif spread is not None:
            spread = spread * step_scale.abs()

    scale = scale.reshape(groups, *((1, -1) if transposed else (-1, 1)), *taps)
    exact = w.double().unflatten(0, (groups, -1)) * scale
    rounded, new_bias = exact.to(dtype), new_bias.to(dtype, copy=True)
    is_held = _keeps_digits(rounded, exact, scale.shape, spread) & new_bias.isfinite().all()
    # The weight's strides bear on the layout of the result.
    new_w = torch.empty_like(w, dtype=dtype).copy_(rounded.flatten(0, 1))
    # This waits for the GPU, so the results are then ready for any stream.
    if w.is_meta or bool(is_held) or not steps:
        return Weights(new_w, None if bias is None and not steps else new_bias)
    wide = torch.promote_types(dtype, torch.float32)
    unfolded = tuple((a.to(wide).reshape(-1, *taps), b.to(wide).reshape(-1, *taps)) for a, b in terms)
    return Weights(new_w.copy_(w), None if bias is None else bias.to(dtype, copy=True), unfolded)


def _scale_and_shift(step: Scaling) -> tuple[Tensor, Tensor]:
    scale = step.factor * step.sign / step.divisor
    if step.variance is None:
        return scale, step.shift * step.shift_sign
    scale = scale * (step.variance + step.eps).rsqrt()
    return scale, step.shift - step.mean * scale


def _keeps_digits(rounded: Tensor, exact: Tensor, per_channel: Sequence[int], spread: Tensor | None) -> Tensor:
    """Weights may overflow, and subnormal ones lose digits.

    A channel's error counts as much as its values spread, so that of a dead channel does not. A batch norm says how
    far they spread. Without one, the size of the channel's weights does.
    """
    lost, whole = (each.square().sum_to_size(per_channel).flatten().sqrt() for each in (rounded - exact, exact))
    spread = whole if spread is None else spread
    errors = lost / whole.clamp(min=torch.finfo(torch.float64).tiny) * spread
    return errors.max() <= torch.finfo(rounded.dtype).eps * spread.max()
