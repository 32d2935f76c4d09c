"""A `Testbed` is where candidates run during a search. The caller's arrays are never involved."""

from collections.abc import Callable
from typing import Any, NamedTuple

from pycudnn._gpu.gpu import Gpu
from pycudnn._gpu.launch.program import Program
from pycudnn._gpu.launch.replay import Replay


class Testbed(NamedTuple):
    gpu: Gpu
    stream: int
    # Takes a number of bytes, and returns an address and the object that owns the memory.
    allocate: Callable[[int], tuple[int, Any]]

    @classmethod
    def aside(cls, gpu: Gpu) -> "Testbed":
        """Returns a testbed that needs nothing of the caller's. The GPU must be current."""

        def allocate(nbytes: int) -> tuple[int, object]:
            block = gpu.memory.allocate(nbytes, gpu.verifying_stream)
            return block.ptr, block

        return cls(gpu, gpu.verifying_stream, allocate)

    @property
    def is_captured(self) -> bool:
        # The default stream cannot be captured.
        return self.stream != 0 and self.gpu.is_capturing(self.stream)

    def run(self, program: Program, **addresses: int) -> None:
        """Runs one of the search's own kernels, which need no workspace."""
        Replay(program, tuple(addresses), self.gpu, False)(tuple(addresses.values()), 0, self.stream, 1.0, 0.0, False)
