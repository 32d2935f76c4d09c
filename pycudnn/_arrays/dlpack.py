"""Reads and writes DLPack capsules with ctypes."""

import ctypes
from ctypes import POINTER, Structure, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p
from typing import Any

from pycudnn._core.dtypes import ALL, listed
from pycudnn._core.operands import Strided
from pycudnn._core.strides import packed_strides
from pycudnn.errors import ArgumentError, ArgumentTypeError

CPU, CUDA, PINNED, MANAGED = 1, 2, 3, 13
LEGACY_STREAM, NO_STREAM = 1, -1
_READ_ONLY, _COPIED = 1, 2
# name: (type code, bits)
_DTYPES = {
    "float16": (2, 16),
    "bfloat16": (4, 16),
    "float32": (2, 32),
    "float64": (2, 64),
    "int32": (0, 32),
    "int64": (0, 64),
}


class _Tensor(Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class _Versioned(Structure):
    _fields_ = (
        ("major", c_uint32),
        ("minor", c_uint32),
        ("manager", c_void_p),
        ("deleter", c_void_p),
        ("flags", c_uint64),
        ("tensor", _Tensor),
    )


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _contents(capsule: Any) -> tuple[_Tensor, int]:
    """Returns the tensor and its flags. A producer may return either kind of capsule, whichever was asked for."""
    name = _capsule_name(capsule)
    if name == b"dltensor":
        return _Tensor.from_address(_capsule_pointer(capsule, name)), 0
    if name == b"dltensor_versioned":
        managed = _Versioned.from_address(_capsule_pointer(capsule, name))
        if managed.major == 1:
            return managed.tensor, managed.flags
    raise BufferError(f"its capsule {name!r} is used up or of an unknown version")


def device_of(name: str, array: Any) -> int | None:
    kind, index = array.__dlpack_device__()
    if kind not in (CPU, CUDA, PINNED, MANAGED):
        raise ArgumentError(f"{name} is on DLPack device type {int(kind)}, which is neither CUDA nor the host")
    return int(index) if kind in (CUDA, MANAGED) else None


def borrow(name: str, array: Any, stream: int) -> tuple[int, Strided, Any]:
    """Returns the address, the description and the capsule, which keeps the memory alive.

    `stream` waits for the data.
    """
    try:
        device = device_of(name, array)
        ordering = {} if device is None else {"stream": int(stream) or LEGACY_STREAM}
        try:
            capsule = array.__dlpack__(max_version=(1, 0), **ordering)
        except TypeError:
            capsule = array.__dlpack__(**ordering)
        tensor, flags = _contents(capsule)
    except (BufferError, RuntimeError) as error:
        raise ArgumentError(f"{name} cannot be read through DLPack: {error}") from error
    dtype = next((known for known, code in _DTYPES.items() if code == (tensor.code, tensor.bits)), None)
    if dtype is None or tensor.lanes != 1:
        raise ArgumentTypeError(
            f"{name}.dtype={getattr(array, 'dtype', (tensor.code, tensor.bits))} must be {listed(ALL)}"
        )
    shape = tuple(tensor.shape[: tensor.ndim])
    strides = tuple(tensor.strides[: tensor.ndim]) if tensor.strides else packed_strides(shape, False)
    # Writing to a copy would be lost.
    strided = Strided(shape, strides, dtype, device, read_only=bool(flags & (_READ_ONLY | _COPIED)))
    return (tensor.data or 0) + tensor.byte_offset, strided, capsule


def relabel(capsule: Any, dtype: str, device: int | None) -> Any:
    """Makes a capsule from NumPy describe another device and dtype. NumPy's C deleter then frees it safely."""
    tensor, _ = _contents(capsule)
    tensor.code, tensor.bits = _DTYPES[dtype]
    tensor.device_type, tensor.device_id = (CPU, 0) if device is None else (CUDA, device)
    return capsule
