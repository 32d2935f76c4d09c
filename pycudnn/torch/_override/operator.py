"""An `Operator` has all that the override knows of one of torch's operators, or of one of pycudnn's own."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from pycudnn._engine.calls.call import Call
from pycudnn.torch._state import STATE, Flags, Settings

Tensor = Any


class Outcome(NamedTuple):
    """A kernel returns this. Without a result, the call is left to torch."""

    # It is a tensor, or a tuple unless the operator has just one result.
    result: Any = None
    # The call that computed the result, if it did nothing else, so that C can repeat it.
    call: Call | None = None
    # Whether every call with these forms, settings and flags goes the same way.
    repeats: bool = True
    # torch's kernel is only the fallback of a call that pycudnn has taken.
    is_deferred: bool = False


# A kernel takes the settings, torch's flags, and the operator's arguments.
Kernel = Callable[..., Outcome]


@dataclass(frozen=True, eq=False)
class Operator:
    # The qualified name, such as "aten::convolution".
    name: str
    kernel: Kernel
    # The slot of the program that each argument fills, by the argument's name in the schema.
    operands: Mapping[str, str] = field(default_factory=dict)
    # The slot of the program that writes each result, in the schema's order.
    results: tuple[str, ...] = ()
    # Whether the kernel is to see the calls under these settings. If not, they go straight to torch's own.
    is_on: Callable[[Settings], bool] = lambda _: True
    # Whether `stats()` counts the calls.
    is_counted: bool = False
    # Whether one entry may serve sequences of many lengths.
    resizes: bool = False
    # Whether autograd is told of the arguments that a call writes.
    advances_versions: bool = True
    # For an operator of pycudnn's, the one of aten's with the same schema that takes the calls left to torch.
    same_as: str | None = None

    @property
    def space(self) -> str:
        return self.name.partition("::")[0]

    @property
    def short_name(self) -> str:
        return self.name.partition("::")[2]

    @property
    def overload(self) -> Any:
        return overload_of(self.name)

    @property
    def aten_name(self) -> str | None:
        """Names the operator whose kernel computes what is left to torch, if there is one."""
        return self.name if self.space == "aten" else self.same_as

    def counter_for(self, outcome: Outcome) -> str | None:
        """Returns the key of `stats()` that counts a call with this outcome, if one does."""
        if not self.is_counted:
            return None
        return "pycudnn" if outcome.result is not None or outcome.is_deferred else "torch" if self.aten_name else None

    def run(
        self, settings: Settings, flags: Flags, fallback: Callable[..., Any], arguments: Sequence[Any]
    ) -> tuple[Any, Outcome]:
        """Computes and counts a call in Python. Returns what the dispatcher is to get, and the kernel's outcome."""
        if not self.is_on(settings):
            return fallback(*arguments), Outcome(repeats=False)
        outcome = self.kernel(settings, flags, *arguments)
        if counter := self.counter_for(outcome):
            STATE.counts[counter] += 1
        if outcome.result is None:
            return fallback(*arguments), outcome
        return None if type(outcome.result) is tuple and not outcome.result else outcome.result, outcome


def overload_of(name: str) -> Any:
    space, _, short_name = name.partition("::")
    return getattr(getattr(torch.ops, space), short_name).default
