"""Works with shapes and strides. Axes are N, C and then the spatial ones, and strides count elements."""

from collections.abc import Sequence
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pycudnn._core import checks
from pycudnn.errors import ArgumentError

Shape = tuple[int, ...]


def fastest_first(rank: int, channels_last: bool) -> list[int]:
    """Returns the axes of a layout, from the one that varies fastest in memory to the slowest."""
    if channels_last and rank > 2:
        return [1, *range(rank - 1, 1, -1), 0]
    return list(range(rank - 1, -1, -1))


@lru_cache(1024)
def packed_strides(shape: Shape, channels_last: bool) -> Shape:
    strides = [0] * len(shape)
    extent = 1
    for axis in fastest_first(len(shape), channels_last):
        strides[axis] = extent
        extent *= max(shape[axis], 1)
    return tuple(strides)


def fix_size_one_dim_stride(shape: Sequence[int], strides: Sequence[int], channels_last: bool) -> Shape:
    """Returns new strides in which every axis of size 1 has the stride it would have when packed.

    Such a stride never enters an address, so arrays carry arbitrary values there. cuDNN reads them all
    the same to tell layouts apart, and then picks slower engines or none. `strides` is not changed.
    """
    sizes = checks.integers("shape", shape)
    steps = checks.integers("strides", strides, -checks.INT64_MAX)
    if len(sizes) != len(steps):
        raise ArgumentError(f"strides={steps} must have one entry for each axis of shape={sizes}")
    packed = packed_strides(sizes, checks.flag("channels_last", channels_last))
    return tuple(ideal if size == 1 else step for size, step, ideal in zip(sizes, steps, packed, strict=True))


def is_packed(shape: Shape, strides: Shape, channels_last: bool) -> bool:
    """Returns whether every element lies where the layout puts it, with no gaps."""
    packed = packed_strides(shape, channels_last)
    axes = zip(shape, strides, packed, strict=True)
    return 0 in shape or all(size == 1 or stride == ideal for size, stride, ideal in axes)


def layouts_coincide(shape: Shape) -> bool:
    return is_packed(shape, packed_strides(shape, False), True)


def is_channels_last(shape: Shape, strides: Shape) -> bool:
    """Returns whether the channels have strictly the smallest nonzero stride, axes of size 1 aside."""
    if shape[1] == 1 or strides[1] == 0 or all(size == 1 for size in shape[2:]):
        return False
    others = (abs(strides[axis]) for axis, size in enumerate(shape) if axis != 1 and size != 1)
    return all(stride == 0 or stride > abs(strides[1]) for stride in others)


def byte_span(shape: Shape, strides: Shape, itemsize: int) -> tuple[int, int]:
    """Returns the half-open range of bytes that an array touches, relative to its first element."""
    if 0 in shape:
        return 0, 0
    reach = [(size - 1) * stride * itemsize for size, stride in zip(shape, strides, strict=True)]
    return sum(r for r in reach if r < 0), sum(r for r in reach if r > 0) + itemsize


def array_at(address: int, shape: Shape, strides: Shape, dtype: str, owner: Any = None) -> NDArray[Any]:
    """Returns a NumPy view of an address. Making one reads nothing, so it can describe device memory too."""
    element = np.dtype(dtype)
    interface = {
        "version": 3,
        "data": (address, False),
        "shape": shape,
        # Only an axis of size 1, whose stride is never used, can have one that would overflow.
        "strides": tuple(stride * element.itemsize if abs(stride) < 2**59 else 0 for stride in strides),
        "typestr": element.str,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner))


def overlaps_itself(shape: Shape, strides: Shape) -> bool:
    """Returns whether two indices share an address. If any do, two do that first differ as 0 and more than 0."""
    if 0 in shape:
        return False
    view = array_at(1 << 62, shape, strides, "uint8")
    for _ in shape:
        if np.shares_memory(view[:1], view[1:]):
            return True
        view = view[0, ...]
    return False


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def even_share(count: int, most: int) -> int:
    """Returns the size of the parts, if a count is cut as evenly as can be into the fewest of at most that size."""
    return ceil_div(count, ceil_div(count, most))


def power_of_two_below(value: int) -> int:
    """Returns the largest power of two that does not exceed a positive value."""
    return 1 << (value.bit_length() - 1)
