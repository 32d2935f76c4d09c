"""Wraps tensor, filter and convolution descriptors. None of them changes once it is made."""

import ctypes
from collections.abc import Sequence
from ctypes import byref, c_int
from math import prod
from typing import Any

from pycudnn._core import checks
from pycudnn._core.dtypes import dtype_name
from pycudnn._core.strides import Shape, fix_size_one_dim_stride, overlaps_itself
from pycudnn.cudnn import raw
from pycudnn.cudnn._library import library
from pycudnn.cudnn._resource import Resource
from pycudnn.errors import ArgumentError, NotSupportedError

DATA_TYPES: dict[str, Any] = {
    "float16": raw.CUDNN_DATA_HALF,
    "bfloat16": raw.CUDNN_DATA_BFLOAT16,
    "float32": raw.CUDNN_DATA_FLOAT,
    "float64": raw.CUDNN_DATA_DOUBLE,
}
MATH_TYPES: dict[str, Any] = {
    "default": raw.CUDNN_DEFAULT_MATH,
    "tensor_op": raw.CUDNN_TENSOR_OP_MATH,
    "tensor_op_allow_conversion": raw.CUDNN_TENSOR_OP_MATH_ALLOW_CONVERSION,
    "fma": raw.CUDNN_FMA_MATH,
}
MATH_NAMES = {int(number): name for name, number in MATH_TYPES.items()}
MAX_RANK = 8


class TensorDescriptor(Resource):
    """Describes x, y or one of their gradients.

    `channels_last` says which layout the strides of size-1 axes should suggest to cuDNN.
    `shape` and `strides` are read back from cuDNN.
    """

    def __init__(self, shape: Sequence[int], strides: Sequence[int], dtype: Any, channels_last: bool = False) -> None:
        sizes = _checked_sizes(shape)
        fixed = fix_size_one_dim_stride(sizes, strides, channels_last)
        # cuDNN accepts negative strides and then reads the wrong memory.
        steps = checks.integers("strides", fixed, 1, checks.INT32_MAX)
        self._dtype = dtype_name("dtype", dtype)
        cudnn = library()
        super().__init__(cudnn.cudnnCreateTensorDescriptor, cudnn.cudnnDestroyTensorDescriptor)
        cudnn.cudnnSetTensorNdDescriptor(self, _data_type(self._dtype), len(sizes), _ints(sizes), _ints(steps))

        rank, read_sizes, read_steps = c_int(), (c_int * MAX_RANK)(), (c_int * MAX_RANK)()
        cudnn.cudnnGetTensorNdDescriptor(self, MAX_RANK, byref(c_int()), byref(rank), read_sizes, read_steps)
        self._shape: Shape = tuple(read_sizes[: rank.value])
        self._strides: Shape = tuple(read_steps[: rank.value])
        self._writable = not overlaps_itself(sizes, steps)

    @property
    def shape(self) -> Shape:
        return self._shape

    @property
    def strides(self) -> Shape:
        return self._strides

    @property
    def dtype(self) -> str:
        return self._dtype

    def __repr__(self) -> str:
        return f"TensorDescriptor({self.shape}, {self.strides}, {self.dtype!r})"


class FilterDescriptor(Resource):
    """Describes a packed filter of shape (K, C/groups, ...). cuDNN takes no strides for filters."""

    def __init__(self, shape: Sequence[int], dtype: Any, channels_last: bool = False) -> None:
        sizes = _checked_sizes(shape)
        self._dtype = dtype_name("dtype", dtype)
        layout = raw.CUDNN_TENSOR_NHWC if checks.flag("channels_last", channels_last) else raw.CUDNN_TENSOR_NCHW
        cudnn = library()
        super().__init__(cudnn.cudnnCreateFilterDescriptor, cudnn.cudnnDestroyFilterDescriptor)
        cudnn.cudnnSetFilterNdDescriptor(self, _data_type(self._dtype), layout, len(sizes), _ints(sizes))

        rank, read_layout, read_sizes = c_int(), c_int(), (c_int * MAX_RANK)()
        cudnn.cudnnGetFilterNdDescriptor(self, MAX_RANK, byref(c_int()), byref(read_layout), byref(rank), read_sizes)
        self._shape: Shape = tuple(read_sizes[: rank.value])
        self._channels_last: bool = read_layout.value == raw.CUDNN_TENSOR_NHWC

    @property
    def shape(self) -> Shape:
        return self._shape

    @property
    def dtype(self) -> str:
        return self._dtype

    @property
    def channels_last(self) -> bool:
        return self._channels_last

    def __repr__(self) -> str:
        return f"FilterDescriptor({self.shape}, {self.dtype!r}, channels_last={self.channels_last})"


class ConvolutionDescriptor(Resource):
    """Describes a cross-correlation, with one entry of `padding`, `stride` and `dilation` per spatial axis.

    `math` is "default", "tensor_op", "tensor_op_allow_conversion" or "fma", or cuDNN's number for one of
    them. None forbids TF32, and leaves 16-bit operands free to use tensor cores.
    """

    def __init__(
        self,
        padding: Sequence[int],
        stride: Sequence[int],
        dilation: Sequence[int],
        compute_dtype: Any,
        *,
        groups: int = 1,
        math: str | int | None = None,
    ) -> None:
        self._padding = checks.integers("padding", padding, 0, checks.INT32_MAX)
        rank = len(self._padding)
        self._stride = checks.per_axis("stride", stride, rank, low=1)
        self._dilation = checks.per_axis("dilation", dilation, rank, low=1)
        self._compute_dtype = dtype_name("compute_dtype", compute_dtype)
        self._groups = checks.integer("groups", groups, 1, checks.INT32_MAX)
        self._math = _checked_math(math)
        self._siblings: dict[str, ConvolutionDescriptor] = {}
        cudnn = library()
        if self._groups > 1 and cudnn.version < (7,):
            raise NotSupportedError(f"groups={self._groups} needs cuDNN 7; this is {cudnn}")

        super().__init__(cudnn.cudnnCreateConvolutionDescriptor, cudnn.cudnnDestroyConvolutionDescriptor)
        geometry = map(_ints, (self._padding, self._stride, self._dilation))
        cudnn.cudnnSetConvolutionNdDescriptor(
            self, rank, *geometry, raw.CUDNN_CROSS_CORRELATION, _data_type(self._compute_dtype)
        )
        if self._groups > 1:
            cudnn.cudnnSetConvolutionGroupCount(self, self._groups)
        if (math := self._math or exact_math()) != "default":
            cudnn.cudnnSetConvolutionMathType(self, MATH_TYPES[math])

    def _with_math(self, math: str) -> "ConvolutionDescriptor":
        """Returns the same descriptor with an algorithm's math type. It is a copy, so that this one never changes."""
        if (sibling := self._siblings.get(math)) is None:
            sibling = self._siblings[math] = ConvolutionDescriptor(
                self._padding, self._stride, self._dilation, self._compute_dtype, groups=self._groups, math=math
            )
        return sibling

    def close(self) -> None:
        self._siblings.clear()
        super().close()

    def __repr__(self) -> str:
        return (
            f"ConvolutionDescriptor({self._padding}, {self._stride}, {self._dilation}, "
            f"{self._compute_dtype!r}, groups={self._groups}, math={self._math!r})"
        )


def exact_math() -> str:
    """Returns the math type under which float32 stays float32. TF32 and "fma" both came with cuDNN 8."""
    return "fma" if library().version >= (8,) else "default"


def _checked_math(math: Any) -> str | None:
    if math is None:
        return None
    if isinstance(math, str):
        return checks.choice("math", math, MATH_TYPES)
    return MATH_NAMES[checks.integer("math", math, 0, max(MATH_NAMES))]


def _checked_sizes(shape: Sequence[int]) -> Shape:
    sizes = checks.integers("shape", shape, 1, checks.INT32_MAX)
    if not 3 <= len(sizes) <= MAX_RANK:
        raise ArgumentError(f"shape={sizes} must have 3 to {MAX_RANK} axes")
    if prod(sizes) > checks.INT32_MAX:  # cuDNN checks this for tensors, but not for filters.
        raise NotSupportedError(f"shape={sizes} has 2^31 elements or more, past the fixed-function API's limit")
    return sizes


def _data_type(dtype: str) -> Any:
    if dtype == "bfloat16" and library().version < (8, 1):
        raise NotSupportedError(f"dtype='bfloat16' needs cuDNN 8.1; this is {library()}")
    return DATA_TYPES[dtype]


def _ints(values: Shape) -> "ctypes.Array[c_int]":
    return (c_int * len(values))(*values)
