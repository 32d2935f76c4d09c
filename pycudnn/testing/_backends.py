"""Adapts the array libraries that operands can be handed over in."""

import importlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pycudnn._core import checks
from pycudnn._core.strides import Shape
from pycudnn.errors import UnavailableError
from pycudnn.testing._storage import Storage


class Backend:
    """Adapts NumPy. The other backends follow its interface."""

    def __init__(self, module: Any) -> None:
        self._module = module

    def upload(self, bits: NDArray[Any], dtype: str) -> Any:
        return self._module.array(bits.view(dtype))

    def download(self, array: Any) -> NDArray[Any]:
        return np.asarray(array)

    def download_bytes(self, buffer: Any) -> NDArray[np.uint8]:
        return self.download(buffer).view(np.uint8)

    def view(self, buffer: Any, storage: Storage) -> Any:
        strides = [stride * buffer.itemsize for stride in storage.strides]
        return self._module.lib.stride_tricks.as_strided(buffer[storage._first() :], storage.shape, strides)

    def strides(self, array: Any) -> Shape:
        return tuple(stride // array.itemsize for stride in array.strides)

    def address(self, array: Any) -> int:
        return int(array.ctypes.data)

    def fault(self) -> str:
        """Waits for the work on every stream, and says what broke the device, if anything did."""
        try:
            self._synchronize()
        except RuntimeError as error:
            return str(error)
        return ""

    def _synchronize(self) -> None:
        pass


class _Cupy(Backend):
    def download(self, array: Any) -> NDArray[Any]:
        return np.asarray(array.get())

    def address(self, array: Any) -> int:
        return int(array.data.ptr)

    def _synchronize(self) -> None:
        self._module.cuda.runtime.deviceSynchronize()


class _Torch(Backend):
    """Puts tensors on the GPU, if there is one."""

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self._device = "cuda" if module.cuda.is_available() else "cpu"

    def upload(self, bits: NDArray[Any], dtype: str) -> Any:
        return self._module.from_numpy(bits).view(getattr(self._module, dtype)).to(self._device, copy=True)

    def download(self, array: Any) -> NDArray[Any]:
        return np.asarray(array.detach().cpu().double())

    def download_bytes(self, buffer: Any) -> NDArray[np.uint8]:
        return np.asarray(buffer.detach().cpu().view(self._module.uint8))

    def view(self, buffer: Any, storage: Storage) -> Any:
        return buffer.as_strided(storage.shape, storage.strides, storage._first())

    def strides(self, array: Any) -> Shape:
        return tuple(array.stride())

    def address(self, array: Any) -> int:
        return int(array.data_ptr())

    def _synchronize(self) -> None:
        if self._device == "cuda":
            self._module.cuda.synchronize()


BACKENDS = {"numpy": Backend, "torch": _Torch, "cupy": _Cupy}


def backend_named(name: str) -> Backend:
    checks.choice("backend", name, BACKENDS)
    try:
        module = importlib.import_module(name)
    except ImportError as error:
        raise UnavailableError(f"backend={name!r} cannot be imported: {error}") from error
    return BACKENDS[name](module)
