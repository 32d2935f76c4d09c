"""Folds again the weights that a CUDA graph reads, since its replay runs no Python."""

import weakref
from collections.abc import Callable, Mapping

import torch

from pycudnn.torch._override import Tensor


class Refold:
    """Calls `prepare` again with the same views of the same memory, but does not keep that memory alive."""

    def __init__(self, prepare: Callable[[Mapping[int, Tensor]], object], weights: Mapping[int, Tensor]) -> None:
        self._prepare = prepare
        self._storages = {at: weakref.ref(each.untyped_storage()) for at, each in weights.items()}
        self._forms = {
            at: (each.dtype, each.storage_offset(), each.shape, each.stride()) for at, each in weights.items()
        }

    def run(self) -> bool:
        """Returns False, and does nothing, once some of the memory has been freed."""
        weights = {}
        for at, (dtype, *geometry) in self._forms.items():
            if (storage := self._storages[at]()) is None:
                return False
            weights[at] = torch.empty(0, dtype=dtype, device=storage.device).set_(storage, *geometry)
        self._prepare(weights)
        return True
