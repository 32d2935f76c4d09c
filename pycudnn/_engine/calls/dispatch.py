"""Finds the cached call for some arrays, or binds one, and runs it. Every function and plan goes through here."""

import logging
import operator
import pickle
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, SupportsIndex

from pycudnn._arrays.intake import KINDS, borrowed_kind, borrowing, direct_kind
from pycudnn._arrays.kind import Kind
from pycudnn._core import checks
from pycudnn._core.cache import Cache
from pycudnn._engine.calls.arguments import Arguments
from pycudnn._engine.calls.binding import CALLS
from pycudnn._engine.calls.call import Call, OtherContext, ScratchShortage
from pycudnn._engine.tiering import Upgrade
from pycudnn._gpu.gpu import Gpu
from pycudnn.errors import ArgumentTypeError, Error, NotSupportedError
from pycudnn.options import Options

_log = logging.getLogger("pycudnn")


class Function:
    """Says which arrays a function or plan takes, and how its calls are bound.

    `keyed` says that its keywords can be a key as they are. A user's own cannot; see `_snapshot`. `indices` names
    the arrays that hold integers.
    """

    def __init__(
        self,
        inputs: Sequence[str],
        outputs: Sequence[str],
        bind: Callable[[Arguments], Call],
        optional: Sequence[str] = (),
        calls: Cache[Call] = CALLS,
        keyed: bool = False,
        indices: Sequence[str] = (),
    ) -> None:
        labels = ("out",) if len(outputs) == 1 else tuple(f"out[{index}]" for index in range(len(outputs)))
        self._labels = dict(zip((*inputs, *optional, *outputs), (*inputs, *optional, *labels), strict=True))
        self._required, self._bind, self._calls, self._keyed = inputs, bind, calls, keyed
        self._indices = indices

    def invoke(
        self,
        arrays: list[Any],
        keywords: Any,
        alpha: Any,
        beta: Any,
        stream: Any,
        options: Options,
        workspace: Any = None,
        kind: Kind | None = None,
        gpu: Gpu | None = None,
        upgrade: Upgrade | None = None,
    ) -> Call:
        """Puts the outputs that it allocates in their places in `arrays`, and returns the call that ran.

        `gpu` joins the key only once a call has turned out to be for another context, so most keys are spared it.
        `upgrade` is what the caller has waited for, if it has computed such calls itself so far.
        """
        if type(alpha) is not float or type(beta) is not float:
            alpha, beta = checks.real("alpha", alpha), checks.real("beta", beta)
        if stream is not None:
            stream = checks.stream(stream)
        key: list[Any] = [keywords if self._keyed else _snapshot(keywords), options._key, beta != 0.0, alpha != 1.0]
        if gpu is not None:
            key[0] = key[0], gpu
        kind = kind or KINDS.get(type(arrays[0]))
        if kind is None or (addresses := kind.read(arrays, key)) is None:
            return self._invoke_any(arrays, keywords, alpha, beta, stream, options, workspace)
        call = self._calls.get(frozen := tuple(key))
        if call is None or (call.upgrade is not None and (call.upgrade.is_due() or call.is_captured(stream))):
            upgrade = call.upgrade if call else upgrade
            # A full cache may have evicted the call.
            is_warm = upgrade is not None or len(self._calls) >= self._calls.limit
            given = self._named(arrays), self._labels, kind, keywords, alpha, beta, stream, options
            arguments = Arguments(*given, self._indices, (frozen[:4], frozen[4:]), is_warm, upgrade)
            if call is None:
                call = self._calls.get_or_build(frozen, partial(self._bind, arguments))
            else:
                call = self._rebound(frozen, arguments, call)
        try:
            call.run(arrays, addresses, alpha, beta, stream, options, workspace)
            return call
        except OtherContext as other:
            return self.invoke(arrays, keywords, alpha, beta, stream, options, workspace, kind, other.gpu)
        except ScratchShortage as error:
            if call.fallback_limit is None:
                raise
            shortage = str(error)
        # Outside the handler, so that an error of the second try, such as for the result, stands alone.
        frugal = replace(options, workspace_limit=call.fallback_limit, search="heuristic")
        try:
            call = self.invoke(arrays, keywords, alpha, beta, stream, frugal, workspace, kind)
        except NotSupportedError:
            raise ScratchShortage(shortage) from None
        _log.warning("used an algorithm that needs less memory, since %s", shortage)
        return call

    def _rebound(self, key: tuple[Any, ...], arguments: Arguments, fallback: Call) -> Call:
        """Replaces a call that runs a fallback."""
        try:
            self._calls.put(key, call := self._bind(arguments))
        except Error as error:
            _log.warning("the fallback stays in place, since %s", error)
            call, fallback.upgrade = fallback, None
        return call

    def _named(self, arrays: list[Any]) -> dict[str, Any]:
        named = dict(zip(self._labels, arrays, strict=True))
        for name in self._required:
            if named[name] is None:
                raise ArgumentTypeError(f"{name}=None must be an array")
        return named

    def _invoke_any(
        self, arrays: list[Any], keywords: Any, alpha: float, beta: float, stream: Any, options: Options, workspace: Any
    ) -> Call:
        """Handles types not seen before, protocols, and mixtures of libraries."""
        present = {self._labels[name]: array for name, array in self._named(arrays).items() if array is not None}
        kinds = set(map(direct_kind, present.values()))
        if len(kinds) == 1 and None not in kinds:
            return self.invoke(arrays, keywords, alpha, beta, stream, options, workspace, kinds.pop())

        with borrowing(present, stream) as (borrowed, stream):
            home = next(iter(borrowed.values())).home
            loans = [borrowed.get(label) for label in self._labels.values()]
            call = self.invoke(loans, keywords, alpha, beta, stream, options, workspace, borrowed_kind(home))
        for at, result in enumerate(loans):
            if arrays[at] is None and result is not None:
                arrays[at] = home.finish(result)
        return call


def _snapshot(value: Any) -> Any:
    """Returns a key for the arguments that are not arrays. Unlike a tuple, it takes lists and tells 1 from 1.0."""
    try:
        return pickle.dumps(value)
    except (pickle.PicklingError, TypeError, AttributeError, ValueError):
        pass  # It holds something of a class that has no importable name.
    if isinstance(value, str):
        return _snapshot(str.__str__(value))
    if checks.is_sequence(value):
        return tuple(map(_snapshot, value))
    # Binding refuses anything else.
    return operator.index(value) if isinstance(value, SupportsIndex) else object()
