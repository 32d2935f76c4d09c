"""In training, other cores compile a layer's backward kernels from when its forward kernel starts to compile."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from pycudnn._cache import Cache
from pycudnn._ops.operation import Operation
from pycudnn._runtime.device import CompilingDevice, Device
from pycudnn._search.result import attempt
from pycudnn.options import Options

_SURELY_COMPILING_S = 0.05

_layers = Cache[bool](1024, "layers seen in training")


class _Compiler(threading.Thread):
    """Puts one kernel into the disk cache. It never calls the driver."""


def is_first_size(operation: Operation, device: Device) -> bool:
    """True once for each layer. Later sizes reuse its kernels, and a thread would be a large part of their cost."""
    if _layers.get(layer := (operation.layer, device)):
        return False
    _layers.put(layer, True)
    return True


@contextmanager
def compiling_backward(operation: Operation, options: Options, device: Device) -> Iterator[None]:
    """Starts the threads if the body takes so long that it must be compiling. They may outlast it; see `wait`."""

    def start() -> None:
        compiler = CompilingDevice(device.limits)
        for candidate in operation.likely_next(options, compiler):
            # Not a daemon, since NVRTC must not be running while the process unloads it.
            _Compiler(target=attempt, args=(candidate, options, compiler), daemon=False).start()

    (timer := threading.Timer(_SURELY_COMPILING_S, start)).start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()


def wait() -> None:
    for thread in threading.enumerate():
        if isinstance(thread, _Compiler) and thread.is_alive():
            thread.join()


# A child would inherit the locks that a compiler holds.
os.register_at_fork(before=wait)
