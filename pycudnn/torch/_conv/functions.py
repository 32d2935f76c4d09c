"""Computes the convolutions of `torch.nn.functional` with pycudnn's operators.

Anything out of the ordinary goes to torch's function of the same name, which computes it or raises its own error.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import functional

from pycudnn.problem import PerAxis
from pycudnn.torch._conv.operators import OURS, count_for_torch, is_integer
from pycudnn.torch._override import Tensor
from pycudnn.torch._routing import are_plain
from pycudnn.torch._state import STATE


def conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Tensor:
    """Computes `torch.nn.functional.conv1d` with pycudnn."""
    return conv(1, input, weight, bias, stride, padding, dilation, groups)


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Tensor:
    """Computes `torch.nn.functional.conv2d` with pycudnn."""
    return conv(2, input, weight, bias, stride, padding, dilation, groups)


def conv3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Tensor:
    """Computes `torch.nn.functional.conv3d` with pycudnn."""
    return conv(3, input, weight, bias, stride, padding, dilation, groups)


def conv_transpose1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
) -> Tensor:
    """Computes `torch.nn.functional.conv_transpose1d` with pycudnn."""
    return conv_transpose(1, input, weight, bias, stride, padding, output_padding, groups, dilation)


def conv_transpose2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
) -> Tensor:
    """Computes `torch.nn.functional.conv_transpose2d` with pycudnn."""
    return conv_transpose(2, input, weight, bias, stride, padding, output_padding, groups, dilation)


def conv_transpose3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
) -> Tensor:
    """Computes `torch.nn.functional.conv_transpose3d` with pycudnn."""
    return conv_transpose(3, input, weight, bias, stride, padding, output_padding, groups, dilation)


def conv(rank: int, x: Any, w: Any, bias: Any, stride: Any, padding: Any, dilation: Any, groups: Any) -> Tensor:
    name = padding if isinstance(padding, str) else None
    geometry = per_axis(rank, stride, padding if name is None else 0, dilation)
    if geometry and (operands := ordinary_operands(rank, x, w, bias, groups)):
        strides, pads, dilations = geometry
        if name is None or name == "valid":
            return _convolve(rank, *operands, strides, pads, dilations, False, [0] * rank, groups)
        if name == "same" and strides == [1] * rank and min(dilations) > 0:
            padded, pads = _padded_to_keep_size(operands[0], w.shape[2:], dilations)
            return _convolve(rank, padded, *operands[1:], strides, pads, dilations, False, [0] * rank, groups)
    count_for_torch(x)
    return getattr(functional, f"conv{rank}d")(x, w, bias, stride, padding, dilation, groups)


def conv_transpose(
    rank: int, x: Any, w: Any, bias: Any, stride: Any, padding: Any, output_padding: Any, groups: Any, dilation: Any
) -> Tensor:
    geometry = per_axis(rank, stride, padding, dilation, output_padding)
    if geometry and (operands := ordinary_operands(rank, x, w, bias, groups)):
        return _convolve(rank, *operands, *geometry[:3], True, geometry[3], groups)
    count_for_torch(x)
    return getattr(functional, f"conv_transpose{rank}d")(x, w, bias, stride, padding, output_padding, groups, dilation)


def _convolve(rank: int, x: Tensor, *rest: Any) -> Tensor:
    if x.dim() == rank + 2:
        return OURS.forward(x, *rest)
    return OURS.forward(x.unsqueeze(0), *rest).squeeze(0)


def per_axis(rank: int, *arguments: Any) -> list[list[int]] | None:
    """Returns each argument as a list with one integer per axis, or None if any is something else."""
    expanded = []
    for argument in arguments:
        if type(argument) is int:
            expanded.append([argument] * rank)
            continue
        values = list(argument) if isinstance(argument, (tuple, list)) else [argument]
        if len(values) not in (1, rank) or not all(map(is_integer, values)):
            return None
        expanded.append(values * (rank // len(values)))
    return expanded


def ordinary_operands(rank: int, x: Any, w: Any, bias: Any, groups: Any) -> list[Tensor | None] | None:
    """Returns x, w and the bias as autocast would pass them on, or None if they are not an ordinary call's."""
    tensors = [x, w] if bias is None else [x, w, bias]
    if not (are_plain(*tensors) and is_integer(groups) and w.dim() == rank + 2 and x.dim() in (rank + 1, rank + 2)):
        return None
    if torch.is_autocast_enabled(STATE.device_type):
        dtype = torch.get_autocast_dtype(STATE.device_type)
        tensors = [each if each.dtype == torch.float64 else each.to(dtype) for each in tensors]
    if not tensors[0].dtype == tensors[1].dtype == tensors[-1].dtype:
        return None
    return [*tensors, None] if bias is None else tensors


def _padded_to_keep_size(x: Tensor, taps: Sequence[int], dilations: Sequence[int]) -> tuple[Tensor, list[int]]:
    """Returns x and the padding for "same". The operator pads both ends alike, so x gets any odd element itself."""
    totals = [dilation * (size - 1) for size, dilation in zip(taps, dilations, strict=True)]
    if any(total % 2 for total in totals):
        x = functional.pad(x, [amount for total in reversed(totals) for amount in (0, total % 2)])
    return x, [total // 2 for total in totals]
