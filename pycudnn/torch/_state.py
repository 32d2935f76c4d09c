"""Holds the process's settings and counts. None is per thread, since backward passes run on autograd's threads."""

import ctypes
import itertools
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

from pycudnn._core import torch_private as private
from pycudnn._core.cache import Cache
from pycudnn._core.checks import INT64_MAX
from pycudnn.options import DEFAULT_OPTIONS, Options
from pycudnn.problem import Problem

Only = Callable[[Problem], bool]


@dataclass(frozen=True, eq=False)
class Settings:
    """Holds what `enable` or `disable` was given."""

    is_enabled: bool = False
    # None follows torch's flags.
    options: Options | None = None
    only: Only | None = None
    # Whether the norms are enabled too.
    norms: bool = False
    # This stands for the settings in the keys of calls.
    number: int = field(default_factory=itertools.count().__next__)
    _answers: Cache[bool] = field(default_factory=lambda: Cache(1 << 16))

    def is_like(self, other: "Settings") -> bool:
        return (self.options, self.only, self.norms) == (other.options, other.only, other.norms)

    def admits(self, problem: Problem) -> bool:
        only = self.only
        return only is None or self._answers.get_or_build(problem, lambda: bool(only(problem)))


class Flags(NamedTuple):
    """Holds the flags of torch's that bear on a convolution."""

    is_cudnn_enabled: bool
    is_benchmarking: bool
    is_cudnn_deterministic: bool
    is_all_deterministic: bool
    float32_precision: str

    @classmethod
    def now(cls) -> "Flags":
        return cls(
            private.is_cudnn_enabled(),
            private.is_benchmarking(),
            private.is_cudnn_deterministic(),
            private.is_all_deterministic(),
            # Reading `allow_tf32` raises once a program has used `conv.fp32_precision`, which replaces it.
            private.float32_precision("cuda", "conv"),
        )

    def options(self) -> Options:
        return _options(self, bool(os.environ.get("PYCUDNN_STORE")))


@cache
def _options(flags: Flags, has_store: bool) -> Options:
    deterministic = flags.is_cudnn_deterministic or flags.is_all_deterministic
    # Timing would pick differently from run to run, unless a store keeps the pick.
    timed = flags.is_benchmarking and (has_store or not deterministic)
    return Options(
        search="exhaustive" if timed else "heuristic",
        deterministic=deterministic,
        allow_tf32=flags.float32_precision == "tf32",
        # torch's untimed choice has no limit. A store's entries, though, serve only the limit that they were made for.
        workspace_limit=DEFAULT_OPTIONS.workspace_limit if timed or has_store else INT64_MAX,
    )


@dataclass(slots=True)
class State:
    # pycudnn takes the tensors of this type of device. Tests without a GPU make it "cpu".
    device_type: str = "cuda"
    settings: Settings = field(default_factory=Settings)
    counts: dict[str, int] = field(default_factory=lambda: {"pycudnn": 0, "torch": 0})
    # override.c counts apart, with atomics.
    native_counts: dict[str, ctypes.c_long] = field(
        default_factory=lambda: {"pycudnn": ctypes.c_long(), "torch": ctypes.c_long()}
    )


STATE = State()


def stats() -> dict[str, int]:
    """Returns how many forward and backward convolutions "pycudnn" has taken, and has left to "torch".

    A call that it has taken may run a fallback while its kernel compiles, and that can be torch's kernel.
    """
    return {name: count + STATE.native_counts[name].value for name, count in STATE.counts.items()}
