"""Checks the scratch memory that the caller provides, as `workspace=` or through `Options.allocator`."""

import math
import numbers
from typing import Any

import numpy as np

from pycudnn._arrays import dlpack
from pycudnn._arrays.intake import direct_kind
from pycudnn._arrays.raw import Array, View
from pycudnn._core import checks
from pycudnn._core.dtypes import ITEMSIZE
from pycudnn._core.operands import MAX_ALIGNMENT
from pycudnn._core.strides import is_packed
from pycudnn.errors import ArgumentError, ArgumentTypeError


def scratch_address(name: str, memory: Any, needed: int, device: int) -> int:
    """Returns the address of a packed array of any dtype or of an (address, size) pair. A bare address is trusted."""
    address, size, location = _extent(name, memory, needed, device)
    if location != device:
        raise ArgumentError(f"{name} is on {'the host' if location is None else f'cuda:{location}'}, not cuda:{device}")
    if size < needed or not address:
        raise ArgumentError(f"{name} holds {size if address else 0} bytes; {needed} are needed")
    if address % MAX_ALIGNMENT:
        raise ArgumentError(f"{name} is at address {address:#x}, which is not a multiple of {MAX_ALIGNMENT}")
    return address


def owns_memory(memory: Any) -> bool:
    """Returns whether dropping `memory` may free it."""
    return not (memory is None or isinstance(memory, numbers.Integral | tuple | View))


def _extent(name: str, memory: Any, needed: int, device: int) -> tuple[int, int, int | None]:
    if (kind := direct_kind(memory)) is not None and kind.name == "torch":
        _require_packed(name, memory.is_contiguous())
        return memory.data_ptr(), memory.nbytes, memory.get_device() if memory.is_cuda else None
    if isinstance(memory, View | Array):
        _require_packed(name, is_packed(memory.shape, memory.strides, False))
        return memory.ptr, math.prod(memory.shape) * ITEMSIZE[memory.dtype], memory.device
    if isinstance(memory, numbers.Integral):
        memory = (memory, needed)
    if isinstance(memory, tuple) and len(memory) == 2:
        return (checks.integer(name, memory[0], 0, checks.ADDRESS_MAX), checks.integer(name, memory[1]), device)
    if isinstance(memory, np.ndarray):
        return memory.ctypes.data, memory.nbytes, None
    if (interface := getattr(memory, "__cuda_array_interface__", None)) is not None:
        shape, itemsize = tuple(interface["shape"]), np.dtype(interface["typestr"]).itemsize
        strides = interface.get("strides")
        _require_packed(name, not strides or is_packed(shape, tuple(step // itemsize for step in strides), False))
        location = dlpack.device_of(name, memory) if hasattr(memory, "__dlpack_device__") else device
        return interface["data"][0], math.prod(shape) * itemsize, location
    if isinstance(address := getattr(memory, "ptr", None), int):  # as CuPy's and RMM's allocations have
        return address, needed, device
    raise ArgumentTypeError(f"{name} is a {type(memory).__name__}; it must be an array on the GPU or an address")


def _require_packed(name: str, packed: bool) -> None:
    if not packed:
        raise ArgumentError(f"{name} must be contiguous")
