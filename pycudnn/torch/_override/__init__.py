"""Puts pycudnn's kernels into torch's dispatcher. It knows no operator: each is described by an `Operator`."""

from pycudnn.torch._override.operator import Kernel, Operator, Outcome, Tensor
from pycudnn.torch._override.registration import announce, default_kernel, original, register, unregister

__all__ = [
    "Kernel",
    "Operator",
    "Outcome",
    "Tensor",
    "announce",
    "default_kernel",
    "original",
    "register",
    "unregister",
]
