"""Times work on the device, without the host's launch cost: the stream sleeps until all of the work is enqueued.

A CUDA graph would do that too. But while one is being captured, no other thread can synchronise the device.
"""

import ctypes
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from ctypes import c_int, c_void_p

from pycudnn._cuda import driver
from pycudnn._gpu.gpu import Gpu

_SHORTEST_SLEEP_US = 200
# Work with more launches than the driver can queue is never enqueued in time, and is timed as the host gives it.
_LONGEST_SLEEP_US = 20_000
_MOST_ATTEMPTS = 3


@contextmanager
def timer(enqueue: Callable[[int], None], gpu: Gpu, after: int) -> Iterator[Callable[[], float]]:
    """Yields a function that runs `enqueue(stream)`, waits for its work, and returns the microseconds that it took.

    The work comes after what is on the stream `after`. The device must be current, and threads must take turns.
    """
    stream, sleep_us = gpu.timing_stream, _SHORTEST_SLEEP_US
    gpu.synchronize(after)
    with gpu.context.pushed(), ExitStack() as stack:
        start, end = (driver.call("cuEventCreate", 0) for _ in range(2))
        for event in (start, end):
            stack.callback(driver.bindings().cuEventDestroy, event)
        # After a failure too, the caller may free what the work uses.
        stack.callback(driver.bindings().cuStreamSynchronize, stream)

        def measure() -> float:
            nonlocal sleep_us
            for _ in range(_MOST_ATTEMPTS):
                began = time.perf_counter()
                _sleep(stream, sleep_us)
                driver.call("cuEventRecord", start, stream)
                enqueue(stream)
                driver.call("cuEventRecord", end, stream)
                was_in_time = driver.bindings().cuEventQuery(start)[0] == driver.NOT_READY
                host_us = 1e6 * (time.perf_counter() - began)
                sleep_us = min(_SHORTEST_SLEEP_US + int(2 * host_us), _LONGEST_SLEEP_US)
                driver.call("cuStreamSynchronize", stream)
                if was_in_time:
                    break
            return 1000 * float(driver.call("cuEventElapsedTime", start, end))

        yield measure


def _sleep(stream: int, microseconds: int) -> None:
    """Makes the stream sleep. It goes through ctypes, since the callbacks of cuda-bindings hold the GIL."""
    launch = ctypes.CFUNCTYPE(c_int, c_void_p, c_void_p, c_void_p)(driver.address("cuLaunchHostFunc"))
    if status := launch(stream, ctypes.cast(ctypes.CDLL(None).usleep, c_void_p), microseconds):
        raise driver.failure("cuLaunchHostFunc", status)
