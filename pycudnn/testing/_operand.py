"""An `Operand` is an array of a backend between guard bands, which can tell what has been done to it."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from pycudnn.testing._backends import Backend
from pycudnn.testing._storage import Storage


class Operand:
    """Holds one array of a case. Without `rng` it is an output, and starts as NaN."""

    def __init__(self, backend: Backend, storage: Storage, dtype: str, rng: np.random.Generator | None) -> None:
        self._backend, self._storage = backend, storage
        numbers = storage._buffer(rng)
        self.values = storage._within(numbers)
        self._bits_before = _bits(numbers, dtype)
        self._buffer = backend.upload(self._bits_before, dtype)
        self.array = backend.view(self._buffer, storage)
        self._form_before = self._form()

    def _form(self) -> dict[str, Any]:
        array, backend = self.array, self._backend
        return {
            "dtype": array.dtype,
            "shape": tuple(array.shape),
            "strides": backend.strides(array),
            "byte offset": backend.address(array) - backend.address(self._buffer),
        }

    def change(self, may_be_written: bool) -> str:
        for what, now in self._form().items():
            if now != self._form_before[what]:
                return f"its {what} changed from {self._form_before[what]} to {now}"
        changed = self._backend.download_bytes(self._buffer).view(self._bits_before.dtype) != self._bits_before
        if self._storage._within(changed).any() and not may_be_written:
            return "its values changed"
        self._storage._within(changed)[...] = False
        return "memory beside its elements changed" if changed.any() else ""


def _bits(numbers: NDArray[np.float32], dtype: str) -> NDArray[Any]:
    """Returns the values as integers, which NumPy has for bfloat16 too, and in which one NaN differs from another."""
    if dtype == "bfloat16":
        return (numbers.view(np.int32) >> 16).astype(np.int16)
    return numbers.astype(dtype).view(f"i{np.dtype(dtype).itemsize}")
