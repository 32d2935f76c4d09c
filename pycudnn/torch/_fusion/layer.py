"""One fused convolution, and the operator that lets C repeat it."""

import hashlib
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from pycudnn._core import torch_private as private
from pycudnn.torch import _override
from pycudnn.torch._activations import activated
from pycudnn.torch._conv import functions, kernels
from pycudnn.torch._conv.kernels import Geometry
from pycudnn.torch._fusion.folding import Weights
from pycudnn.torch._override import Outcome, Tensor
from pycudnn.torch._state import Flags, Settings


class Layer(NamedTuple):
    """activation(conv(x) + bias + residual)."""

    geometry: Geometry
    activation: str | None
    negative_slope: float
    # Whether autograd records it. Then its steps are separate operations.
    is_recorded: bool

    def bound(self, weights: Weights) -> Callable[[Tensor, Tensor | None], Tensor]:
        """Returns a function of x and the residual."""
        if self.is_recorded or weights.unfolded:
            return partial(self._step_by_step, weights)
        return partial(FUSED_CONVOLUTION, self.number(), weights.w, weights.bias)

    def unbound(self) -> Callable[[Tensor, Tensor | None, Tensor, Tensor | None], Tensor]:
        """Returns a function of w, the bias, x and the residual."""
        if self.is_recorded:
            return lambda w, bias, x, residual: self._step_by_step(Weights(w, bias), x, residual)
        return partial(FUSED_CONVOLUTION, self.number())

    def number(self) -> int:
        """One integer passes through the dispatcher in a fraction of the time that four lists take.

        It is the same in every process, since inductor's disk cache tells graphs apart by it.
        """
        key = kernels.layer_key(*self.geometry, (), self.activation, self.negative_slope)
        number = int(hashlib.blake2b(repr(key).encode(), digest_size=7).hexdigest(), 16)
        _layers[number] = self
        return number

    def _step_by_step(self, weights: Weights, x: Tensor, residual: Tensor | None) -> Tensor:
        stride, padding, dilation, transposed, output_padding, groups = self.geometry
        operands = len(stride), x, weights.w, weights.bias
        if transposed:
            y = functions.conv_transpose(*operands, stride, padding, output_padding, groups, dilation)
        else:
            y = functions.conv(*operands, stride, padding, dilation, groups)
        for scale, shift in weights.unfolded:
            y = (y * scale + shift).to(y.dtype)
        return activated(y if residual is None else y + residual, self.activation, self.negative_slope)


_layers: dict[int, Layer] = {}


def _in_one_call(
    settings: Settings, flags: Flags, number: int, w: Tensor, bias: Tensor | None, x: Tensor, residual: Tensor | None
) -> Outcome:
    geometry, activation, negative_slope, _ = _layers[number]
    return kernels.fused_convolution(settings, flags, x, w, bias, residual, *geometry, (), activation, negative_slope)


def _in_steps(number: int, w: Tensor, bias: Tensor | None, x: Tensor, residual: Tensor | None) -> Tensor:
    """This is the kernel on other devices, and for the calls that pycudnn does not take."""
    return _layers[number]._step_by_step(Weights(w, bias), x, residual)


def _fake(number: int, w: Tensor, bias: Tensor | None, x: Tensor, _residual: Tensor | None) -> Tensor:
    return torch.ops.aten.convolution(x, w, bias, *_layers[number].geometry)


_NAME = "fused_convolution"
_library = torch.library.Library("pycudnn", "FRAGMENT")
_library.define(f"{_NAME}(int layer, Tensor weight, Tensor? bias, Tensor input, Tensor? residual) -> Tensor")
_library.impl(_NAME, private.uncompiled(_in_steps), "CompositeExplicitAutograd")
_library.impl(_NAME, torch.library.fallthrough_kernel, "Autograd")
FUSED_CONVOLUTION: Any = getattr(torch.ops.pycudnn, _NAME).default
torch.library.register_fake(FUSED_CONVOLUTION, _fake, lib=_library)

OPERATOR = _override.Operator(
    f"pycudnn::{_NAME}",
    _in_one_call,
    {"input": "x", "weight": "w", "bias": "bias", "residual": "residual"},
    ("y",),
    is_counted=True,
)
