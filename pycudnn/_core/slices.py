"""A `Slice` is an input that is not packed, but that a kernel may still read where it lies."""

import math
from collections.abc import Hashable
from typing import NamedTuple

from pycudnn._core.dtypes import ITEMSIZE
from pycudnn._core.operands import Strided
from pycudnn._core.strides import Shape, fastest_first

# Kernels fetch 16 bytes at a time, most of which shorter runs would waste.
_LEAST_RUN_BYTES = 8


class Slice(NamedTuple):
    """Describes a crop, say, or some channels of a wider array. An axis of size 1 gets a stride that leaves no gap."""

    shape: Shape
    strides: Shape
    # How many elements lie between two gaps.
    run: int
    # Every run's address is a multiple of so many bytes.
    alignment: int
    itemsize: int

    @classmethod
    def of(cls, form: Strided, channels_last: bool) -> "Slice":
        strides, across_gaps, continued, run = list(form.strides), [], 1, 1
        for axis in fastest_first(len(form.shape), channels_last):
            size = form.shape[axis]
            strides[axis] = strides[axis] if size > 1 else continued
            if strides[axis] != continued:
                across_gaps.append(strides[axis])
            run *= 1 if across_gaps else size
            continued = strides[axis] * size
        itemsize = ITEMSIZE[form.dtype]
        alignment = math.gcd(form.alignment, *(stride * itemsize for stride in across_gaps))
        return cls(form.shape, tuple(strides), run, alignment, itemsize)

    @property
    def is_dense(self) -> bool:
        """Returns whether it has no gaps along its innermost axis, as the kernels require."""
        return self.run > 1 and self.run * self.itemsize >= _LEAST_RUN_BYTES

    @property
    def pattern(self) -> Hashable:
        """Returns a key that is equal for slices that get the same kernels. A sequence's length is no part of it."""
        return self.alignment, self.strides if len(self.shape) > 3 else self.strides[2:]
