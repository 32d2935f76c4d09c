"""Provides bounded, named caches, which can all be inspected and cleared together."""

import heapq
import itertools
import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

Value = TypeVar("Value")

NAMED_CACHES: dict[str, "Cache[Any]"] = {}

_clock = itertools.count()


@dataclass(slots=True)
class _Slot(Generic[Value]):
    value: Value
    last_use: int


class Cache(Generic[Value]):
    """A cache holds at most `limit` values, and evicts the one that was used least recently. A hit takes no lock.

    `last_use` is for values that are used without a look-up. It reads their own clock, which never repeats a time.
    """

    def __init__(self, limit: int, name: str | None = None, last_use: Callable[[Value], int] | None = None) -> None:
        self.limit = limit
        self._last_use = last_use
        self._slots: dict[Hashable, _Slot[Value]] = {}
        # A heap of the keys, by their last use as it was when they were pushed.
        self._queue: list[tuple[int, Hashable]] = []
        self._lock = threading.Lock()
        self._building: dict[Hashable, threading.Lock] = {}
        if name is not None:
            NAMED_CACHES[name] = self

    def __len__(self) -> int:
        return len(self._slots)

    def items(self) -> list[tuple[Hashable, Value]]:
        with self._lock:
            return [(key, slot.value) for key, slot in self._slots.items()]

    def get(self, key: Hashable) -> Value | None:
        if (slot := self._slots.get(key)) is None:
            return None
        slot.last_use = next(_clock)
        return slot.value

    def get_or_build(self, key: Hashable, build: Callable[[], Value]) -> Value:
        """Returns the value, and builds it on a miss.

        Threads that miss on one key wait for the first, so all of them get the same value.
        """
        if (value := self.get(key)) is not None:
            return value
        with self._lock:
            turn = self._building.setdefault(key, threading.Lock())
        try:
            with turn:
                if (value := self.get(key)) is None:
                    value = build()
                    self.put(key, value)
                return value
        finally:
            with self._lock:
                self._building.pop(key, None)

    def put(self, key: Hashable, value: Value) -> None:
        with self._lock:
            evicted = self._slots.get(key)
            self._slots[key] = _Slot(value, next(_clock))
            if evicted is None:
                heapq.heappush(self._queue, (self._last_use_of(key), key))
            if len(self._slots) > self.limit:
                evicted = self._slots.pop(self._least_recent())
        del evicted  # Its finalisers may call CUDA, so they run outside the lock.

    def clear(self) -> None:
        with self._lock:
            evicted = list(self._slots.values())
            self._queue.clear()
            self._slots.clear()
        del evicted

    def _last_use_of(self, key: Hashable) -> int:
        slot = self._slots[key]
        return slot.last_use if self._last_use is None else self._last_use(slot.value)

    def _least_recent(self) -> Hashable:
        """Takes its key off the queue."""
        # Bounded, since other threads may keep using every entry.
        for _ in range(len(self._queue)):
            queued, key = self._queue[0]
            if (last_use := self._last_use_of(key)) == queued:
                break
            heapq.heapreplace(self._queue, (last_use, key))
        return heapq.heappop(self._queue)[1]
