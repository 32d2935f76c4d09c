"""The hot path that every function and plan goes through."""

import logging
import pickle
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from pycudnn import _checks
from pycudnn._arrays.intake import KINDS, borrowed_kind, borrowing, direct_kind
from pycudnn._arrays.kind import Kind
from pycudnn._cache import Cache
from pycudnn._calls.binding import Argument
from pycudnn._calls.call import Call, ScratchShortage
from pycudnn.errors import ArgumentError, ArgumentTypeError, NotSupportedError
from pycudnn.options import Options

_log = logging.getLogger("pycudnn")
_OPTIONAL_INPUTS = ("bias", "ddx", "ddw", "ddb")


class Site(NamedTuple):
    """What a miss is told about the call."""

    names: Sequence[str]
    arguments: Mapping[str, Argument]
    kind: Kind
    has_alpha: bool
    has_beta: bool
    stream: int | None
    options: Options
    # Only to be looked at: a `Call` outlives them.
    arrays: Sequence[Any]


@dataclass(frozen=True, slots=True)
class Signature:
    """The arrays that a function or plan takes, and how its calls are bound."""

    # Inputs, then outputs. An optional input or an output may be None.
    names: tuple[str, ...]
    # What the caller knows each as.
    labels: tuple[str, ...]
    outputs: int
    bind: Callable[[Any, Site], Call]
    calls: Cache[Call]
    # Whether a request can be a key as it is. A user's own arguments cannot; see `_snapshot`.
    keyed: bool


def signature(
    inputs: Sequence[str],
    outputs: Sequence[str],
    bind: Callable[[Any, Site], Call],
    calls: Cache[Call],
    keyed: bool = False,
) -> Signature:
    labels = ("out",) if len(outputs) == 1 else tuple(f"out[{index}]" for index in range(len(outputs)))
    return Signature((*inputs, *outputs), (*inputs, *labels), len(outputs), bind, calls, keyed)


def invoke(
    function: Signature,
    request: Any,
    arrays: list[Any],
    alpha: Any,
    beta: Any,
    stream: Any,
    options: Options,
    workspace: Any = None,
    kind: Kind | None = None,
) -> list[Any]:
    """Runs a call. Returns `arrays`, with the outputs that were allocated in their places."""
    if type(alpha) is not float or type(beta) is not float:
        alpha, beta = _checks.real("alpha", alpha), _checks.real("beta", beta)
    if stream is not None:
        stream = _checks.stream(stream)
    key = [request if function.keyed else _snapshot(request), options._key, beta != 0.0, alpha != 1.0]
    kind = kind or KINDS.get(type(arrays[0]))
    if kind is None or (addresses := kind.survey(arrays, key)) is None:
        return _invoke_any(function, request, arrays, alpha, beta, stream, options, workspace)
    call = function.calls.get(frozen := tuple(key))
    if call is None:
        bind = partial(_bind, function, request, arrays, kind, alpha, beta, stream, options)
        call = function.calls.get_or_build(frozen, bind)
    try:
        call.run(arrays, addresses, alpha, beta, stream, options, workspace)
    except ScratchShortage as shortage:
        if not call.yielding_workspace_bytes:
            raise
        _log.warning("trying an algorithm that needs less memory, since %s", shortage)
        frugal = replace(options, workspace_limit=call.yielding_workspace_bytes // 2, search="heuristic")
        try:
            return invoke(function, request, arrays, alpha, beta, stream, frugal, workspace, kind)
        except NotSupportedError:
            raise shortage from None
    return arrays


def _snapshot(value: Any) -> Any:
    """A key for the arguments that are not arrays. Unlike a tuple, it takes lists and tells 1 from 1.0 and True."""
    try:
        return pickle.dumps(value)
    except (pickle.PicklingError, TypeError, AttributeError, ValueError):
        # What is left is a sequence of an odd type, or a bad argument that binding will refuse.
        return tuple(map(_snapshot, value)) if _checks.is_sequence(value) else object()


def _bind(
    function: Signature,
    request: Any,
    arrays: list[Any],
    kind: Kind,
    alpha: float,
    beta: float,
    stream: int | None,
    options: Options,
) -> Call:
    arguments = {
        name: Argument.of(label, array, kind)
        for name, label, array in zip(function.names, function.labels, arrays, strict=True)
        if array is not None
    }
    _require_inputs(function, arrays)
    site = Site(function.names, arguments, kind, alpha != 1.0, beta != 0.0, stream, options, arrays)
    return function.bind(request, site)


def _require_inputs(function: Signature, arrays: list[Any]) -> None:
    for name, array in zip(function.names[: -function.outputs], arrays, strict=False):
        if array is None and name not in _OPTIONAL_INPUTS:
            raise ArgumentTypeError(f"{name}=None must be an array")


def _invoke_any(
    function: Signature,
    request: Any,
    arrays: list[Any],
    alpha: float,
    beta: float,
    stream: int | None,
    options: Options,
    workspace: Any,
) -> list[Any]:
    """For types not seen before, protocols, and mixtures of libraries."""
    _require_inputs(function, arrays)
    present = {label: array for label, array in zip(function.labels, arrays, strict=True) if array is not None}
    kinds = set(map(direct_kind, present.values()))
    if len(kinds) == 1 and None not in kinds:
        return invoke(function, request, arrays, alpha, beta, stream, options, workspace, *kinds)

    with borrowing(present, stream) as (borrowed, stream):
        first = next(iter(borrowed.values()))
        loans = [borrowed.get(label) for label in function.labels]
        results = invoke(function, request, loans, alpha, beta, stream, options, workspace, borrowed_kind(first.home))
    return [
        given if given is not None or result is None else first.home.finish(result)
        for given, result in zip(arrays, results, strict=True)
    ]


def require_outputs_for_beta(outputs: Sequence[str], site: Site) -> None:
    for name in outputs:
        if site.has_beta and name not in site.arguments:
            raise ArgumentError(f"a nonzero beta needs an out for {name} to add to")
