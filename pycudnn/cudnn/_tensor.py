"""Defines the operands of a graph. They are values, and own nothing."""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pycudnn._core import checks
from pycudnn._core.dtypes import ITEMSIZE, dtype_name
from pycudnn._core.strides import Shape, byte_span, fix_size_one_dim_stride
from pycudnn.cudnn import raw
from pycudnn.cudnn._backend import Descriptor, finalized
from pycudnn.cudnn._descriptors import DATA_TYPES, MAX_RANK
from pycudnn.errors import ArgumentError, ArgumentTypeError
from pycudnn.problem import checked_alignment

GRAPH_DATA_TYPES = DATA_TYPES | {
    "float8_e4m3fn": raw.CUDNN_DATA_FP8_E4M3,
    "float8_e5m2": raw.CUDNN_DATA_FP8_E5M2,
    "int8": raw.CUDNN_DATA_INT8,
    "int32": raw.CUDNN_DATA_INT32,
    "bool": raw.CUDNN_DATA_BOOLEAN,
}


@dataclass(frozen=True, init=False, eq=False)
class Tensor:
    """A tensor is an operand of a graph. It equals only itself, so two tensors of one form stay two.

    Args:
        strides: in elements. Those of size-1 axes are fixed on a copy, for the layout that `channels_last` names.
        dtype: a float of 8 to 64 bits, "int8", "int32" or "bool". In memory, a "bool" is one bit.
        virtual: whether it only passes from one operation to the next, and has no memory.
        alignment: in bytes, a promise about its address.
    """

    shape: Shape
    strides: Shape
    dtype: str
    channels_last: bool
    virtual: bool
    alignment: int

    def __init__(
        self,
        shape: Sequence[int],
        strides: Sequence[int],
        dtype: Any,
        channels_last: bool = False,
        *,
        virtual: bool = False,
        alignment: int = 16,
    ) -> None:
        sizes, name = checks.integers("shape", shape, low=1), dtype_name("dtype", dtype, (*GRAPH_DATA_TYPES,))
        if not 3 <= len(sizes) <= MAX_RANK:
            raise ArgumentError(f"shape={sizes} must have 3 to {MAX_RANK} axes")
        itemsize = ITEMSIZE.get(name, 1)
        vars(self).update(
            shape=sizes,
            strides=checks.integers("strides", fix_size_one_dim_stride(sizes, strides, channels_last), low=1),
            dtype=name,
            channels_last=checks.flag("channels_last", channels_last),
            virtual=checks.flag("virtual", virtual),
            alignment=checked_alignment(alignment, itemsize),
        )
        if byte_span(sizes, self.strides, itemsize)[1] > checks.INT64_MAX:
            raise ArgumentError(f"shape={sizes} with strides={self.strides} reaches past 64-bit offsets")
        if name == "bool" and not (self.virtual or isinstance(dtype, str)):
            raise ArgumentTypeError(
                f"dtype={dtype!r} has a byte for each element, but cuDNN's 'bool' has a bit. Describe bytes as 'int8'"
            )

    def _describe(self, uid: int, **attributes: Any) -> Descriptor:
        return finalized(
            "TENSOR",
            DATA_TYPE=GRAPH_DATA_TYPES[self.dtype],
            DIMENSIONS=self.shape,
            STRIDES=self.strides,
            UNIQUE_ID=uid,
            BYTE_ALIGNMENT=self.alignment,
            IS_VIRTUAL=self.virtual or None,
            **attributes,
        )


class Scalar(Tensor):
    """A scalar is a number that cuDNN takes as a tensor of one element, in host memory."""

    value: ctypes.c_float

    def __init__(self, value: float, rank: int) -> None:
        super().__init__((1,) * rank, (1,) * rank, "float32", alignment=4)
        vars(self)["value"] = ctypes.c_float(value)

    def _describe(self, uid: int, **attributes: Any) -> Descriptor:
        return super()._describe(uid, IS_BY_VALUE=True, **attributes)
