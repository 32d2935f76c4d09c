"""`Operation`: all that the search and the call path know of a computation."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from pycudnn._core.dtypes import ITEMSIZE
from pycudnn._core.operands import Operands, Strided
from pycudnn._core.slices import Slice
from pycudnn._engine.candidate import Candidate, Choice
from pycudnn._gpu.device import Device, Limits
from pycudnn.options import Options

Values = NDArray[np.float64]
# A *position* is a batch index and spatial coordinates, and stands for all the channels there.
Positions = NDArray[np.int64]
# Searches for one of the operations that another is made of.
Choose = Callable[["Operation", Options], Choice]

# A miniature's operands need be no smaller than this, all together.
MINIATURE_BYTES = 64 << 20


class Readable(Protocol):
    """An input in device memory."""

    def read(self, positions: Positions) -> Values:
        """As (positions, channels). A row of -1 reads as zeros."""

    def read_all(self) -> Values: ...


class Expectation(NamedTuple):
    """What an output must be. The operation works out the bound, from the roundings that its result goes through."""

    output: str
    # None is the whole output.
    positions: Positions | None
    values: Values | float
    # How far each element may be from its value.
    bound: Values | float = 0.0
    # How much further it may be for a candidate that is only as precise as TF32.
    tf32_allowance: float = 0.0


class Sample(NamedTuple):
    """A run that verifies a candidate. Its inputs are random in [-1, 1], but for those in `sparse` and `given`."""

    expectations: list[Expectation]
    # These inputs are zero outside some positions.
    sparse: Mapping[str, Positions] = {}
    # These operands get their values before each run: indices, and what is updated in place.
    given: Mapping[str, Values] = {}
    # What holds after one more run with a beta of 1. It is empty unless the operation accumulates.
    accumulated: Sequence[Expectation] = ()


class Specialization(NamedTuple):
    """The kernels that an operation has compiled for it in the background."""

    family: str
    # Equal for operations that get the same kernels.
    key: Hashable
    # Whether they take their sizes at run time, so that all sizes of a layer get the same.
    serves_every_size: bool = False


class Operation(ABC):
    """A frozen value, and so its own key in the caches. It prints as what users know it as."""

    @property
    @abstractmethod
    def operands(self) -> Operands: ...

    @property
    @abstractmethod
    def alignment(self) -> int:
        """In bytes, of the operands that are `aligned`."""

    @abstractmethod
    def candidates(self, options: Options, device: Device, choose: Choose) -> Iterator[Candidate]:
        """In the heuristic order, and only those that the options' pin allows."""

    @abstractmethod
    def results(self, inputs: Mapping[str, Values], alpha: float) -> Mapping[str, Values]:
        """Computes the outputs on the host, before beta times their old values is added."""

    @abstractmethod
    def samples(self, inputs: Mapping[str, Readable], is_brief: bool) -> Iterator[Sample]:
        """Says what to expect of some random operands. `is_brief` asks for less of it, since a call is waiting."""

    def miniature(self, options: Options, limits: Limits) -> "Operation":
        """Returns an operation on smaller operands that gets the same kernels, for verifying those."""
        return self

    def form_of(self, name: str) -> Strided:
        """Returns how an operand lies in memory, with the least alignment that it may have."""
        operand = self.operands[name]
        return operand.strided._replace(alignment=max(self.alignment, ITEMSIZE[operand.dtype]))

    def has_rivals(self, options: Options) -> bool:
        """Not if it has one candidate at most, so that nothing is timed or kept."""
        return False

    def store_key(self, options: Options) -> dict[str, Any]:
        """Its part of a search store's key: only what can change the ranking."""
        return {}

    def description(self, options: Options) -> dict[str, Any]:
        """What a store's entry says was searched. Operations that differ here may share a key."""
        return {}

    def specialization(self, options: Options, limits: Limits) -> Specialization | None:
        """None unless something can stand in for them."""
        return None

    def slices(self, forms: Mapping[str, Strided]) -> dict[str, Slice]:
        """Of some arrays that are not packed, those that its kernels may be able to read in place."""
        return {}

    def plans_slowly(self, options: Options) -> bool:
        """Whether a stand-in spares time at a new size, although nothing is compiled."""
        return False

    def pin(self, options: Options) -> str | None:
        return None

    @property
    def naming(self) -> str:
        """A hint for someone whose pin names no candidate."""
        return "a search without a pin lists the names"

    @property
    def has_parts(self) -> bool:
        """Whether a candidate is made of other operations, whose stored results will do in the place of its own."""
        return False

    @property
    def layer(self) -> Hashable:
        """Equal for operations that differ only in their batch and spatial sizes."""
        return self

    def likely_next(self, options: Options, device: Device) -> Iterator[Candidate]:
        """What is worth compiling on another core meanwhile."""
        return iter(())


def together(parts: Sequence[Specialization | None]) -> Specialization | None:
    """Of an operation that is made of others. One family must serve them all, since a pin is what builds them."""
    families = {part and part.family for part in parts}
    return first._replace(key=tuple(parts)) if len(families) == 1 and (first := parts[0]) else None
