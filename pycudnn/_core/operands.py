"""An `Operand` describes an array as an operation wants it, and a `Strided` as it lies in memory."""

import math
from collections.abc import Iterable
from enum import Flag
from typing import NamedTuple

from pycudnn._core.dtypes import ITEMSIZE
from pycudnn._core.strides import Shape, byte_span, is_packed, packed_strides

# No algorithm distinguishes alignments above this many bytes.
MAX_ALIGNMENT = 16


class Access(Flag):
    # It is passed, but only its shape matters.
    NONE = 0
    READ = 1
    WRITE = 2
    UPDATE = READ | WRITE


class Strided(NamedTuple):
    """Holds all that is known about an array but its address. Strides count elements."""

    shape: Shape
    strides: Shape
    dtype: str
    # None is host memory.
    device: int | None = None
    read_only: bool = False
    alignment: int = MAX_ALIGNMENT

    @property
    def span(self) -> tuple[int, int]:
        return byte_span(self.shape, self.strides, ITEMSIZE[self.dtype])

    def is_packed(self, channels_last: bool) -> bool:
        return is_packed(self.shape, self.strides, channels_last)


class Operand(NamedTuple):
    """Describes an array of an operation, as a rule packed.

    Rewrites, repacking, verification and timing all work from this.
    """

    name: str
    shape: Shape
    dtype: str
    channels_last: bool = False
    access: Access = Access.READ
    batch_axis: int | None = None
    # Whether the operation's alignment is promised for it. If not, any address of an element will do.
    aligned: bool = True
    # Whether the operation was made for the strides that it is given with, so that it is never repacked.
    in_place: bool = False

    @property
    def strides(self) -> Shape:
        return packed_strides(self.shape, self.channels_last)

    @property
    def strided(self) -> Strided:
        return Strided(self.shape, self.strides, self.dtype)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * ITEMSIZE[self.dtype]

    @property
    def is_read(self) -> bool:
        return Access.READ in self.access

    @property
    def is_written(self) -> bool:
        return Access.WRITE in self.access


class Operands(dict[str, Operand]):
    """Holds operands by name, in the order in which they are passed: inputs, then outputs."""

    @classmethod
    def of(cls, operands: Iterable[Operand]) -> "Operands":
        return cls({operand.name: operand for operand in operands})

    @property
    def inputs(self) -> "Operands":
        return Operands.of(operand for operand in self.values() if not operand.is_written)

    @property
    def outputs(self) -> "Operands":
        return Operands.of(operand for operand in self.values() if operand.is_written)

    @property
    def nbytes(self) -> int:
        return sum(operand.nbytes for operand in self.values())

    @property
    def accumulates(self) -> bool:
        """Returns whether a call may bring a nonzero beta."""
        return any(operand.access is Access.UPDATE for operand in self.values())
