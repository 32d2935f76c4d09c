"""`Options` say how an algorithm is chosen and what it may do."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from pycudnn._core import checks
from pycudnn._core.cache import Cache
from pycudnn.errors import ArgumentError, ArgumentTypeError
from pycudnn.problem import DIRECTIONS

__all__ = ["Options"]

# Each family enters its name here when it is made.
FAMILY_NAMES: set[str] = set()

# This has the absolute folder for each value of $PYCUDNN_STORE, so that a later chdir does not move it.
_named_stores = Cache[Path](16, "store folders")


@dataclass(frozen=True, kw_only=True)
class Options:
    """Says how an algorithm is chosen and what it may do.

    Args:
        search: what happens if the store has no result: "heuristic" takes an untimed first choice,
            "exhaustive" times every candidate, and "stored" raises.
        deterministic: only algorithms whose results repeat bit for bit.
        allow_tf32: lets float32 operands be rounded to TF32 for the tensor cores.
        workspace_limit: the most scratch memory, in bytes, that an algorithm may ask for.
        algorithm: a family, a candidate's name, or a mapping from direction to either.
        store: a folder of search results, which is made absolute. The default is $PYCUDNN_STORE, else none.
        verify: check a candidate's values against a float64 reference before trusting it.
        copy: what happens when an operand must be repacked: "allow", "warn" or "error".
        allocator: `allocator(nbytes, device, stream)` returns scratch memory as an array or an address.
        time_budget: seconds after which a search for one problem settles for the best so far.
        allow_banded: admits the tensor-core kernels for large depthwise filters, and those that join groups of 2 or 4
            channels. Results are as exact either way.
        specialize: when a kernel is compiled for a call. "auto" runs the best that is ready, and
            compiles better ones in the background; "now" compiles first; "never" keeps to the
            kernels for any size.
    """

    search: str = "heuristic"
    deterministic: bool = False
    allow_tf32: bool = False
    workspace_limit: int = 1 << 30
    algorithm: str | Mapping[str, str] | None = None
    store: str | os.PathLike[str] | None = None
    verify: bool = False
    copy: str = "allow"
    allocator: Callable[[int, int, int], Any] | None = None
    time_budget: float | None = None
    allow_banded: bool = True
    specialize: str = "auto"

    def __post_init__(self) -> None:
        checks.choice("search", self.search, ("heuristic", "exhaustive", "stored"))
        checks.choice("copy", self.copy, ("allow", "warn", "error"))
        checks.choice("specialize", self.specialize, ("auto", "now", "never"))
        if self.allocator is not None and not callable(self.allocator):
            raise ArgumentTypeError(f"allocator={self.allocator!r} must be callable")
        vars(self).update(
            deterministic=checks.flag("deterministic", self.deterministic),
            allow_tf32=checks.flag("allow_tf32", self.allow_tf32),
            allow_banded=checks.flag("allow_banded", self.allow_banded),
            verify=checks.flag("verify", self.verify),
            workspace_limit=checks.integer("workspace_limit", self.workspace_limit),
            algorithm=_checked_algorithm(self.algorithm),
        )
        if self.time_budget is not None and not checks.real("time_budget", self.time_budget) >= 0:
            raise ArgumentError(f"time_budget={self.time_budget} must be a number of seconds")
        if not isinstance(self.store, str | os.PathLike | None):
            raise ArgumentTypeError(f"store={self.store!r} must be the path of a folder")
        given = self.store
        if given is not None:
            vars(self)["store"] = str(_absolute(given)) if isinstance(given, str) else _absolute(given)
        folder = store_folder(self)
        # Unlike Path.is_file, this does not raise for a folder that cannot be reached. The store warns of that.
        if folder is not None and (given == "" or "\0" in str(folder) or os.path.isfile(folder)):  # noqa: PTH113
            raise ArgumentError(f"store={str(folder if given is None else given)!r} must be the path of a folder")
        if self.search == "stored" and folder is None:
            raise ArgumentError("search='stored' needs store= or $PYCUDNN_STORE")
        if self.deterministic and self.search == "exhaustive" and folder is None:
            raise ArgumentError(
                "search='exhaustive' with deterministic=True needs store= or $PYCUDNN_STORE, "
                "because timing would pick differently from run to run"
            )

    def __hash__(self) -> int:
        return hash(self._key)

    @cached_property
    def _key(self) -> str:
        """Returns the options' part of every call's cache key. It is text, because a string remembers its hash."""
        return repr([getattr(self, each.name) for each in fields(self) if each.name != "allocator"])


def store_folder(options: Options) -> Path | None:
    if options.store is not None:
        return Path(options.store)
    named = os.environ.get("PYCUDNN_STORE")
    return _named_stores.get_or_build(named, partial(_absolute, named)) if named else None


def _absolute(store: str | os.PathLike[str]) -> Path:
    return Path(os.path.expanduser(store)).absolute()  # noqa: PTH111 - Path.expanduser raises for an unknown user.


def pin_for(options: Options, direction: str) -> str | None:
    return options.algorithm.get(direction) if isinstance(options.algorithm, Mapping) else options.algorithm


def _checked_algorithm(algorithm: Any) -> str | Mapping[str, str] | None:
    if algorithm is None:
        return None
    if not isinstance(algorithm, Mapping):
        return _checked_pin("algorithm", algorithm)
    for direction in algorithm:
        checks.choice("a key of algorithm", direction, DIRECTIONS)
    return {key: _checked_pin(f"algorithm[{key!r}]", algorithm[key]) for key in sorted(algorithm)}


def _checked_pin(name: str, pin: Any) -> str:
    if not isinstance(pin, str):
        raise ArgumentTypeError(f"{name}={pin!r} must be a family or a candidate's name")
    if any(part.partition(":")[0] not in FAMILY_NAMES for part in pin.split("+")):
        raise ArgumentError(f"{name}={pin!r} must be one of {', '.join(sorted(FAMILY_NAMES))}, or 'family:details'")
    return pin


DEFAULT_OPTIONS = Options()


def checked_options(options: Any) -> Options:
    if options is None:
        return DEFAULT_OPTIONS
    if not isinstance(options, Options):
        raise ArgumentTypeError(f"options={options!r} must be a pycudnn.Options")
    return options
