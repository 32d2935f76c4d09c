"""Makes the library handles of one context when each is first needed, and then keeps them."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import TypeVar, cast

from pycudnn._cuda import driver, streams
from pycudnn._gpu import cublas as _cublas
from pycudnn.cudnn import Handle
from pycudnn.cudnn._resource import Resource

Made = TypeVar("Made", bound=Resource)


@dataclass
class _CaptureHandle:
    """Holds a handle that serves one capture at a time.

    Some engines fork streams of the handle's own, which stay in a capture until it ends.
    """

    handle: Handle
    # This stream joins the capture too, and so tells when it has ended. The caller's stream may be destroyed by then.
    side_stream: int
    # The number of the capture and the stream that it last served.
    user: tuple[int, int] | None = None


class Handles:
    def __init__(self, creating: Callable[[], AbstractContextManager[None]] = nullcontext) -> None:
        self._creating = creating
        self._lock = threading.Lock()
        self._by_purpose: dict[str, Resource] = {}
        self._for_captures: list[_CaptureHandle] = []
        self._spares: list[Handle] = []

    @property
    def eager(self) -> Handle:
        """Returns the handle for the calls of every stream that is not being captured."""
        return self._only("eager", Handle)

    @property
    def planning(self) -> Handle:
        return self._only("planning", Handle)

    @property
    def cublas(self) -> Resource:
        return self._only("cuBLASLt", _cublas.new_handle)

    def capturing(self, stream: int) -> Handle:
        """Returns a handle that serves no other stream until this stream's capture has ended."""
        user = streams.capture_of(stream).number, int(stream)
        with self._lock:
            entry = next((each for each in self._for_captures if each.user == user), None)
            if entry is None:
                entry = self._idle_for_captures()
                streams.order(stream, entry.side_stream)
                streams.order(entry.side_stream, stream)
                entry.user = user
            return entry.handle

    def _idle_for_captures(self) -> _CaptureHandle:
        for entry in self._for_captures:
            if not driver.call("cuStreamIsCapturing", entry.side_stream):
                return entry
        with self._creating():
            self._for_captures.append(_CaptureHandle(Handle(), streams.new_stream()))
        return self._for_captures[-1]

    @contextmanager
    def spare(self) -> Iterator[Handle]:
        """Lends one that no other thread is using, so that plans can compile side by side."""
        with self._lock:
            handle = self._spares.pop() if self._spares else self._new(Handle)
        try:
            yield handle
        finally:
            self._spares.append(handle)

    def _only(self, purpose: str, create: Callable[[], Made]) -> Made:
        with self._lock:
            if purpose not in self._by_purpose:
                self._by_purpose[purpose] = self._new(create)
            return cast(Made, self._by_purpose[purpose])

    def _new(self, create: Callable[[], Made]) -> Made:
        with self._creating():
            return create()
