"""In training, other cores compile the kernels that come next, from when a layer's forward kernel starts to compile."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice

from pycudnn._engine.operation import Operation
from pycudnn._engine.search.result import attempt
from pycudnn._gpu.device import CompilingDevice, Device
from pycudnn.options import Options

_SURELY_COMPILING_S = 0.05


class _Compiler(threading.Thread):
    """Puts one kernel into the disk cache. It never calls the driver."""


@contextmanager
def compiling_ahead(operation: Operation, options: Options, device: Device) -> Iterator[None]:
    """Starts the threads if the body takes so long that it must be compiling. They may outlast it."""

    def start() -> None:
        compiler = CompilingDevice(device.limits)
        other_cores = max(len(os.sched_getaffinity(0)) - 1, 2)
        for candidate in islice(operation.likely_next(options, compiler), other_cores):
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
