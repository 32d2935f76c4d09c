"""Device time of work replayed from a CUDA graph, which leaves the host's launch cost out."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from pycudnn._runtime import driver
from pycudnn._runtime.gpu import Gpu


@contextmanager
def replayer(enqueue: Callable[[int], None], gpu: Gpu, stream: int) -> Iterator[Callable[[], float]]:
    """Captures what `enqueue(stream)` launches. The function it yields replays that and returns microseconds.

    Replays go to `stream` and block. The device must be current, and threads must take turns.
    """
    with ExitStack() as stack:

        def owned(resource: Any, destroy: str) -> Any:
            stack.callback(getattr(driver.bindings(), destroy), resource)
            return resource

        start, end = (owned(driver.call("cuEventCreate", 0), "cuEventDestroy") for _ in range(2))
        graph = owned(_capture(enqueue, gpu.capture_stream, start, end), "cuGraphDestroy")
        executable = owned(driver.call("cuGraphInstantiate", graph, 0), "cuGraphExecDestroy")

        def replay() -> float:
            driver.call("cuGraphLaunch", executable, stream)
            driver.call("cuStreamSynchronize", stream)
            return 1000 * float(driver.call("cuEventElapsedTime", start, end))

        yield replay


def _capture(enqueue: Callable[[int], None], stream: int, start: Any, end: Any) -> Any:
    """The events are nodes of the graph, so a slow host cannot come between them and the work."""
    cuda = driver.bindings()
    as_node = cuda.CUevent_record_flags.CU_EVENT_RECORD_EXTERNAL
    # Relaxed mode lets cuDNN load its kernels meanwhile.
    driver.call("cuStreamBeginCapture", stream, cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
    try:
        driver.call("cuEventRecordWithFlags", start, stream, as_node)
        enqueue(stream)
        driver.call("cuEventRecordWithFlags", end, stream, as_node)
    except BaseException:
        status, partial = cuda.cuStreamEndCapture(stream)
        if not status:
            cuda.cuGraphDestroy(partial)
        raise
    return driver.call("cuStreamEndCapture", stream)
