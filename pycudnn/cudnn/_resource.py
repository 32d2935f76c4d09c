"""Ownership of cuDNN's opaque objects."""

import ctypes
import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn, Self

from pycudnn._cuda import driver
from pycudnn._cuda.context import Context
from pycudnn._cuda.holding import hold_with_graph
from pycudnn.errors import ArgumentError, ArgumentTypeError


class Resource:
    """The one owner of a cuDNN object. It takes charge before anything is configured, so nothing can leak."""

    def __init__(self, create: Callable[[Any], object], destroy: Callable[[int], object]) -> None:
        pointer = ctypes.c_void_p()
        create(ctypes.byref(pointer))
        self._address = pointer.value or 0
        self._destroy, self._process = destroy, os.getpid()

    @property
    def _as_parameter_(self) -> ctypes.c_void_p:
        """What ctypes passes for this object. Without `argtypes`, it would cut an int to 32 bits."""
        return ctypes.c_void_p(self._address)

    def _require_open(self, name: str) -> None:
        if not self._address:
            raise ArgumentError(f"{name} is a closed {type(self).__name__}")

    def close(self) -> None:
        """Frees the object now, without waiting for the garbage collector. May be called again."""
        # Of several threads, only one gets it.
        if destroy := vars(self).pop("_destroy", None):
            address, self._address = self._address, 0
            # A forked child inherits the Python object but not the CUDA context.
            if os.getpid() == self._process:
                destroy(address)

    # Not weakref.finalize: a plan keeps a dozen descriptors, and its four objects for each slow every collection.
    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        # At exit the driver may be gone already, and the process frees everything anyway.
        if not is_finalizing():
            Resource.close(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise ArgumentTypeError(f"a {type(self).__name__} has one owner; it cannot be copied or pickled")


class _Share:
    """A `GpuResource` is destroyed once nothing refers to its share."""


class GpuResource(Resource):
    """One that may own code or memory on the GPU, which a CUDA graph may use after it has been closed."""

    _context: Context | None = None
    _share: _Share | None = None

    def _settle_in(self, context: Context | None, *needed: object) -> None:
        """From now on it is destroyed in that context, without harm to any capture, and before `needed` is dropped."""
        if context is not None and self._context is None:
            self._context, self._share = context, _Share()
            context.release_with(self._share, partial(_destroy_before, self._destroy, self._address, [*needed]))
            self._destroy = lambda _: None

    def _share_with_graph(self, stream: int) -> None:
        """Lets the graph keep it alive, if the stream is being captured."""
        if self._share and stream > 1 and driver.call("cuStreamIsCapturing", stream):
            hold_with_graph(stream, self._share)

    def close(self) -> None:
        """Frees the object as soon as no plan and no captured CUDA graph needs it. May be called again."""
        super().close()
        self._share = None


def _destroy_before(destroy: Callable[[int], object], address: int, needed: list[object]) -> None:
    destroy(address)
    needed.clear()


def address_of(resource: Resource) -> int:
    return resource._address
