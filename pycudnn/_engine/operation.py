"""An `Operation` has all that the search and the call path know of a computation."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from pycudnn._core.dtypes import ITEMSIZE
from pycudnn._core.operands import Operands, Strided
from pycudnn._core.slices import Slice
from pycudnn._engine.candidate import Candidate, Choice, Tier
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
    """Reads the values of an input in device memory."""

    def read(self, positions: Positions) -> Values:
        """Returns an array of (positions, channels). A row of -1 reads as zeros."""

    def read_all(self) -> Values: ...


class Expectation(NamedTuple):
    """Says what an output must be.

    The operation works out the bound from the roundings that its result goes through.
    """

    output: str
    # None is the whole output.
    positions: Positions | None
    values: Values | float
    # How far each element may be from its value.
    bound: Values | float = 0.0
    # How much further it may be for a candidate that is only as precise as TF32.
    tf32_allowance: float = 0.0


class Sample(NamedTuple):
    """Describes a run that verifies a candidate.

    Its inputs are random in [-1, 1], but for those in `sparse` and `given`.
    """

    expectations: list[Expectation]
    # These inputs are zero outside some positions.
    sparse: Mapping[str, Positions] = {}
    # These operands get their values before each run: indices, and what is updated in place.
    given: Mapping[str, Values] = {}
    # What holds after one more run with a beta of 1. It is empty unless the operation accumulates.
    accumulated: Sequence[Expectation] = ()


class Operation(ABC):
    """An operation is a frozen value, and so its own key in the caches. It prints as what users know it as."""

    @property
    @abstractmethod
    def operands(self) -> Operands: ...

    @abstractmethod
    def candidates(self, options: Options, device: Device, choose: Choose) -> Iterator[Candidate]:
        """Yields the ways to compute it, in the heuristic order."""

    @abstractmethod
    def results(self, inputs: Mapping[str, Values], alpha: float) -> Mapping[str, Values]:
        """Computes the outputs on the host, before beta times their old values is added."""

    @abstractmethod
    def samples(self, inputs: Mapping[str, Readable], is_brief: bool) -> Iterator[Sample]:
        """Says what to expect of some random operands. `is_brief` asks for less of it, since a call is waiting."""

    @property
    def alignment(self) -> int:
        """Returns how many bytes the `aligned` operands are aligned to."""
        return 1

    @property
    def layer(self) -> Hashable:
        """Returns a key that is equal for operations that differ only in their batch and spatial sizes."""
        return self

    def fallbacks(self, tier: Tier, options: Options, device: Device, choose: Choose) -> Iterator[Candidate]:
        """Yields what may run while the first of `candidates` is not ready."""
        return iter(())

    def miniature(self, options: Options, limits: Limits) -> "Operation":
        """Returns an operation on smaller operands that gets the same kernels, for verifying those."""
        return self

    def form_of(self, name: str) -> Strided:
        """Returns how an operand lies in memory, with the least alignment that it may have."""
        operand = self.operands[name]
        return operand.strided._replace(alignment=max(self.alignment, ITEMSIZE[operand.dtype]))

    def slices(self, forms: Mapping[str, Strided]) -> dict[str, Slice]:
        """Takes some arrays that are not packed, and returns those that its kernels may be able to read in place."""
        return {}


class Tunable(Operation):
    """A tunable operation has candidates that can be pinned, timed, and kept in a store."""

    @abstractmethod
    def pin(self, options: Options) -> str | None:
        """Returns the family or the name that `candidates` keeps to."""

    @abstractmethod
    def has_alternatives(self, options: Options) -> bool:
        """Returns False if it has one candidate at most. Then nothing is timed or stored."""

    @abstractmethod
    def store_key(self, options: Options) -> dict[str, Any]:
        """Returns its part of a store's key, which is only what can change the ranking."""

    @abstractmethod
    def description(self, options: Options) -> dict[str, Any]:
        """Returns what a store's entry says was searched. Operations that differ here may share a key."""

    @classmethod
    @abstractmethod
    def from_description(cls, description: dict[str, Any]) -> tuple[Self, Options]:
        """Returns the search that an entry describes. It may raise anything for an entry of another operation's."""

    @property
    def naming(self) -> str:
        """Returns a hint for someone whose pin names no candidate."""
        return "a search without a pin lists the names"

    @property
    def has_parts(self) -> bool:
        """Returns whether it is made of other operations, whose stored results will do in the place of its own."""
        return False

    def can_share(self, name: str, description: dict[str, Any]) -> bool:
        """Returns whether a candidate's result holds here, although another search with the same key found it."""
        return True


def candidates_of(
    operation: Operation, tier: Tier, options: Options, device: Device, choose: Choose
) -> Iterator[Candidate]:
    if tier is Tier.BEST:
        return operation.candidates(options, device, choose)
    return operation.fallbacks(tier, options, device, choose)
