"""Recognises the arrays of a call.

Arrays of one library that can be read directly need nothing more. Any others, and any mixture, are
*borrowed*: exported through their protocol, with the call's stream ordered behind their producers.
"""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from pycudnn._arrays import dlpack
from pycudnn._arrays.kind import Form, Kind, NewArray
from pycudnn._arrays.numpy_kind import NumpyKind, element_strides
from pycudnn._arrays.raw import Array, JaxKind, RawKind, View
from pycudnn._core.dtypes import array_dtype
from pycudnn._core.operands import Operand, Strided
from pycudnn._core.strides import packed_strides
from pycudnn._gpu.gpu import Gpu, device_at, gpu
from pycudnn.errors import ArgumentError, ArgumentTypeError

_RAW, _JAX = RawKind(View), JaxKind()

# Types that are read directly. Those of torch and CuPy, and subclasses, are added when first seen.
KINDS: dict[type, Kind] = {np.ndarray: NumpyKind(np.ndarray), View: _RAW}


def direct_kind(array: Any) -> Kind | None:
    """Returns the array's kind, if its library has one. It imports no library that the caller has not."""
    if (kind := KINDS.get(type(array))) is not None:
        return kind
    for module, class_name in (("torch", "Tensor"), ("cupy", "ndarray"), ("numpy", "ndarray"), ("pycudnn", "View")):
        if isinstance(array, getattr(sys.modules.get(module), class_name, ())):
            kind = _kind_of_library(module)
            kind.types.add(type(array))
            return KINDS.setdefault(type(array), kind)
    return None


@cache
def _kind_of_library(module: str) -> Kind:
    if module == "torch":
        from pycudnn._arrays.torch_kind import TorchKind

        return TorchKind()
    if module == "cupy":
        from pycudnn._arrays.cupy_kind import CupyKind

        return CupyKind()
    return KINDS[np.ndarray if module == "numpy" else View]


class Borrowed(NamedTuple):
    address: int
    strided: Strided
    # This kind allocates the results if the array is the call's first argument.
    home: Kind
    original: Any
    # The stream of its producer, if that is known and DLPack has not seen to it.
    stream: int | None = None
    capsule: Any = None


class BorrowedKind(Kind):
    """Reads `Borrowed` arrays, and leaves the rest to the library of the call's first argument."""

    def __init__(self, home: Kind) -> None:
        super().__init__(Borrowed)
        self._home = home
        self.name, self.only_contiguous = home.name, home.only_contiguous

    def address(self, array: Borrowed) -> int:
        return array.address

    def form(self, array: Borrowed) -> Form:
        return array.strided

    def describe(self, name: str, array: Borrowed) -> Strided:
        return array.strided

    def allocator(self, operand: Operand, device: int | None) -> NewArray:
        return self._home.allocator(operand, device)

    def scratch(self, nbytes: int, device: int, stream: int) -> tuple[int, Any]:
        return self._home.scratch(nbytes, device, stream)

    def mark_written(self, array: Borrowed) -> None:
        array.home.mark_written(array.original)


borrowed_kind = cache(BorrowedKind)


@contextmanager
def borrowing(arrays: Mapping[str, Any], stream: int | None) -> Iterator[tuple[dict[str, Borrowed], int]]:
    """Yields the borrowed arrays and the stream to run on.

    Afterwards their producers' streams wait for the call, and arrays of unknown libraries are held until it has run.
    """
    plain = {name: each for name, array in arrays.items() if (each := _borrow_without_stream(name, array))}
    if stream is None:
        # The current stream of torch or CuPy comes before the stream that an array names.
        producers = sorted(plain.values(), key=lambda each: each.home is _RAW)
        stream = next((each.stream for each in producers if each.stream is not None), 0)
    borrowed = {name: plain.get(name) or _borrow_dlpack(name, array, stream) for name, array in arrays.items()}
    others = {
        (each.strided.device, each.stream)
        for each in borrowed.values()
        if each.stream is not None and each.stream != stream and each.strided.device is not None
    }
    others = {(device, other) for device, other in others if gpu(device).can_order(other, stream)}
    for device, other in others:
        gpu(device).order(other, stream)
    yield borrowed, stream
    for device, other in others:
        gpu(device).order(stream, other)
    # Nothing says in which stream's order such a library reuses the memory of a dropped array.
    unknown = [each for each in borrowed.values() if direct_kind(each.original) is None]
    if unknown and (index := unknown[0].strided.device) is not None:
        target = gpu(index, stream)
        if any(each.home is _JAX for each in unknown) and _waited_on_behalf_of_jax(target, stream):
            return
        target.hold(stream, unknown)


def _waited_on_behalf_of_jax(target: Gpu, stream: int) -> bool:
    """Waits for the stream, since JAX may read a result at once. During a capture it cannot, and returns False."""
    with target.current():
        if can_wait := not target.is_capturing(stream):
            target.synchronize(stream)
    return can_wait


def _borrow_without_stream(name: str, array: Any) -> Borrowed | None:
    """Returns None for an array that DLPack must export, since that needs to know the stream."""
    if kind := direct_kind(array):
        strided = kind.describe(name, array)
        has_stream = strided.device is not None and kind.has_streams
        stream = kind.current_stream(strided.device or 0) if has_stream else None
        return Borrowed(kind.address(array), strided, kind, array, stream)
    if isinstance(array, Array):
        return Borrowed(array.ptr, _RAW.describe(name, array), _RAW, array, array._stream)
    if _is_jax(array):
        if isinstance(array, sys.modules["jax"].core.Tracer):
            raise ArgumentTypeError(f"{name} is a JAX tracer; pycudnn takes concrete arrays, outside jit")
        return None
    if hasattr(array, "__dlpack__") and hasattr(array, "__dlpack_device__"):
        return None
    if (interface := getattr(array, "__cuda_array_interface__", None)) is not None:
        return _borrow_interface(name, array, interface)
    raise ArgumentTypeError(
        f"{name} is a {type(array).__name__}, not an array: pass one of torch, CuPy, JAX or NumPy, "
        "a pycudnn.View, or anything with __dlpack__ or __cuda_array_interface__"
    )


def _is_jax(array: Any) -> bool:
    return isinstance(array, getattr(sys.modules.get("jax"), "Array", ()))


def _borrow_dlpack(name: str, array: Any, stream: int) -> Borrowed:
    address, strided, capsule = dlpack.borrow(name, array, stream)
    if _is_jax(array):
        # Its capsule has no flags to say so.
        return Borrowed(address, strided._replace(read_only=True), _JAX, array, None, capsule)
    return Borrowed(address, strided, _RAW, array, None, capsule)


def _borrow_interface(name: str, array: Any, interface: Mapping[str, Any]) -> Borrowed:
    if interface.get("mask") is not None:
        raise ArgumentError(f"{name} has a mask, which would be ignored")
    (address, read_only), shape = interface["data"], tuple(interface["shape"])
    # The interface has no code for bfloat16; torch writes two untyped bytes.
    typestr = interface["typestr"]
    dtype = "bfloat16" if typestr in ("<V2", "|V2") else array_dtype(f"{name}.dtype", np.dtype(typestr))
    byte_strides = interface.get("strides")
    strides = element_strides(name, shape, tuple(byte_strides), dtype) if byte_strides else packed_strides(shape, False)
    stream = interface.get("stream")
    strided = Strided(shape, strides, dtype, device_at(address), bool(read_only))
    return Borrowed(address, strided, _RAW, array, 0 if stream == dlpack.LEGACY_STREAM else stream)
