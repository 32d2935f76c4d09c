"""`Operator`: all that the override knows of one of torch's operators."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, NamedTuple

import torch

from pycudnn._engine.calls.call import Call
from pycudnn.torch._state import Settings

Tensor = Any


class Outcome(NamedTuple):
    """What a kernel made of a call. Without a result, the call is left to torch."""

    result: Any = None
    # The call that computed the result, if it did nothing else, so that C can repeat it.
    call: Call | None = None
    # Whether every call with these forms, settings and flags goes the same way.
    repeats: bool = True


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
    is_on: Callable[[Settings], bool] = attrgetter("is_enabled")
    # Whether `stats()` counts the calls.
    is_counted: bool = False
    # Whether one entry may serve sequences of many lengths.
    resizes: bool = False

    @property
    def space(self) -> str:
        return self.name.partition("::")[0]

    @property
    def short_name(self) -> str:
        return self.name.partition("::")[2]

    @property
    def overload(self) -> Any:
        return getattr(getattr(torch.ops, self.space), self.short_name).default
