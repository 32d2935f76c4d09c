"""A `Kind` has what pycudnn needs to know about one array library."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any

from pycudnn._core.operands import Operand, Strided
from pycudnn._gpu.gpu import gpu

# The low bits of an address, which are part of a call's key because algorithms depend on alignment.
ALIGNMENT_BITS = 15
NULL = -1

# A form is all of an array but its address. It begins with the shape, and the strides in the library's unit.
Form = tuple[Any, ...]
# It takes the caller's stream, or None for the library's current one, and returns (address, array).
NewArray = Callable[[int | None], tuple[int, Any]]


class Kind(ABC):
    name: str
    # Whether results are always laid out in row-major order.
    only_contiguous = False
    # Whether the library has a current stream, in whose order it reuses the memory of dropped arrays.
    has_streams = False

    def __init__(self, *types: type) -> None:
        self.types = set(types)

    @abstractmethod
    def address(self, array: Any) -> int: ...

    @abstractmethod
    def form(self, array: Any) -> Form:
        """Returns a key that is equal for arrays that differ in nothing but their address."""

    def read(self, arrays: list[Any], key: list[Any]) -> list[int] | None:
        """Returns the addresses, or None if an array is not of `types`. It runs on every call.

        It extends `key` by a `Form` for each array, which here tells alignments and kinds apart too.
        """
        addresses = []
        for array in arrays:
            if array is not None and type(array) not in self.types:
                return None
            addresses.append(address := 0 if array is None else self.address(array))
            bits = address & ALIGNMENT_BITS if address else NULL
            key.append(None if array is None else (*self.form(array), self, bits))
        return addresses

    @abstractmethod
    def describe(self, name: str, array: Any) -> Strided:
        """Describes an array, once for each form. It raises for arrays that cannot be used."""

    @abstractmethod
    def allocator(self, operand: Operand, device: int | None) -> NewArray: ...

    def current_stream(self, device: int) -> int:
        return 0

    def stream_reader(self, device: int) -> Callable[[], int]:
        """Returns the fastest function that gives `current_stream`."""
        return partial(self.current_stream, device)

    def scratch(self, nbytes: int, device: int, stream: int) -> tuple[int, Any]:
        """Returns an address and its owner. Work already on `stream` may go on using it after the owner is dropped."""
        block = gpu(device).memory.allocate(nbytes, stream)
        return block.ptr, block

    def mark_written(self, array: Any) -> None:  # noqa: B027 (most libraries do not care)
        """Tells the library that the contents of an array changed."""

    def finish(self, result: Any) -> Any:
        """Turns what `allocator` made into what the caller gets."""
        return result
