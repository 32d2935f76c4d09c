"""Adapts torch tensors. It is imported only once one has been seen."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.autograd.graph import increment_version

from pycudnn._arrays.kind import ALIGNMENT_BITS, NULL, Form, Kind, NewArray
from pycudnn._core import torch_private as private
from pycudnn._core.dtypes import array_dtype
from pycudnn._core.operands import Operand, Strided
from pycudnn._core.strides import Shape
from pycudnn.errors import ArgumentError, ArgumentTypeError, OutOfMemoryError


class TorchKind(Kind):
    name = "torch"
    has_streams = True

    def address(self, array: Any) -> int:
        return int(array.data_ptr())

    def form(self, array: Any) -> Form:
        return array.shape, array.stride(), array.dtype, array.get_device(), array.is_neg()

    def read(self, arrays: list[Any], key: list[Any]) -> list[int] | None:
        """Does what the base method does, with `address` and `form` written out to spare two calls for each operand."""
        addresses, types = [], self.types
        try:
            for array in arrays:
                if array is None:
                    addresses.append(0)
                    key.append(None)
                elif type(array) in types:
                    addresses.append(address := array.data_ptr())
                    bits = address & ALIGNMENT_BITS if address else NULL
                    key.append((array.shape, array.stride(), array.dtype, array.get_device(), array.is_neg(), bits))
                else:
                    return None
        except RuntimeError:
            # It is sparse or has no memory. Missing the cache lets `describe` say so.
            key.append(((), (), object()))
        return addresses

    def describe(self, name: str, array: Any) -> Strided:
        if array.device.type not in ("cpu", "cuda") or not _is_dense(array):
            raise ArgumentTypeError(
                f"{name} must be a dense tensor with memory of its own, not a {type(array).__name__} with "
                f"layout={array.layout} on device={array.device}"
            )
        if array.is_neg():
            raise ArgumentError(f"{name} is lazily negated, so its memory has the wrong sign; call resolve_neg()")
        device = array.device.index if array.is_cuda else None
        return Strided(tuple(array.shape), tuple(array.stride()), array_dtype(f"{name}.dtype", array.dtype), device)

    def current_stream(self, device: int) -> int:
        return int(private.current_stream(device))

    def stream_reader(self, device: int) -> Callable[[], int]:
        return partial(private.current_stream, device)

    def mark_written(self, array: Any) -> None:
        increment_version(array)

    def allocator(self, operand: Operand, device: int | None) -> NewArray:
        return partial(_empty, operand.shape, operand.strides, getattr(torch, operand.dtype), device)

    def scratch(self, nbytes: int, device: int, stream: int) -> tuple[int, Any]:
        return _empty((nbytes,), (1,), torch.uint8, device, stream)


def _is_dense(tensor: Any) -> bool:
    try:
        tensor.data_ptr(), tensor.stride()
    except RuntimeError:
        return False
    return True


def _empty(shape: Shape, strides: Shape, dtype: Any, device: int | None, stream: int | None) -> tuple[int, Any]:
    try:
        if device is None:
            result = torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
        elif private.current_device() == device and (stream is None or stream == private.current_stream(device)):
            result = private.empty_strided_cuda(shape, strides, dtype)
        else:
            with _made_current(device, stream):
                result = private.empty_strided_cuda(shape, strides, dtype)
    except torch.cuda.OutOfMemoryError as error:
        raise OutOfMemoryError(str(error)) from None
    return result.data_ptr(), result


@contextmanager
def _made_current(device: int, stream: int | None) -> Iterator[None]:
    """Makes the device and the stream torch's current ones, which are those that it allocates for.

    torch's device need not be the driver's: it puts off switching to one that has no context yet.
    """
    chosen = None
    if stream is not None:
        chosen = torch.cuda.ExternalStream(int(stream), device) if stream > 1 else torch.cuda.default_stream(device)
    with torch.cuda.device(device), torch.cuda.stream(chosen):
        yield
