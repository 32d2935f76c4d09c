"""Gives each of cuDNN's opaque objects one owner, which destroys it."""

import ctypes
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any, NoReturn, Self

from pycudnn._cuda import driver
from pycudnn._cuda.context import Context
from pycudnn._cuda.holding import hold_with_graph
from pycudnn.errors import ArgumentError, ArgumentTypeError


class Resource:
    """A resource owns one cuDNN object. It takes charge before anything is configured, so nothing can leak."""

    # Python swallows a Ctrl-C that arrives in a finaliser, and ctypes turns one into its own error while it converts an
    # argument. So neither runs any Python code here. `int` is a C function that does nothing.
    _destroy: Callable[[], object] = int
    __del__ = property(attrgetter("_destroy"))

    def __init__(self, create: Callable[[Any], object], destroy: Callable[[int], object]) -> None:
        # ctypes passes this for the object. Without `argtypes`, it would cut an int to 32 bits.
        self._as_parameter_ = ctypes.c_void_p()
        create(ctypes.byref(self._as_parameter_))
        self._destroy = partial(destroy, self._address)

    @property
    def _address(self) -> int:
        return self._as_parameter_.value or 0

    def _require_open(self, name: str) -> None:
        if not self._address:
            raise ArgumentError(f"{name} is a closed {type(self).__name__}")

    def close(self) -> None:
        """Frees the object now, without waiting for the garbage collector. May be called again."""
        # Of several threads, only one gets it.
        if destroy := vars(self).pop("_destroy", None):
            self._as_parameter_ = ctypes.c_void_p()
            destroy()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise ArgumentTypeError(f"a {type(self).__name__} has one owner; it cannot be copied or pickled")


class _Share:
    """A `GpuResource` is destroyed once nothing refers to its share."""


class GpuResource(Resource):
    """A GPU resource may own code or memory on the GPU, which a CUDA graph may use after it has been closed."""

    _context: Context | None = None
    _share: _Share | None = None

    def _settle_in(self, context: Context | None, *needed: object) -> None:
        """Has it destroyed in that context, without harm to a capture, and before `needed` is dropped."""
        if context is not None and self._context is None:
            self._context, self._share = context, _Share()
            context.release_with(self._share, partial(_destroy_before, self._destroy, [*needed]))
            self._destroy = int

    def _share_with_graph(self, stream: int) -> None:
        """Lets the graph keep it alive, if the stream is being captured."""
        if self._share and stream > 1 and driver.call("cuStreamIsCapturing", stream):
            hold_with_graph(stream, self._share)

    def close(self) -> None:
        """Frees the object as soon as no plan and no captured CUDA graph needs it. May be called again."""
        super().close()
        self._share = None


def _destroy_before(destroy: Callable[[], object], needed: list[object]) -> None:
    destroy()
    needed.clear()


def address_of(resource: Resource) -> int:
    return resource._address
