"""Adapts CuPy arrays. It is imported only once one has been seen."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import cupy

from pycudnn._arrays.kind import Form, Kind, NewArray
from pycudnn._arrays.numpy_kind import element_strides, empty_like_numpy
from pycudnn._core.checks import OwnedStream
from pycudnn._core.dtypes import array_dtype
from pycudnn._core.operands import Operand, Strided
from pycudnn.errors import OutOfMemoryError


class _Stream(NamedTuple):
    handle: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


class CupyKind(Kind):
    name = "CuPy"
    has_streams = True

    def address(self, array: Any) -> int:
        return int(array.data.ptr)

    def form(self, array: Any) -> Form:
        return array.shape, array.strides, array.dtype, array.data.device_id

    def describe(self, name: str, array: Any) -> Strided:
        dtype = array_dtype(f"{name}.dtype", array.dtype)
        return Strided(array.shape, element_strides(name, array.shape, array.strides, dtype), dtype, array.device.id)

    def current_stream(self, device: int) -> int:
        current = cupy.cuda.get_current_stream(device)
        return OwnedStream.of(current.ptr, current)

    def stream_reader(self, device: int) -> Callable[[], int]:
        return lambda: cupy.cuda.get_current_stream(device).ptr

    def allocator(self, operand: Operand, device: int | None) -> NewArray:
        def allocate(stream: int | None) -> tuple[int, Any]:
            with self._allocating(device or 0, stream):
                result = empty_like_numpy(cupy, operand, operand.dtype)
            return result.data.ptr, result

        return allocate

    def scratch(self, nbytes: int, device: int, stream: int) -> tuple[int, Any]:
        with self._allocating(device, stream):
            block = cupy.cuda.alloc(nbytes)
        return block.ptr, block

    @contextmanager
    def _allocating(self, device: int, stream: int | None) -> Iterator[None]:
        """Makes the device and the stream current, since CuPy's pool reuses memory in the order of that stream."""
        with ExitStack() as stack:
            # Leaving a Device block makes the primary context current, in the place of any other.
            if cupy.cuda.runtime.getDevice() != device:
                stack.enter_context(cupy.cuda.Device(device))
            if stream is not None and stream != (found := cupy.cuda.get_current_stream(device)).ptr:
                adopt = getattr(cupy.cuda.Stream, "from_external", None)  # CuPy 14 deprecates ExternalStream.
                # Leaving a `with` block would restore that of the enclosing block, not one set by use().
                (adopt(_Stream(int(stream))) if adopt else cupy.cuda.ExternalStream(stream)).use()
                stack.callback(found.use)
            try:
                yield
            except cupy.cuda.memory.OutOfMemoryError as error:
                raise OutOfMemoryError(str(error)) from None
