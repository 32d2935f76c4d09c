"""Keeps what was computed from some weights, until one of them is written to or freed.

A tensor's version misses a write through `.data`, and tensors that were made in inference mode have none. So their
memory is marked as copy-on-write instead. With a single owner that copies nothing, and any write by torch clears the
mark. So does taking the memory's address, but a CUDA graph or another library may keep that address and write later.
The mark therefore suffices only for exclusive memory, whose address nobody else has. Other memory has a checksum too.
"""

import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch

from pycudnn._core import torch_private as private
from pycudnn.torch._fusion.checksum import Checksum
from pycudnn.torch._override import Tensor

Value = TypeVar("Value")


@dataclass(slots=True)
class _Entry:
    # It is None if all the tensors are exclusive.
    checksum: Checksum | None
    value: Any
    is_current: bool = True


@dataclass(slots=True)
class _Storage:
    # The keys of the entries that were computed from it.
    keys: set[Hashable] = field(default_factory=set)
    is_exclusive: bool = False
    # Memory cannot be marked if it is mapped, shared with another process or borrowed from another library.
    can_be_marked: bool = True

    def outdate(self) -> None:
        for entry in filter(None, map(_entries.get, self.keys)):
            entry.is_current = False

    def forget(self) -> None:
        for key in self.keys:
            _entries.pop(key, None)


_lock = threading.RLock()
_entries: dict[Hashable, _Entry] = {}
_storages = weakref.WeakKeyDictionary[Any, _Storage]()


def derived(name: Hashable, tensors: Sequence[Tensor], compute: Callable[[Value | None], Value]) -> Value:
    """Returns the value of this name for these tensors. The name must fix their shapes, strides and dtypes.

    `compute` is given the outdated value, if there is one. Its result must not keep the tensors alive.
    """
    key = name, *map(private.storage_address, tensors), *map(torch.Tensor.storage_offset, tensors)
    # Another thread may be marking the tensors. It outdates their entries first, so the marks are read first.
    entry = _entries.get(key) if all(map(private.is_copy_on_write, tensors)) else None
    if entry and entry.is_current and (not entry.checksum or is_capturing() or entry.checksum.matches(tensors)):
        return entry.value  # type: ignore[no-any-return]
    with _lock:
        storages = [_watch(tensor, key) for tensor in tensors]
        if (entry := _entries.get(key)) and entry.is_current and entry.checksum and not entry.checksum.matches(tensors):
            for storage in storages:
                storage.outdate()
        if not (entry and entry.is_current):
            checksum = None if all(each.is_exclusive for each in storages) else Checksum(tensors)
            entry = _entries[key] = _Entry(checksum, compute(entry.value if entry else None))
        return entry.value  # type: ignore[no-any-return]


def is_exclusive(tensor: Tensor) -> bool:
    return _storage_of(tensor).is_exclusive and bool(private.is_copy_on_write(tensor))


def make_exclusive(tensors: Iterable[Tensor]) -> None:
    """Takes tensors that may have been written to, and whose addresses nobody has."""
    with _lock:
        for tensor in tensors:
            storage = _storage_of(tensor)
            _mark(tensor, storage)
            storage.is_exclusive = storage.can_be_marked


def is_capturing() -> bool:
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def _watch(tensor: Tensor, key: Hashable) -> _Storage:
    storage = _storage_of(tensor)
    storage.keys.add(key)
    if storage.can_be_marked and not private.is_copy_on_write(tensor):
        storage.is_exclusive = False
        _mark(tensor, storage)
    return storage


def _storage_of(tensor: Tensor) -> _Storage:
    with _lock:
        if (storage := _storages.get(memory := tensor.untyped_storage())) is None:
            storage = _storages[memory] = _Storage()
            weakref.finalize(memory, storage.forget).atexit = False
        return storage


def _mark(tensor: Tensor, storage: _Storage) -> None:
    storage.outdate()
    try:
        private.lazy_clone(tensor)
    except RuntimeError:
        storage.can_be_marked = False
