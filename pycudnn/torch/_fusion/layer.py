"""One fused convolution, and the folding of batch normalisation into its weights."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch.nn import functional

from pycudnn._core import torch_private as private
from pycudnn.torch._conv import functions
from pycudnn.torch._conv.kernels import Fused, Geometry, Tensor, layer_key
from pycudnn.torch._routing import are_plain, are_unobserved
from pycudnn.torch._state import STATE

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


def shortcut_for(inputs: Sequence[Tensor]) -> Fused | None:
    """If nothing records or casts what a model computes from these, its layers need not each find that out.

    At batch 1 the host bounds a model, and those questions would take as long as all the rest of a layer.
    """
    is_bare = are_unobserved(*inputs) and not (torch.is_grad_enabled() or torch.is_autocast_enabled(STATE.device_type))
    return Fused.now() if is_bare else None


class FusedConv(torch.nn.Module):  # type: ignore[misc]
    """activation(conv(x) + bias + residual). Where pycudnn's one call does not serve, it takes the steps one by one."""

    def __init__(
        self, w: Tensor, bias: Tensor | None, geometry: Geometry, activation: str | None, adds_in_place: bool
    ) -> None:
        super().__init__()
        self.register_buffer("weight", w.detach())
        self.register_buffer("bias", None if bias is None else bias.detach())
        self.geometry, self.activation, self.adds_in_place = geometry, activation, adds_in_place
        self._key = layer_key(*geometry, activation=activation)

    def __call__(self, shortcut: Fused | None, x: Tensor, residual: Tensor | None) -> Tensor:
        """Module's own call and its look-up of buffers would add a third to the time."""
        if type(shortcut) is Fused and x.device.type == STATE.device_type:
            w, bias = private.buffers_of(self).values()
            is_plain = type(x) is type(w) is torch.Tensor and (residual is None or type(residual) is torch.Tensor)
            y = shortcut.convolve([x, w, bias, residual, None], self._key) if is_plain else None
            if y is not None:
                return y
        return super().__call__(shortcut, x, residual)

    def forward(self, _shortcut: Fused | None, x: Tensor, residual: Tensor | None) -> Tensor:
        w, bias, geometry = self.weight, self.bias, self.geometry
        rank, added = len(geometry.stride), [] if residual is None else [residual]
        operands = functions.ordinary_operands(rank, x, w, bias, geometry.groups)
        if operands and are_plain(*added) and are_unobserved(*operands, residual) and (fused := Fused.now()):
            y = fused.convolve([*operands, residual, None], self._key)
            if y is not None:
                return y

        stride, padding, dilation, transposed, output_padding, groups = geometry
        if transposed:
            y = functions.conv_transpose(rank, x, w, bias, stride, padding, output_padding, groups, dilation)
        else:
            y = functions.conv(rank, x, w, bias, stride, padding, dilation, groups)
        if residual is not None:
            # Under autocast, the two spellings give different dtypes.
            y = y.add_(residual) if self.adds_in_place else y + residual
        return _ACTIVATIONS[self.activation](y)
