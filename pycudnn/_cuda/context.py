"""Keeps track of CUDA contexts, which own code, streams and library handles.

A green context is its device's primary context with fewer multiprocessors and a default stream of its own. So it
counts as the primary context here, and stays current if it is: stream 0 would otherwise mean another stream.
"""

import os
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache

from pycudnn._cuda import driver, streams
from pycudnn.errors import Error, UnavailableError

# Up to this number, a stream is a default stream of whichever context is current.
LAST_DEFAULT_STREAM = 2

# The key has the id too, since a new context may reuse an address. A green context maps to its primary one.
_contexts: dict[tuple[int, int], "Context"] = {}


class Context:
    def __init__(self, address: int) -> None:
        self.address = address
        self._get_current = driver.bindings().cuCtxGetCurrent
        self._releases: deque[Callable[[], object]] = deque()
        with self.pushed():
            self.device = int(driver.call("cuCtxGetDevice"))
        # We retain a primary context. Its owner may destroy any other, so that is only used while it is in use.
        self.is_primary = _retain_if_primary(address, self.device)

    def is_current_for(self, stream: int) -> bool:
        """Returns whether the calling thread is in this context, and the stream belongs to it."""
        if self.is_primary and int(self._get_current()[1]) == self.address:
            return stream <= LAST_DEFAULT_STREAM or _address_of_context(stream) == self.address
        return context_of(0) is self and context_of(stream) is self

    @contextmanager
    def current(self) -> Iterator[None]:
        """Enters the context for work on the caller's streams. Captures are left alone, as under `relaxed`."""
        with relaxed() if self.is_current_for(0) else self.pushed():
            yield

    @contextmanager
    def pushed(self) -> Iterator[None]:
        """Enters the context itself, even from a green one, so that what is made here outlives that."""
        driver.call("cuCtxPushCurrent", self.address)
        try:
            with relaxed():
                yield
        finally:
            driver.call("cuCtxPopCurrent")

    def release_with(self, owner: object, release: Callable[[], object]) -> None:
        """Calls `release` in this context once `owner` has been collected."""
        # At exit the driver may be gone already, and the process frees everything anyway.
        weakref.finalize(owner, self._release, release, os.getpid()).atexit = False

    def _release(self, release: Callable[[], object], process: int) -> None:
        # A forked child inherits the Python object but not the context.
        if os.getpid() != process:
            return
        self._releases.append(release)
        # A failure has nobody to go to. The loop ends when the queue is empty.
        with suppress(Error, IndexError):
            if self.is_primary or self.is_current_for(0):
                with self.pushed():
                    while True:
                        self._releases.popleft()()


@contextmanager
def relaxed() -> Iterator[None]:
    """Lets the thread allocate, free and wait. By default, that invalidates any CUDA graph capture that is going on."""
    modes = driver.bindings().CUstreamCaptureMode
    mode = driver.call("cuThreadExchangeStreamCaptureMode", modes.CU_STREAM_CAPTURE_MODE_RELAXED)
    try:
        yield
    finally:
        driver.call("cuThreadExchangeStreamCaptureMode", mode)


def primary_context(device: int) -> Context:
    return _at(int(driver.call("cuDevicePrimaryCtxRetain", device)))


def context_of(stream: int) -> Context | None:
    """Returns None for a default stream if the thread has no context."""
    if stream > LAST_DEFAULT_STREAM:
        return _at(_address_of_context(stream))
    if not (address := int(driver.call("cuCtxGetCurrent"))):
        return None
    if (key := _key(address)) not in _contexts:
        # To ask the default stream would invalidate the capture of any stream that it waits for.
        with relaxed():
            stream = streams.new_stream()
            try:
                _contexts[key] = _at(_address_of_context(stream))
            finally:
                driver.call("cuStreamDestroy", stream)
    return _contexts[key]


def current_context() -> Context | None:
    """Returns None also without a driver for CUDA 12, which an old cuDNN does not need."""
    try:
        return context_of(0) if driver.version() >= (12, 0) else None
    except UnavailableError:
        return None


@cache
def stream_query() -> str:
    """Names the function that gives a stream's context. From CUDA 12.5, it gives the primary one for a green one."""
    return "cuStreamGetCtx_v2" if driver.version() >= (12, 5) else "cuStreamGetCtx"


def _address_of_context(stream: int) -> int:
    return int(driver.call(stream_query(), stream))


def _retain_if_primary(address: int, device: int) -> bool:
    """Returns whether this is the primary context, and retains it if so. It makes none where there is none yet."""
    *_, is_active = driver.bindings().cuDevicePrimaryCtxGetState(device)
    return bool(is_active) and int(driver.call("cuDevicePrimaryCtxRetain", device)) == address


def _at(address: int) -> Context:
    return _contexts.get(key := _key(address)) or _contexts.setdefault(key, Context(address))


def _key(address: int) -> tuple[int, int]:
    return address, int(driver.call("cuCtxGetId", address))
