"""Bounded, named caches, so that all of them can be inspected and cleared together."""

import threading
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

Value = TypeVar("Value")

NAMED_CACHES: dict[str, "Cache[Any]"] = {}


class Cache(Generic[Value]):
    """Evicts the oldest entry when full. A hit keeps no statistics, so it costs one dict look-up."""

    def __init__(self, limit: int, name: str | None = None) -> None:
        self.limit = limit
        self._entries: dict[Hashable, Value] = {}
        self._lock = threading.Lock()
        self._building: dict[Hashable, threading.Lock] = {}
        self.get = self._entries.get
        if name is not None:
            NAMED_CACHES[name] = self

    def __len__(self) -> int:
        return len(self._entries)

    def get_or_build(self, key: Hashable, build: Callable[[], Value]) -> Value:
        """Threads that miss on one key wait for the first, so all of them get the same value."""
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
            evicted = self._entries.get(key)
            self._entries[key] = value
            if len(self._entries) > self.limit:
                evicted = self._entries.pop(next(iter(self._entries)))
        del evicted  # Its finalisers may call CUDA, so they run outside the lock.

    def clear(self) -> None:
        with self._lock:
            evicted = list(self._entries.values())
            self._entries.clear()
        del evicted
