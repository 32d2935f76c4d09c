"""`enable` puts pycudnn's kernels in the place of torch's, in its dispatcher, and `disable` turns them off.

Everything above the device's kernel stays torch's: autocast, autograd, functorch and the compiler.
"""

import atexit
import threading
import warnings
from collections import deque
from contextlib import AbstractContextManager, ExitStack
from typing import Any

from pycudnn._core import checks
from pycudnn._core import torch_private as private
from pycudnn._gpu import native
from pycudnn.errors import ArgumentTypeError, UnavailableError
from pycudnn.options import Options, checked_options
from pycudnn.torch import _norm, _override
from pycudnn.torch._conv import kernels
from pycudnn.torch._conv.second_derivative import DOUBLE_BACKWARD
from pycudnn.torch._state import STATE, Only, Settings

_DISABLED = STATE.settings

_lock = threading.RLock()
# Settings that come back keep their number, and so their calls.
_recent: deque[Settings] = deque(maxlen=16)
_has_warned = False


def enable(
    options: Options | None = None, *, only: Only | None = None, norms: bool | None = None
) -> AbstractContextManager[Any]:
    """From now on, every thread's CUDA convolutions and norms run through pycudnn, forward and backward.

    Without `options`, each call follows torch's benchmark, deterministic and TF32 flags. `only(problem)` is asked
    once for each `pycudnn.Problem`, and where it is false, torch's own kernel runs. `norms` says whether batch, group
    and instance norms are taken too; None means yes, unless `only` is given. In a `with` statement, the state
    before is restored at the end.
    """
    if only is not None and not callable(only):
        raise ArgumentTypeError(f"only={only!r} must be a function that takes a pycudnn.Problem")
    takes_norms = only is None if norms is None else checks.flag("norms", norms)
    settings = Settings(True, None if options is None else checked_options(options), only, takes_norms)
    private.require()
    with _lock:
        if (known := next((each for each in _recent if each.is_like(settings)), None)) is None:
            _recent.append(settings)
        _override.register(DOUBLE_BACKWARD, "Autograd")
        for operator in (
            kernels.CONVOLUTION,
            kernels.CONVOLUTION_BACKWARD,
            *(_norm.aten_operators() if takes_norms else ()),
        ):
            if obstacle := _override.register(operator):
                _warn_once(obstacle)
        restoring = ExitStack()
        restoring.callback(_switch, _switch(known or settings))
    return restoring


def disable() -> None:
    """Gives the convolutions and norms back to torch's kernels."""
    _switch(_DISABLED)


def disabled() -> AbstractContextManager[Any]:
    """Works like `disable`, and restores the state before at the end of a `with` statement."""
    restoring = ExitStack()
    restoring.callback(_switch, _switch(_DISABLED))
    return restoring


def _switch(settings: Settings) -> Settings:
    """Returns the settings before."""
    with _lock:
        before, STATE.settings = STATE.settings, settings
        _override.announce()
        return before


def _warn_once(cause: UnavailableError) -> None:
    global _has_warned
    if not _has_warned:
        _has_warned = True
        remedy = "" if native.library() or native.is_turned_off() else f" {native.REMEDY}"
        message = f"every convolution passes through Python, which can make a model slower, since {cause}.{remedy}"
        warnings.warn(message, RuntimeWarning, stacklevel=3)


# torch removes Python's kernels at exit. Those in C need them only while they are on.
atexit.register(disable)
