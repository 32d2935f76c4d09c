"""Leaves to torch's own kernel the calls that pycudnn cannot compute, or not just now."""

import logging
from collections.abc import Hashable
from typing import Any

from pycudnn._engine import tiering
from pycudnn._engine.calls.arguments import Arguments
from pycudnn._engine.calls.call import Call, DeferredCall
from pycudnn._engine.calls.dispatch import Function
from pycudnn._gpu.gpu import gpu
from pycudnn.errors import CaptureError, OutOfMemoryError
from pycudnn.options import Options
from pycudnn.torch._override import Outcome
from pycudnn.torch._state import Settings

_log = logging.getLogger("pycudnn")


class _LeftToTorch(Exception):
    pass


class Refusal(Call):
    """It is cached like any call, so that the reason is worked out once."""

    def __init__(self, reason: object) -> None:
        _log.info("torch computes calls like this one, since %s", reason)

    def run(self, *_: Any, **__: Any) -> None:
        raise _LeftToTorch


def may_defer(arguments: Arguments) -> bool:
    """Returns whether torch's kernel may be a call's fallback. It would ignore any options given to `enable`."""
    settings: Settings = arguments.keywords[0]
    return settings.is_enabled and settings.options is None and not arguments.options.deterministic


def deferred_at_new_size(arguments: Arguments) -> Call | None:
    """Leaves a layer of many sizes to torch until this size keeps coming. It suits kernels that need no planning."""
    x = arguments.arrays["x"]
    if arguments.upgrade or not may_defer(arguments):
        return None
    absent = tuple(each is None for each in arguments.arrays.values())
    if not tiering.has_many_sizes((arguments.keywords, x.shape[:2], x.dtype, absent)):
        return None
    call = DeferredCall(arguments, gpu(arguments.kind.describe("x", x).device), tiering.Upgrade(None))
    return None if call.is_captured(None) else call


def attempt(
    function: Function, settings: Settings, options: Options, arrays: list[Any], layer: Hashable, alpha: float = 1.0
) -> Call | Outcome:
    """Returns the call that ran, or else an empty outcome. The function's keywords are (settings, layer).

    torch's kernel would ignore options given to `enable`, so with those it is no fallback for a failure.
    """
    try:
        call = function.invoke(arrays, (settings, layer), alpha, 0.0, None, options)
    except _LeftToTorch:
        return Outcome()
    except (CaptureError, OutOfMemoryError) as error:
        if settings.options is not None:
            raise
        # If torch runs out of memory too, its error says all.
        level = logging.INFO if isinstance(error, OutOfMemoryError) else logging.WARNING
        _log.log(level, "torch computes this call, since %s", error)
        return Outcome(repeats=False)
    # C gets no entry for a deferred call, so that Python sees when it is due or captured.
    return Outcome(None, call, repeats=False) if type(call) is DeferredCall else call
