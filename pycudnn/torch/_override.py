"""`enable` and `disable`: pycudnn's kernels in the place of torch's, in its dispatcher.

Everything above the device's kernel stays torch's: autocast, autograd, functorch and the compiler.
"""

import threading
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch
from torch._C._dynamo import eval_frame

from pycudnn.options import Options, checked_options
from pycudnn.torch import _kernels
from pycudnn.torch._kernels import Tensor
from pycudnn.torch._second_derivative import ATEN, second_derivative
from pycudnn.torch._state import STATE

_lock = threading.Lock()
_registrations = ExitStack()


def enable(options: Options | None = None) -> AbstractContextManager[Any]:
    """From now on, every thread's CUDA convolutions run through pycudnn, forward and backward.

    Without `options`, each call follows torch's benchmark, deterministic and TF32 flags. In a `with` statement,
    the state before is restored at the end.
    """
    restoring = ExitStack()
    restoring.callback(_switch, *_switch(True, None if options is None else checked_options(options)))
    return restoring


def disable() -> None:
    """Gives the convolutions back to torch's kernels."""
    _switch(False, None)


def _switch(is_enabled: bool, options: Options | None) -> tuple[bool, Options | None]:
    """Returns the state before."""
    with _lock:
        before = STATE.is_enabled, STATE.options
        if not is_enabled:
            _registrations.close()
        elif not STATE.is_enabled:
            _registrations.push(_register(STATE.device_type.upper()))
        STATE.is_enabled, STATE.options = is_enabled, options
        return before


def _register(device_key: str) -> ExitStack:
    kernels: list[tuple[str, str, Callable[..., Any]]] = [
        ("convolution", device_key, _kernels.convolution),
        ("convolution_backward", device_key, _kernels.convolution_backward),
        # autograd calls this for the second derivative, and torch's loops over the groups.
        ("_convolution_double_backward", f"Autograd{device_key}", _double_backward),
    ]
    library = torch.library.Library("aten", "IMPL")
    with ExitStack() as undo, warnings.catch_warnings():
        undo.callback(library._destroy)
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for name, key, ours in kernels:
            theirs = torch.library.get_kernel(f"aten::{name}", key)
            keys = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, device_key))
            library.impl(name, _with_fallback(ours, theirs, keys.add(getattr(torch._C.DispatchKey, key))), key)
        return undo.pop_all()


def _with_fallback(ours: Callable[..., Any], theirs: Any, keys: Any) -> Callable[..., Any]:
    def kernel(*arguments: Any) -> Any:
        result = ours(*arguments)
        return theirs.call_boxed(keys, *arguments) if result is None else result

    # Called from the uncompiled parts of a compiled function, these frames would be compiled in their turn.
    # `torch.compiler.disable` would prevent that too, but it costs every call six frames more.
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(kernel.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return kernel


def _double_backward(
    ddx: Tensor | None, ddw: Tensor | None, ddb: Tensor | None, dy: Tensor, w: Tensor, x: Tensor, *rest: Any
) -> tuple[Tensor | None, ...] | None:
    if x.shape[1] == 0:
        return None  # Without input channels, torch's forward pass has a shape of its own.
    return second_derivative(ATEN, (dy, x, w), (ddx, ddw, ddb), rest[:-1], rest[-1])
