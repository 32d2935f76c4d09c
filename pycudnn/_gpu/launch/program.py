"""A `Program` is a flat list of launches, which enqueues outputs = alpha * result + beta * outputs.

It has no loops and no branches, and never allocates, compiles or synchronises. Larger programs are made from
smaller ones in three ways: `+` runs one after another, `bound` renames or fixes what they work on, and
`allocating` gives a temporary its place in the workspace.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from pycudnn._core.strides import round_up
from pycudnn._gpu.device import Kernel
from pycudnn._gpu.launch.routines import KernelCall, Routine

TEMPORARY_ALIGNMENT = 256


class Slot(NamedTuple):
    """A slot is a value that each call brings: alpha, beta, or an address. `offset` adds bytes to an address."""

    name: str
    offset: int = 0

    def __str__(self) -> str:
        return f"{self.name}+{self.offset}" if self.offset else self.name


ALPHA, BETA, WORKSPACE = Slot("alpha"), Slot("beta"), Slot("workspace")

# An int is a constant address, such as 0, and a float a constant scale.
Argument = Slot | int | float


class Launch(NamedTuple):
    routine: Routine
    arguments: tuple[Argument, ...]

    def __str__(self) -> str:
        return f"{self.routine}({', '.join(map(str, self.arguments))})"


@dataclass(frozen=True)
class Program:
    launches: tuple[Launch, ...] = ()
    workspace_bytes: int = 0
    # Fewer launches that do the same in a plain call: alpha is 1, beta is 0 and every operand is well aligned.
    fast_path: tuple[Launch, ...] | None = None

    @classmethod
    def of(cls, routine: Routine, *arguments: Argument | str, workspace_bytes: int = 0) -> "Program":
        """Returns a program of one launch. A name stands for its slot."""
        return cls((Launch(routine, tuple(map(_argument, arguments))),), workspace_bytes)

    @classmethod
    def joined(cls, programs: Iterable["Program"]) -> "Program":
        """Returns a program that runs these one after another, so they share the workspace."""
        parts = list(programs)
        launches = tuple(launch for part in parts for launch in part.launches)
        plain = tuple(launch for part in parts for launch in part.plain_launches)
        workspace_bytes = max((part.workspace_bytes for part in parts), default=0)
        return cls(launches, workspace_bytes, None if plain == launches else plain)

    @property
    def plain_launches(self) -> tuple[Launch, ...]:
        return self.launches if self.fast_path is None else self.fast_path

    @property
    def kernels(self) -> set[Kernel]:
        routines = (each.routine for each in (*self.launches, *(self.fast_path or ())))
        return {each.kernel for each in routines if isinstance(each, KernelCall)}

    @property
    def verdict_keys(self) -> set[str]:
        return {each.verdict_key for each in self.kernels if each.verdict_key}

    def __add__(self, other: "Program") -> "Program":
        return Program.joined((self, other))

    def with_fast_path(self, plain: "Program") -> "Program":
        return Program(self.launches, max(self.workspace_bytes, plain.workspace_bytes), plain.plain_launches)

    def bound(self, **values: Argument | str) -> "Program":
        """Returns the program with these values in the place of the slots of these names, all replaced at once."""
        replacements = {name: _argument(value) for name, value in values.items()}
        stays_plain = values.get(ALPHA.name, 1.0) == 1.0 and values.get(BETA.name, 0.0) == 0.0
        fast_path = _replaced(self.fast_path, replacements) if self.fast_path is not None and stays_plain else None
        return Program(_replaced(self.launches, replacements), self.workspace_bytes, fast_path)

    def allocating(self, **sizes: int) -> "Program":
        """Returns the program with these slots placed at the end of the workspace, with so many bytes each."""
        end, places = self.workspace_bytes, {}
        for name, nbytes in sizes.items():
            places[name] = Slot(WORKSPACE.name, start := round_up(end, TEMPORARY_ALIGNMENT))
            end = start + nbytes
        placed = self.bound(**places)
        return Program(placed.launches, end, placed.fast_path)

    def __str__(self) -> str:
        lines = [f"workspace: {self.workspace_bytes} bytes", *map(str, self.launches)]
        if self.fast_path is not None:
            lines += ["or, in a plain call:", *map(str, self.fast_path)]
        return "\n".join(lines)


def _argument(value: Argument | str) -> Argument:
    return Slot(value) if isinstance(value, str) else value


def _replaced(launches: Iterable[Launch], values: Mapping[str, Argument]) -> tuple[Launch, ...]:
    def replaced(argument: Argument) -> Argument:
        if not isinstance(argument, Slot) or argument.name not in values:
            return argument
        value = values[argument.name]
        return Slot(value.name, value.offset + argument.offset) if isinstance(value, Slot) else value + argument.offset

    return tuple(Launch(routine, tuple(map(replaced, arguments))) for routine, arguments in launches)
