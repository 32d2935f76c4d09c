"""Registers an operator's kernel, in C where that was built and else in Python.

A kernel stays registered for good, since torch would free it even under a thread that is running it. While its
operator is off, it passes every call on to torch's own kernel.
"""

import threading
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from pycudnn._core import torch_private as private
from pycudnn.errors import UnavailableError
from pycudnn.torch._override import native
from pycudnn.torch._override.operator import Operator
from pycudnn.torch._state import STATE, Flags

_lock = threading.RLock()
# For each operator that is registered, what would take its kernel out again.
_registered: dict[Operator, ExitStack] = {}
_originals: dict[str, Callable[..., Any]] = {}


def register(operator: Operator, key_prefix: str = "") -> UnavailableError | None:
    """Returns why C cannot be the kernel, if it cannot. With a prefix to its dispatch key, Python always is."""
    with _lock, ExitStack() as undo, warnings.catch_warnings():
        if operator in _registered:
            return None
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        device_key, obstacle = STATE.device_type.upper(), None
        key = key_prefix + device_key
        theirs = partial(torch.library.get_kernel(operator.name, key).call_boxed, private.key_set(device_key, key))
        try:
            if not key_prefix:
                _originals[operator.name] = theirs
                native.register(operator, theirs, undo)
        except UnavailableError as error:
            obstacle = error
        if key_prefix or obstacle:
            library = torch.library.Library(operator.space, "IMPL")
            undo.callback(private.destroy_library, library)
            library.impl(operator.short_name, _in_python(operator, theirs), key)
        _registered[operator] = undo.pop_all()
        return obstacle


def is_registered(operator: Operator) -> bool:
    return operator in _registered


def original(name: str) -> Callable[..., Any]:
    """Returns the kernel whose place that of a registered operator has taken."""
    return _originals[name]


def announce() -> None:
    """Tells the kernels that the settings have changed."""
    with _lock:
        native.announce(STATE.settings)


def unregister() -> None:
    """Takes every kernel out of the dispatcher, for a test or a benchmark. No other thread may be using torch."""
    with _lock:
        while _registered:
            _registered.popitem()[1].close()


def _in_python(operator: Operator, theirs: Callable[..., Any]) -> Callable[..., Any]:
    @private.never_compiled
    def kernel(*arguments: Any) -> Any:
        settings = STATE.settings
        result = operator.kernel(settings, Flags.now(), *arguments).result if operator.is_on(settings) else None
        return theirs(*arguments) if result is None else result

    return kernel
