"""Which way a call must take: to torch's own function, through the dispatcher, or straight to the kernel."""

from typing import Any

import torch

from pycudnn._core import torch_private as private
from pycudnn.torch._override import Tensor
from pycudnn.torch._state import STATE

_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
# Unless it is strict, torch.export runs the program on fake tensors.
_PLAIN_OR_EXPORTED_TYPES = (*_PLAIN_TYPES, private.FakeTensor)


def is_transformed() -> bool:
    """Returns whether `torch.func` or forward-mode AD is at work. They have rules for aten's operators only."""
    return bool(private.are_functorch_transforms_active() or private.is_in_forward_mode())


def is_observed() -> bool:
    """Returns whether a transform, a dispatch mode or `torch.jit.trace` needs to see each operator."""
    return bool(is_transformed() or private.active_dispatch_modes() or torch.jit.is_tracing())


def are_plain(*tensors: Any) -> bool:
    """Returns whether pycudnn's operators mean for these what aten's do."""
    return (
        private.IS_COMPLETE
        and not is_transformed()
        and all(
            type(tensor) in _PLAIN_OR_EXPORTED_TYPES
            and tensor.device.type == STATE.device_type
            and tensor.layout == torch.strided
            and not tensor.is_nested
            and tensor.is_floating_point()
            for tensor in tensors
        )
    )


def are_dispatched(*tensors: Tensor | None) -> bool:
    """Returns whether a compiler, a tracer or a dispatch mode must see an operator on these."""
    if torch.compiler.is_compiling() or is_observed():
        return True
    return not all(tensor is None or _holds_its_values(tensor) for tensor in tensors)


def need_gradient(*tensors: Any) -> bool:
    """Returns whether autograd records an operator on these."""
    return torch.is_grad_enabled() and any(getattr(each, "requires_grad", False) for each in tensors)


def are_unobserved(*tensors: Tensor | None) -> bool:
    """Returns whether neither autograd nor a compiler needs to see an operator on these."""
    return not are_dispatched(*tensors) and not need_gradient(*tensors)


def _holds_its_values(tensor: Tensor) -> bool:
    return bool(
        type(tensor) in _PLAIN_TYPES
        and private.has_storage(tensor)
        and not (tensor.is_neg() or private.is_zero_tensor(tensor))
    )
