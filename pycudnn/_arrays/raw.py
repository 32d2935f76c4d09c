"""Describes memory that belongs to no array library: a `View` is the caller's, and an `Array` is ours."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pycudnn._arrays import dlpack
from pycudnn._arrays.kind import Form, Kind, NewArray
from pycudnn._core import checks
from pycudnn._core.dtypes import ITEMSIZE, array_dtype
from pycudnn._core.operands import Operand, Strided
from pycudnn._core.strides import Shape, array_at, packed_strides
from pycudnn._gpu.gpu import gpu
from pycudnn._gpu.memory import Allocation
from pycudnn.errors import ArgumentError, CaptureError


@dataclass(frozen=True, init=False)
class View:
    """Describes the caller's device memory as an array. `strides` count elements, and None means row-major."""

    ptr: int
    shape: Shape
    dtype: str
    strides: Shape
    device: int

    def __init__(
        self, ptr: int, shape: Sequence[int], dtype: Any, strides: Sequence[int] | None = None, device: int = 0
    ) -> None:
        sizes = checks.integers("shape", shape)
        steps = (
            packed_strides(sizes, False) if strides is None else checks.integers("strides", strides, -checks.INT64_MAX)
        )
        if len(steps) != len(sizes):
            raise ArgumentError(f"strides={steps} must have one entry for each axis of shape={sizes}")
        vars(self).update(
            ptr=checks.integer("ptr", ptr, 0, checks.ADDRESS_MAX),
            shape=sizes,
            dtype=array_dtype("dtype", dtype),
            strides=steps,
            device=checks.integer("device", device),
        )


class Array:
    """Holds a result whose inputs came from no library that pycudnn knows.

    Hand it to one through DLPack or `__cuda_array_interface__`. `strides` count elements, and `device` is None for host
    memory.
    """

    ptr: int
    shape: Shape
    dtype: str
    strides: Shape
    device: int | None
    _memory: Any
    # The stream on which the contents are produced. One that came as an object is an OwnedStream.
    _stream: int

    def __init__(self) -> None:
        raise ArgumentError("an Array is only ever a result; pycudnn.View describes existing memory")

    @classmethod
    def _empty(cls, operand: Operand, device: int | None, stream: int) -> "Array":
        array = object.__new__(cls)
        array.shape, array.dtype, array.strides, array.device = (operand.shape, operand.dtype, operand.strides, device)
        array._stream = stream
        if device is None:
            # JAX takes host memory without a copy only if it is aligned to 64 bytes.
            array._memory = np.empty(operand.nbytes + 64, np.uint8)
            array.ptr = array._memory.ctypes.data + -array._memory.ctypes.data % 64
        elif gpu(device).is_capturing(stream):
            raise CaptureError("a pycudnn.Array cannot be allocated while a CUDA graph is being captured; pass out=")
        else:
            array._memory = Allocation(operand.nbytes)
            array.ptr = array._memory.ptr
        return array

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if self.device is None:
            raise AttributeError("this Array is in host memory")
        itemsize = ITEMSIZE[self.dtype]
        return {
            "version": 3,
            "data": (0 if 0 in self.shape else self.ptr, False),
            "shape": self.shape,
            "strides": tuple(stride * itemsize for stride in self.strides),
            "typestr": "<V2" if self.dtype == "bfloat16" else f"<f{itemsize}",
            "stream": int(self._stream) or dlpack.LEGACY_STREAM,
        }

    def __dlpack_device__(self) -> tuple[int, int]:
        return (dlpack.CPU, 0) if self.device is None else (dlpack.CUDA, self.device)

    def __dlpack__(
        self, *, stream: int | None = None, max_version: Any = None, dl_device: Any = None, copy: bool | None = None
    ) -> Any:
        if copy or (dl_device is not None and tuple(dl_device) != self.__dlpack_device__()):
            raise BufferError("a pycudnn.Array is exported only where it is, without a copy")
        needs_order = self.device is not None and stream != dlpack.NO_STREAM
        if needs_order and gpu(self.device).can_order(self._stream, stream or 0):
            gpu(self.device).order(self._stream, stream or 0)
        carrier = array_at(self.ptr, self.shape, self.strides, f"u{ITEMSIZE[self.dtype]}", owner=self)
        try:
            capsule = carrier.__dlpack__(max_version=max_version)
        except TypeError:  # NumPy before 2.1
            capsule = carrier.__dlpack__()
        return dlpack.relabel(capsule, self.dtype, self.device)

    def __repr__(self) -> str:
        return f"Array(shape={self.shape}, dtype={self.dtype!r}, strides={self.strides}, device={self.device})"


class RawKind(Kind):
    """Reads `View`s, and makes `Array`s."""

    name = "raw memory"

    def address(self, array: Any) -> int:
        return int(array.ptr)

    def form(self, array: Any) -> Form:
        return array.shape, array.strides, array.dtype, array.device

    def describe(self, name: str, array: Any) -> Strided:
        return Strided(array.shape, array.strides, array.dtype, array.device)

    def allocator(self, operand: Operand, device: int | None) -> NewArray:
        def allocate(stream: int | None) -> tuple[int, Any]:
            result = Array._empty(operand, device, stream or 0)
            return result.ptr, result

        return allocate


class JaxKind(RawKind):
    """Makes JAX's results. It has no writable arrays, so a result is computed first and handed over afterwards."""

    name = "JAX"
    only_contiguous = True

    def finish(self, result: Any) -> Any:
        import jax

        return jax.dlpack.from_dlpack(result)
