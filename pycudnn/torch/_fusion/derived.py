"""Keeps what was computed from some weights, until one of them is written to or freed.

A tensor's version misses a write through `.data`, and tensors that were made in inference mode have none. So their
memory is marked as copy-on-write instead. With a single owner that copies nothing, and any write clears the mark.
"""

import threading
import warnings
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from pycudnn._core import torch_private as private
from pycudnn.torch._override import Tensor

Value = TypeVar("Value")


@dataclass(slots=True)
class _Entry:
    value: Any
    is_current: bool = True


_lock = threading.RLock()
_entries: dict[Hashable, _Entry] = {}
# The keys of the entries that were computed from each storage.
_keys: weakref.WeakKeyDictionary[Any, set[Hashable]] = weakref.WeakKeyDictionary()


def derived(name: Hashable, tensors: Sequence[Tensor], compute: Callable[[Value | None], Value]) -> Value:
    """Returns the value of this name for these tensors. The name must fix their shapes, strides and dtypes.

    `compute` is given the outdated value, if there is one. Its result must not keep the tensors alive.
    """
    key = name, *map(private.storage_address, tensors), *map(torch.Tensor.storage_offset, tensors)
    # Another thread may be marking the tensors. It outdates their entries first, so the marks are read first.
    if all(map(private.is_copy_on_write, tensors)) and (entry := _entries.get(key)) and entry.is_current:
        return entry.value  # type: ignore[no-any-return]
    with _lock:
        for tensor in tensors:
            _watch(tensor, key)
        if not ((entry := _entries.get(key)) and entry.is_current):
            entry = _entries[key] = _Entry(compute(entry.value if entry else None))
        return entry.value  # type: ignore[no-any-return]


def _watch(tensor: Tensor, key: Hashable) -> None:
    storage = tensor.untyped_storage()
    if (keys := _keys.get(storage)) is None:
        keys = _keys[storage] = set()
        weakref.finalize(storage, _forget, keys).atexit = False
    keys.add(key)
    if private.is_copy_on_write(tensor):
        return
    for entry in filter(None, map(_entries.get, keys)):
        entry.is_current = False
    if not _mark(tensor, storage):
        warnings.warn(
            "a fused model folds its weights at every call, since their memory may change unnoticed: it is mapped, or "
            "shared with another process, a NumPy array or a checkpoint. Load them without assign=True, or use a "
            "copy.deepcopy of the model",
            RuntimeWarning,
            stacklevel=1,
        )


def _mark(tensor: Tensor, storage: Any) -> bool:
    """Returns whether it could be marked, so that every write will clear the mark."""
    # `numpy()` fixes the storage's size for good, and its array holds another tensor for as long as it lives.
    if not storage.resizable() and private.tensors_in(storage) > 1:
        return False
    try:
        private.lazy_clone(tensor)
    except RuntimeError:
        return False
    return True


def _forget(keys: set[Hashable]) -> None:
    for key in keys:
        _entries.pop(key, None)
