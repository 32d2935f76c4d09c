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
from pycudnn.torch._override.operator import Operator, overload_of
from pycudnn.torch._state import STATE, Flags

_lock = threading.RLock()
# For each operator that is registered, this has what would take its kernel out again.
_registered: dict[Operator, ExitStack] = {}
_originals: dict[str, Callable[..., Any]] = {}


def register(operator: Operator, key_prefix: str = "") -> UnavailableError | None:
    """Returns why C cannot be the kernel, if it cannot. With a prefix to its dispatch key, Python always is."""
    if operator in _registered:
        return None
    with _lock, ExitStack() as undo, warnings.catch_warnings():
        if operator in _registered:
            return None
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        device_key, obstacle = STATE.device_type.upper(), None
        key = key_prefix + device_key
        replaced = partial(torch.library.get_kernel(operator.name, key).call_boxed, private.key_set(device_key, key))
        fallback = partial(_run_original, operator.same_as) if operator.same_as else replaced
        try:
            if not key_prefix:
                _originals[operator.name] = replaced
                undo.callback(_originals.pop, operator.name)
                native.register(operator, fallback, undo)
        except UnavailableError as error:
            obstacle = error
        if key_prefix or obstacle:
            library = torch.library.Library(operator.space, "IMPL")
            undo.callback(private.destroy_library, library)
            library.impl(operator.short_name, _python_kernel(operator, fallback), key)
        _registered[operator] = undo.pop_all()
        return obstacle


def default_kernel(operator: Operator) -> Callable[..., Any]:
    """Returns the kernel that one of pycudnn's own operators is defined with, for every device.

    Its first call on a GPU registers the override, which serves that device from then on.
    """

    def kernel(*arguments: Any) -> Any:
        if any(isinstance(each, torch.Tensor) and each.device.type == STATE.device_type for each in arguments):
            register(operator)
        elif operator.same_as:
            STATE.counts["torch"] += operator.is_counted
            return overload_of(operator.same_as)(*arguments)
        return operator.run(STATE.settings, Flags.now(), partial(_run_original, operator.same_as), arguments)[0]

    return kernel


def original(name: str) -> Callable[..., Any]:
    """Returns the kernel that an operator has without pycudnn."""
    return _originals.get(name) or overload_of(name)


def announce() -> None:
    """Tells the kernels that the settings have changed."""
    with _lock:
        native.announce(STATE.settings)


def unregister() -> None:
    """Takes every kernel out of the dispatcher, for a test or a benchmark. No other thread may be using torch."""
    with _lock:
        while _registered:
            _registered.popitem()[1].close()


def _run_original(name: Any, *arguments: Any) -> Any:
    return original(name)(*arguments)


def _python_kernel(operator: Operator, fallback: Callable[..., Any]) -> Callable[..., Any]:
    @private.never_compiled
    def kernel(*arguments: Any) -> Any:
        return operator.run(STATE.settings, Flags.now(), fallback, arguments)[0]

    return kernel
