"""The library handles of one device, each made when it is first needed and then kept.

Some of cuDNN's engines fork streams that belong to the handle. Those stay part of a capture until it ends, so a
handle that has served a capture must serve no other stream meanwhile.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TypeVar, cast

from pycudnn._gpu import cublas as _cublas
from pycudnn.cudnn import Handle
from pycudnn.cudnn._resource import Resource

# A cuDNN handle holds about 10 MB of device memory.
MOST_CAPTURING_STREAMS = 16

Made = TypeVar("Made", bound=Resource)


class Handles:
    def __init__(self, creating: Callable[[], AbstractContextManager[None]] = nullcontext) -> None:
        self._creating = creating
        self._lock = threading.Lock()
        self._by_purpose: dict[str, Resource] = {}
        self._by_stream: dict[int, Handle] = {}
        self._spares: list[Handle] = []

    @property
    def eager(self) -> Handle:
        """Runs the calls of every stream that is not being captured."""
        return self._only("eager", Handle)

    @property
    def planning(self) -> Handle:
        return self._only("planning", Handle)

    @property
    def cublas(self) -> Resource:
        return self._only("cuBLASLt", _cublas.new_handle)

    def capturing(self, stream: int) -> Handle:
        """The stream's own. Once there are enough, it is taken from the stream that was captured longest ago."""
        with self._lock:
            handle = self._by_stream.pop(stream, None)
            if handle is None and len(self._by_stream) == MOST_CAPTURING_STREAMS:
                handle = self._by_stream.pop(next(iter(self._by_stream)))
            return self._by_stream.setdefault(stream, handle or self._new(Handle))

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
