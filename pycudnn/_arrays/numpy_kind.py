"""Adapts NumPy arrays, and the part of CuPy that is NumPy's interface."""

from typing import Any

import numpy as np

from pycudnn._arrays.kind import Form, Kind, NewArray
from pycudnn._core.dtypes import ITEMSIZE, array_dtype
from pycudnn._core.operands import Operand, Strided
from pycudnn._core.strides import Shape, fastest_first
from pycudnn.errors import ArgumentError, ArgumentTypeError


class NumpyKind(Kind):
    name = "NumPy"

    def address(self, array: Any) -> int:
        return int(array.__array_interface__["data"][0])

    def form(self, array: Any) -> Form:
        return array.shape, array.strides, array.dtype, array.flags.writeable, isinstance(array, np.ma.MaskedArray)

    def describe(self, name: str, array: Any) -> Strided:
        if isinstance(array, np.ma.MaskedArray):
            raise ArgumentTypeError(f"{name} is a masked array; its mask would be ignored, so fill it first")
        dtype = array_dtype(f"{name}.dtype", array.dtype)
        strides = element_strides(name, array.shape, array.strides, dtype)
        return Strided(array.shape, strides, dtype, None, not array.flags.writeable)

    def allocator(self, operand: Operand, device: int | None) -> NewArray:
        def allocate(_stream: int | None) -> tuple[int, Any]:
            result = empty_like_numpy(np, operand, operand.dtype)
            return result.ctypes.data, result

        return allocate


def element_strides(name: str, shape: Shape, byte_strides: Shape, dtype: str) -> Shape:
    itemsize = ITEMSIZE[dtype]
    if any(stride % itemsize for size, stride in zip(shape, byte_strides, strict=True) if size > 1):
        raise ArgumentError(f"{name}.strides={byte_strides} must be multiples of the {itemsize}-byte element")
    return tuple(stride // itemsize for stride in byte_strides)


def empty_like_numpy(module: Any, operand: Operand, dtype: str) -> Any:
    """Returns an uninitialised array in the operand's layout."""
    order = fastest_first(len(operand.shape), operand.channels_last)[::-1]
    memory = module.empty([operand.shape[axis] for axis in order], dtype)
    return memory.transpose([order.index(axis) for axis in range(len(order))]) if operand.channels_last else memory
