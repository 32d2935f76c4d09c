"""Makes, queries and orders streams. Each function needs the stream's context to be current."""

import ctypes
from ctypes import byref, c_int, c_uint64, c_void_p
from typing import NamedTuple

from pycudnn._cuda import driver

_NON_BLOCKING, _DISABLE_TIMING, _ACTIVE = 1, 2, 1


class Capture(NamedTuple):
    # No other capture in the process ever has it.
    number: int
    graph: int


def new_stream() -> int:
    """Returns a stream that never waits for the default stream."""
    return int(driver.call("cuStreamCreate", _NON_BLOCKING))


def new_event() -> int:
    return int(driver.call("cuEventCreate", _DISABLE_TIMING))


def capture_of(stream: int) -> Capture:
    """Returns the capture of a stream that is being captured, and raises if that has been invalidated."""
    # The function of cuda-bindings also copies the stream's dependencies, and differs between its versions.
    query = ctypes.CFUNCTYPE(c_int, *[c_void_p] * 6)(driver.address("cuStreamGetCaptureInfo_v2"))
    state, number, graph = c_int(), c_uint64(), c_uint64()
    status = query(stream, byref(state), byref(number), byref(graph), None, None)
    if status or state.value != _ACTIVE:
        invalidated = driver.bindings().CUresult.CUDA_ERROR_STREAM_CAPTURE_INVALIDATED
        raise driver.failure("cuStreamGetCaptureInfo", status or invalidated)
    return Capture(number.value, graph.value)


def order(first: int, then: int) -> None:
    """Makes the stream `then` wait for what is on `first` now."""
    event = new_event()
    try:
        driver.call("cuEventRecord", event, first)
        driver.call("cuStreamWaitEvent", then, event, 0)
    finally:
        driver.call("cuEventDestroy", event)
