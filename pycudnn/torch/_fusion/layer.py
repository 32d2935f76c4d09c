"""One fused convolution, and the folding of batch normalisation into its weights."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch.nn import functional

from pycudnn.torch import _functional, _kernels
from pycudnn.torch._kernels import Geometry, Tensor
from pycudnn.torch._operators import are_plain, are_unobserved
from pycudnn.torch._state import STATE, Flags

_ACTIVATIONS: dict[str | None, Callable[[Tensor], Tensor]] = {
    None: lambda y: y,
    **{name: getattr(functional, name) for name in ("relu", "relu6", "silu", "gelu", "hardswish")},
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}


class BatchNorm(NamedTuple):
    running_mean: Tensor
    running_var: Tensor
    weight: Tensor | None
    bias: Tensor | None
    eps: float


def folded(w: Tensor, bias: Tensor | None, geometry: Geometry, norm: BatchNorm) -> tuple[Tensor, Tensor] | None:
    """The weight and bias that stand for both, rounded once from float64. None if the dtype cannot hold them."""
    gain = torch.ones_like(norm.running_var).double() if norm.weight is None else norm.weight.double()
    scale = gain * (norm.running_var.double() + norm.eps).rsqrt()
    shift = scale * ((0 if bias is None else bias.double()) - norm.running_mean.double())
    new_bias = (shift if norm.bias is None else shift + norm.bias.double()).to(w.dtype)

    groups, taps = geometry.groups, [1] * (w.dim() - 2)
    per_channel = scale.view(groups, 1, -1, *taps) if geometry.transposed else scale.view(groups, -1, 1, *taps)
    exact = w.double().unflatten(0, (groups, -1)) * per_channel
    rounded = exact.to(w.dtype)
    # Subnormal weights lose digits. A channel's error counts as much as its gain, so a dead channel's does not.
    lost, whole = (each.square().sum_to_size(per_channel.shape).flatten() for each in (rounded - exact, exact))
    errors = (lost / whole.clamp(min=torch.finfo(torch.float64).tiny)).sqrt() * gain.abs()
    if not (errors.max() <= torch.finfo(w.dtype).eps * gain.abs().max() and new_bias.isfinite().all()):
        return None
    # The weight's strides bear on the layout of the result.
    return torch.empty_like(w).copy_(rounded.flatten(0, 1)), new_bias


class FusedConv(torch.nn.Module):  # type: ignore[misc]
    """activation(conv(x) + bias + residual). Where pycudnn's one call does not serve, it takes the steps one by one."""

    def __init__(
        self, w: Tensor, bias: Tensor | None, geometry: Geometry, activation: str | None, adds_in_place: bool
    ) -> None:
        super().__init__()
        self.register_buffer("weight", w.detach())
        self.register_buffer("bias", None if bias is None else bias.detach())
        self.geometry, self.activation, self.adds_in_place = geometry, activation, adds_in_place

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        w, bias, geometry = self.weight, self.bias, self.geometry
        rank, added = len(geometry.stride), [] if residual is None else [residual]
        operands = _functional.ordinary_operands(rank, x, w, bias, geometry.groups)
        if operands and x.dim() == rank + 2 and are_plain(*added) and are_unobserved(*operands, residual):
            operands.append(residual)
            y = _kernels.fused_convolution(STATE.settings, Flags.now(), operands, self.activation, geometry)
            if y is not None:
                return y

        stride, padding, dilation, transposed, output_padding, groups = geometry
        if transposed:
            y = _functional.conv_transpose(rank, x, w, bias, stride, padding, output_padding, groups, dilation)
        else:
            y = _functional.conv(rank, x, w, bias, stride, padding, dilation, groups)
        if residual is not None:
            # Under autocast, the two spellings give different dtypes.
            y = y.add_(residual) if self.adds_in_place else y + residual
        return _ACTIVATIONS[self.activation](y)
