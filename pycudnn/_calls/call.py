"""`Call`: a binding made ready to run, on the GPU or on the host."""

import sys
import traceback
import warnings
from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import takewhile
from operator import itemgetter
from typing import Any

from pycudnn._arrays.kind import Kind
from pycudnn._arrays.scratch import scratch_address
from pycudnn._calls.binding import Binding, OverlapGuard
from pycudnn._runtime.gpu import Gpu
from pycudnn._search import Bench
from pycudnn._steps.executable import Executable, Run
from pycudnn.errors import CopyWarning, OutOfMemoryError
from pycudnn.options import Options

# A CUDA graph holds addresses in the code that it captured, and nothing says when it is destroyed.
_captured: set[Run] = set()


class ScratchShortage(OutOfMemoryError):
    """Raised before anything is allocated or written, so the call can be tried again with another algorithm."""


class Call(ABC):
    """`names` are those of the arrays that every call brings, None or not, in order."""

    def __init__(self, binding: Binding, names: Sequence[str], kind: Kind, device: int | None) -> None:
        inputs, outputs = binding.operands
        self._kind = kind
        # What the algorithm needs, if one that needs less may take its place.
        self.yielding_workspace_bytes = 0
        self._mark_written = kind.write_marker()
        # For each of the problem's operands, where its address is. An unused input borrows the first one.
        self._arrange = itemgetter(*(names.index(name) if name in names else 0 for name in (*inputs, *outputs)))
        self._given = tuple(names.index(name) for name in outputs if name in binding.arguments)
        self._to_allocate = tuple(
            (names.index(name), kind.allocator(tensor, device))
            for name, tensor in binding.results.items()
            if name not in binding.arguments
        )
        arguments = {names.index(name): argument for name, argument in binding.arguments.items()}
        self._guard = OverlapGuard(arguments, frozenset(self._given))

    @abstractmethod
    def run(
        self,
        arrays: list[Any],
        addresses: list[int],
        alpha: float,
        beta: float,
        stream: int | None,
        options: Options,
        workspace: Any,
    ) -> None:
        """Puts the outputs that it allocates in their places in `arrays`."""


class GpuCall(Call):
    def __init__(
        self,
        binding: Binding,
        names: Sequence[str],
        kind: Kind,
        gpu: Gpu,
        executable: Executable,
        copy_warning: str | None = None,
    ) -> None:
        super().__init__(binding, names, kind, gpu.index)
        self._gpu = gpu
        self._enqueue, self._workspace_bytes = executable
        self._current_stream = kind.stream_reader(gpu.index)
        self._copy_warning = copy_warning

    def run(
        self,
        arrays: list[Any],
        addresses: list[int],
        alpha: float,
        beta: float,
        stream: int | None,
        options: Options,
        workspace: Any,
    ) -> None:
        if not self._gpu.is_current():
            with self._gpu.current():
                return self.run(arrays, addresses, alpha, beta, stream, options, workspace)
        if self._given:
            self._guard.check(addresses)
        if self._copy_warning:
            _warn_of_copy(self._copy_warning)

        chosen_stream, stream = stream, self._current_stream() if stream is None else stream
        if not self._workspace_bytes:
            scratch = 0
        elif workspace is None:
            scratch, _owner = allocate_scratch(self._workspace_bytes, self._kind, options, self._gpu, stream)
        else:
            scratch = scratch_address("workspace", workspace, self._workspace_bytes, self._gpu.index)
            self._guard.check_apart("workspace", scratch, self._workspace_bytes, addresses)
        if self._to_allocate:
            for slot, allocate in self._to_allocate:
                addresses[slot], arrays[slot] = allocate(chosen_stream)
        # The default stream cannot be captured.
        if stream and self._enqueue not in _captured and self._gpu.is_capturing(stream):
            _captured.add(self._enqueue)
        self._enqueue(self._arrange(addresses), scratch, stream, alpha, beta)
        for slot in self._given:
            self._mark_written((arrays[slot],))
        return None


def _warn_of_copy(message: str) -> None:
    """The warning points at the caller's line, however many frames of ours lie between."""
    frames = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe()))
    ours = sum(1 for _ in takewhile(lambda module: module.startswith("pycudnn."), frames))
    warnings.warn(message, CopyWarning, stacklevel=ours + 1)


def allocate_scratch(nbytes: int, kind: Kind, options: Options, gpu: Gpu, stream: int) -> tuple[int, Any]:
    if not nbytes:
        return 0, None
    try:
        if options.allocator is None:
            return kind.scratch(nbytes, gpu.index, stream)
        memory = options.allocator(nbytes, gpu.index, stream)
    except Exception as error:
        # torch's is not a MemoryError.
        if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
            raise ScratchShortage(f"{nbytes} bytes of scratch memory could not be had: {error}") from None
        raise
    return scratch_address("the allocator's result", memory, nbytes, gpu.index), memory


def bench_for(kind: Kind, options: Options, gpu: Gpu, stream: int) -> Bench:
    return Bench(gpu, stream, lambda nbytes: allocate_scratch(nbytes, kind, options, gpu, stream))
