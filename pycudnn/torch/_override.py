"""`enable` and `disable`: pycudnn's kernels in the place of torch's, in its dispatcher.

Everything above the device's kernel stays torch's: autocast, autograd, functorch and the compiler.
"""

import atexit
import sys
import threading
import traceback
import warnings
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any

import torch

from pycudnn import _torch_private as private
from pycudnn._launch import native
from pycudnn.errors import ArgumentTypeError, UnavailableError
from pycudnn.options import Options, checked_options
from pycudnn.torch import _kernels, _native
from pycudnn.torch._kernels import Kernel, Outcome
from pycudnn.torch._second_derivative import ATEN, second_derivative
from pycudnn.torch._state import STATE, Flags, Only, Settings

_DISABLED = STATE.settings

_lock = threading.RLock()
# What takes our kernels out of the dispatcher again, while they are in it.
_registration: ExitStack | None = None
# Settings that come back keep their number, and so their calls.
_recent: deque[Settings] = deque(maxlen=16)
_has_warned = False


def enable(options: Options | None = None, *, only: Only | None = None) -> AbstractContextManager[Any]:
    """From now on, every thread's CUDA convolutions run through pycudnn, forward and backward.

    Without `options`, each call follows torch's benchmark, deterministic and TF32 flags. `only(problem)` is asked
    once for each `pycudnn.Problem`, and where it is false, torch's own kernel runs. In a `with` statement, the
    state before is restored at the end.
    """
    if only is not None and not callable(only):
        raise ArgumentTypeError(f"only={only!r} must be a function that takes a pycudnn.Problem")
    settings = Settings(True, None if options is None else checked_options(options), only)
    private.require()
    with _lock:
        if (known := next((each for each in _recent if each.is_like(settings)), None)) is None:
            _recent.append(settings)
        restoring = ExitStack()
        restoring.callback(_switch, _switch(known or settings))
    return restoring


def disable() -> None:
    """Gives the convolutions back to torch's kernels."""
    _switch(_DISABLED)


def unregister() -> None:
    """Disables, and leaves nothing of ours in the dispatcher. No other thread may be convolving."""
    global _registration
    with _lock:
        STATE.settings = _DISABLED
        if _registration is not None:
            _registration.close()
        _registration = None


def _switch(settings: Settings) -> Settings:
    """Returns the settings before."""
    global _registration
    with _lock:
        if settings.is_enabled and _registration is None:
            _registration = _register(STATE.device_type.upper())
        before, STATE.settings = STATE.settings, settings
        _native.announce(settings)
        if not settings.is_enabled and _is_no_kernel_running():
            unregister()
        return before


def _is_no_kernel_running() -> bool:
    """torch frees a kernel that is removed, even under a thread that is in it. So where there is another thread,
    ours stay and pass every call on.
    """
    if len(sys._current_frames()) > 1:
        return False
    return not any(frame.f_globals is vars(_kernels) for frame, _ in traceback.walk_stack(sys._getframe()))


def _register(device_key: str) -> ExitStack:
    def theirs(name: str, key: str) -> Callable[..., Any]:
        return partial(torch.library.get_kernel(f"aten::{name}", key).call_boxed, private.key_set(device_key, key))

    kernels = {name: (getattr(_kernels, name), theirs(name, device_key)) for name in _native.SCHEMAS}
    # autograd calls this for the second derivative, and torch's loops over the groups.
    double_backward = "_convolution_double_backward", f"Autograd{device_key}"
    library = torch.library.Library("aten", "IMPL")
    with ExitStack() as undo, warnings.catch_warnings():
        undo.callback(private.destroy_library, library)
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        library.impl(double_backward[0], _in_python(_double_backward, theirs(*double_backward)), double_backward[1])
        try:
            _native.register(kernels, undo)
        except UnavailableError as error:
            _warn_once(error)
            for name, pair in kernels.items():
                library.impl(name, _in_python(*pair), device_key)
        return undo.pop_all()


def _warn_once(cause: UnavailableError) -> None:
    global _has_warned
    if not _has_warned:
        _has_warned = True
        remedy = "" if native.library() or native.is_turned_off() else f" {native.REMEDY}"
        message = f"every convolution passes through Python, which can make a model slower, since {cause}.{remedy}"
        warnings.warn(message, RuntimeWarning, stacklevel=5)


def _in_python(ours: Kernel, theirs: Callable[..., Any]) -> Callable[..., Any]:
    @private.never_compiled
    def kernel(*arguments: Any) -> Any:
        settings = STATE.settings
        result = ours(settings, Flags.now(), *arguments).result if settings.is_enabled else None
        return theirs(*arguments) if result is None else result

    return kernel


def _double_backward(_settings: Settings, _flags: Flags, *arguments: Any) -> Outcome:
    ddx, ddw, ddb, dy, w, x, *geometry, need = arguments
    if x.shape[1] == 0:
        return Outcome()  # Without input channels, torch's forward pass has a shape of its own.
    return Outcome(second_derivative(ATEN, (dy, x, w), (ddx, ddw, ddb), geometry, need))


# torch removes Python's kernels at exit, and those in C cannot do without them.
atexit.register(disable)
