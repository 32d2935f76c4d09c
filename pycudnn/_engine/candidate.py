"""A `Candidate` is one way to compute an operation, not yet built. A `Choice` is the one that was picked and built."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import NamedTuple, NoReturn

from pycudnn._gpu.launch.program import Program
from pycudnn.errors import NotSupportedError


class Tier(Enum):
    """Says how long a candidate may take to prepare. All but the first are fallbacks, which are ready sooner."""

    BEST = auto()
    # It takes little planning, and its kernel serves every size of a layer.
    GENERIC = auto()
    # It compiles in a moment, or is a library's.
    BASELINE = auto()


class Reason(Enum):
    """Says why a candidate cannot be used."""

    UNSUPPORTED = auto()
    WORKSPACE = auto()
    OUT_OF_MEMORY = auto()
    NONDETERMINISTIC = auto()
    PRECISION = auto()
    BLOCKED = auto()
    WRONG = auto()
    FAILED = auto()

    @property
    def status(self) -> str:
        """Returns the status that a `SearchResult` gives for it."""
        return "workspace" if self is Reason.OUT_OF_MEMORY else self.name.lower()


class Objection(NamedTuple):
    reason: Reason
    # For people to read. No code looks into it.
    detail: str


@dataclass(frozen=True)
class Candidate:
    name: str
    # May compile. Raises NotSupportedError if the candidate turns out not to apply.
    build: Callable[[], Program]
    deterministic: bool = True
    # Why it is less precise than float32, if it is.
    needs_tf32: str | None = None
    # Whether it multiplies by a banded or block-diagonal matrix.
    banded: bool = False
    # Whether its values must be verified whatever the options say.
    suspect: bool = False
    # Whether it only joins parts that were each chosen on their own.
    is_joined: bool = False
    # False if it cannot be verified at its own size. Then `verify` has its kernels verified, as new ones are.
    verifiable: bool = True
    # Whether it is a kernel of ours, which a cost model has ranked.
    is_own_kernel: bool = False
    # Whether it is written for few input channels, so that no rewrite need make more of them.
    is_for_stems: bool = False
    # Whether building it has cuDNN compile, which takes about a second.
    slow_to_build: bool = False
    # The fewest kernels that one call launches.
    launches: int = 1
    # What rules it out under any options.
    objection: Objection | None = None

    @classmethod
    def refused(cls, name: str, detail: str) -> "Candidate":
        def build() -> NoReturn:
            raise NotSupportedError(detail)

        return cls(name, build, objection=Objection(Reason.UNSUPPORTED, detail))

    @property
    def family(self) -> str:
        return self.name.partition(":")[0]

    def wrapped(self, wrap: Callable[[Program], Program]) -> "Candidate":
        return replace(self, build=lambda: wrap(self.build()))


class Choice(NamedTuple):
    name: str
    program: Program
    deterministic: bool = True
    # Whether it is only as precise as TF32.
    is_coarse: bool = False
