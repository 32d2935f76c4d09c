"""Tells which way a call must take: to torch's own function, through autograd, or straight to the kernel."""

from typing import Any

import torch
from torch.compiler import is_compiling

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
    if not private.IS_COMPLETE or is_transformed():
        return False
    is_gpu = STATE.device_type == "cuda"
    for tensor in tensors:
        if type(tensor) not in _PLAIN_OR_EXPORTED_TYPES or not (tensor.is_cuda if is_gpu else tensor.is_cpu):
            return False
        if tensor.layout != torch.strided or tensor.is_nested or not tensor.is_floating_point():
            return False
    return True


def are_dispatched(*tensors: Tensor | None) -> bool:
    """Returns whether a compiler, a tracer, a dispatch mode or a wrapper of a tensor must see an operator on these."""
    if not private.IS_COMPLETE or is_compiling() or is_observed():
        return True
    return any(tensor is not None and is_wrapper(tensor) for tensor in tensors)


def is_strided_tensor(value: Any) -> bool:
    """Returns whether this is a tensor or a parameter with strides, and not a subclass."""
    return type(value) in _PLAIN_TYPES and value.layout == torch.strided and not value.is_nested


def is_wrapper(tensor: Any) -> bool:
    """Returns whether this is a subclass or a batched tensor, whose gradient only the dispatcher can record."""
    return type(tensor) not in _PLAIN_TYPES or not private.has_storage(tensor)


def need_gradient(*tensors: Any) -> bool:
    """Returns whether autograd records an operator on these."""
    return torch.is_grad_enabled() and any(getattr(each, "requires_grad", False) for each in tensors)


def are_unobserved(*tensors: Any) -> bool:
    """Returns whether these are on the GPU or None, and neither autograd nor a compiler needs to see their operator."""
    if not private.IS_COMPLETE or is_compiling() or is_observed():
        return False
    is_gpu, records = STATE.device_type == "cuda", torch.is_grad_enabled()
    for tensor in tensors:
        if tensor is None:
            continue
        if type(tensor) not in _PLAIN_TYPES or not (tensor.is_cuda if is_gpu else tensor.is_cpu):
            return False
        if records and tensor.requires_grad:
            return False
    return True
