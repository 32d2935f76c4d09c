"""A `Storage` says where an operand's elements lie in a flat buffer. This lists the variations worth trying."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pycudnn._core.strides import Shape, byte_span, fastest_first

# Elements before and after every operand. A multiple of any alignment that matters.
GUARD = 64


class Storage(NamedTuple):
    """Says where an array's elements lie. `strides` and `offset` count elements.

    The offset is that of the lowest element, from an aligned address.
    """

    shape: Shape
    strides: Shape
    offset: int = 0

    def _first(self) -> int:
        """Returns where the element with index zero lies."""
        return GUARD + self.offset - byte_span(self.shape, self.strides, 1)[0]

    def _buffer(self, rng: np.random.Generator | None) -> NDArray[np.float32]:
        """Returns a buffer of NaN, in which the operand's own elements are small integers that no dtype rounds."""
        buffer = np.full(self._first() + byte_span(self.shape, self.strides, 1)[1] + GUARD, np.nan, np.float32)
        if rng is not None:
            self._within(buffer)[...] = rng.choice([-3, -2, -1, 1, 2, 3], self.shape)
        return buffer

    def _within(self, buffer: NDArray[Any]) -> NDArray[Any]:
        strides = [stride * buffer.itemsize for stride in self.strides]
        return np.lib.stride_tricks.as_strided(buffer[self._first() :], self.shape, strides)


def laid_out(shape: Shape, order: Sequence[int], step: Shape = (), room: Shape = ()) -> Storage:
    """Returns storage with its axes in this order.

    `order` has the fastest axis first. The axes in `step` take every second element; those in `room` are a slice.
    """
    strides, extent = [0] * len(shape), 1
    for axis in order:
        strides[axis] = extent * (2 if axis in step else 1)
        extent = strides[axis] * (shape[axis] + (3 if axis in room else 0))
    return Storage(shape, tuple(strides))


def plain(shape: Shape, channels_last: bool) -> Storage:
    return laid_out(shape, fastest_first(len(shape), channels_last))


def variations(shape: Shape, channels_last: bool, writable: bool) -> Iterator[tuple[str, Storage]]:
    order, last = fastest_first(len(shape), channels_last), len(shape) - 1
    usual = laid_out(shape, order)

    def with_stride(axis: int, stride: int) -> Storage:
        return usual._replace(strides=(*usual.strides[:axis], stride, *usual.strides[axis + 1 :]))

    def swapped(a: int, b: int) -> Storage:
        return laid_out(shape, [{a: b, b: a}.get(axis, axis) for axis in order])

    yield "misaligned", usual._replace(offset=1)
    yield "misaligned by two", usual._replace(offset=2)
    yield "padded rows", laid_out(shape, order, room=(last,))
    yield "channel slice", laid_out(shape, order, room=(1,))._replace(offset=2)
    yield "every second element", laid_out(shape, order, step=(order[0],))
    yield "swapped axes", swapped(last - 1, last)
    yield "swapped first axes", swapped(0, 1)
    for axis, stride in itertools.product(range(len(shape)), (0, 1, 1001)):
        if shape[axis] == 1:
            yield f"stride {stride} on axis {axis} of size 1", with_stride(axis, stride)
    for stride in (7, -7):
        strides = tuple(stride if size == 1 else step for size, step in zip(shape, usual.strides, strict=True))
        yield f"stride {stride} on every axis of size 1", usual._replace(strides=strides)
    for axis in range(len(shape)):
        if shape[axis] > 1:
            yield f"axis {axis} flipped", with_stride(axis, -usual.strides[axis])
            if not writable:
                yield f"axis {axis} expanded", with_stride(axis, 0)
    if not writable:
        yield "overlapping rows", with_stride(last - 1, usual.strides[last])
        yield "one value expanded", Storage(shape, (0,) * len(shape))
