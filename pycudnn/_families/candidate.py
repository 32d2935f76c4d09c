"""`Candidate`: one way to compute a task, not yet built."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, NoReturn

from pycudnn._steps.executable import Executable
from pycudnn.errors import NotSupportedError


class Objection(NamedTuple):
    status: str
    reason: str


@dataclass(frozen=True)
class Candidate:
    name: str
    # May compile. Raises NotSupportedError if the candidate turns out not to apply.
    build: Callable[[], Executable]
    deterministic: bool = True
    # Why it is less precise than float32, if it is.
    needs_tf32: str | None = None
    # Whether it multiplies by the zeros of a banded matrix, which spreads a NaN or Inf.
    banded: bool = False
    # Whether its values must be verified whatever the options say.
    suspect: bool = False
    # Whether building it has cuDNN compile, which takes about a second.
    slow_to_build: bool = False
    # The fewest kernels that one call launches.
    launches: int = 1
    # What rules it out under any options.
    objection: Objection | None = None

    @classmethod
    def refused(cls, name: str, reason: str) -> "Candidate":
        def build() -> NoReturn:
            raise NotSupportedError(reason)

        return cls(name, build, objection=Objection("unsupported", reason))

    @property
    def family(self) -> str:
        return self.name.partition(":")[0]

    def wrapped(self, wrap: Callable[[Executable], Executable]) -> "Candidate":
        return replace(self, build=lambda: wrap(self.build()))
