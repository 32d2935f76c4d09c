"""Leaves to torch's own kernel the calls that pycudnn cannot compute, or not just now."""

import logging
from collections.abc import Hashable
from typing import Any, Literal

import torch

from pycudnn._core.cache import Cache
from pycudnn._engine import tiering
from pycudnn._engine.calls.call import Call, DeferredCall
from pycudnn._engine.calls.dispatch import Function
from pycudnn._engine.tiering import Upgrade
from pycudnn.errors import CaptureError, OutOfMemoryError
from pycudnn.options import Options
from pycudnn.torch._override import Outcome, Tensor
from pycudnn.torch._state import Settings

# C gets no entry for a deferred call, so that Python sees when it is due or captured.
DEFERRED = Outcome(repeats=False, is_deferred=True)

_log = logging.getLogger("pycudnn")
_sizes = Cache[Upgrade | Literal[False]](4096, "sizes left to torch")


class _LeftToTorch(Exception):
    pass


class Refusal(Call):
    """It is cached like any call, so that the reason is worked out once."""

    def __init__(self, reason: object) -> None:
        _log.info("torch computes calls like this one, since %s", reason)

    def run(self, *_: Any, **__: Any) -> None:
        raise _LeftToTorch


def may_defer(settings: Settings, options: Options) -> bool:
    """Returns whether torch's kernel may be a call's fallback. It would ignore any options given to `enable`."""
    return settings.is_enabled and settings.options is None and not options.deterministic


def upgrade_at_new_size(layer: Hashable, x: Tensor) -> Upgrade | None:
    """Returns what a size waits for if its layer has had many, and None if it is to be bound at once.

    This is for calls that torch computes in less time than binding them takes, so it comes before all other work.
    """
    if (upgrade := _sizes.get(key := (layer, x.shape))) is None:
        _sizes.put(key, upgrade := tiering.has_many_sizes(layer) and Upgrade(None))
    return upgrade or None


def is_waiting(upgrade: Upgrade | None, x: Tensor) -> bool:
    return not (upgrade is None or upgrade.is_due() or (x.is_cuda and torch.cuda.is_current_stream_capturing()))


def attempt(
    function: Function,
    settings: Settings,
    options: Options,
    arrays: list[Any],
    layer: Hashable,
    alpha: float = 1.0,
    upgrade: Upgrade | None = None,
) -> Call | Outcome:
    """Returns the call that ran, or else an empty outcome. The function's keywords are (settings, layer).

    torch's kernel would ignore options given to `enable`, so with those it is no fallback for a failure.
    """
    try:
        call = function.invoke(arrays, (settings, layer), alpha, 0.0, None, options, upgrade=upgrade)
    except _LeftToTorch:
        return Outcome()
    except (CaptureError, OutOfMemoryError) as error:
        if settings.options is not None:
            raise
        # If torch runs out of memory too, its error says all.
        level = logging.INFO if isinstance(error, OutOfMemoryError) else logging.WARNING
        _log.log(level, "torch computes this call, since %s", error)
        return Outcome(repeats=False)
    return DEFERRED if type(call) is DeferredCall else call
