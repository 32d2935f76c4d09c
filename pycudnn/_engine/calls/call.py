"""A `Call` is an operation bound to the forms of some arrays, ready to run on any that have those forms."""

import sys
import traceback
import warnings
from abc import ABC, abstractmethod
from itertools import takewhile
from typing import Any, NamedTuple

from pycudnn._arrays.kind import Kind
from pycudnn._arrays.scratch import owns_memory, scratch_address
from pycudnn._core.operands import Operands
from pycudnn._cuda.holding import hold_with_graph
from pycudnn._engine.calls.arguments import Arguments
from pycudnn._engine.calls.overlap import OverlapGuard
from pycudnn._engine.candidate import Choice
from pycudnn._engine.operation import Operation
from pycudnn._engine.search import Testbed
from pycudnn._engine.tiering import Upgrade
from pycudnn._gpu.gpu import Gpu
from pycudnn._gpu.launch.program import Program
from pycudnn._gpu.launch.replay import Replay, is_plain
from pycudnn.errors import CopyWarning, OutOfMemoryError
from pycudnn.options import Options


class OtherContext(Exception):
    """The stream belongs to another context than the call's code. It is raised before anything has happened."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu


class ScratchShortage(OutOfMemoryError):
    """Scratch memory ran out. Nothing has been allocated or written yet, so another algorithm can be tried."""


class Span(NamedTuple):
    """A span is a range of sizes over which each word of a call's code is linear, so that override.c can resize it."""

    batches: range
    x_lengths: range
    y_lengths: range
    # These are for the least sizes, for the next batch, and for the next lengths.
    replays: tuple[Replay, ...]


class Call(ABC):
    # The workspace limit to try next if scratch memory runs out, where another algorithm may take this one's place.
    fallback_limit: int | None = None
    # What the search chose, if it runs on a GPU.
    choice: Choice | None = None
    # It has one while it runs a fallback.
    upgrade: Upgrade | None = None
    # Its operation may put something here that makes the calls for other sizes from this one.
    resizer: Any = None

    def __init__(self, arguments: Arguments, results: Operands) -> None:
        self._kind, names = arguments.kind, list(arguments.arrays)
        self.results = results
        self._given = tuple(names.index(name) for name in results if name in arguments.given)
        self._to_allocate = tuple(
            (names.index(name), self._kind.allocator(operand, arguments.device))
            for name, operand in results.items()
            if name not in arguments.given
        )
        self._guard = OverlapGuard(arguments, self._given)

    def is_captured(self, stream: int | None) -> bool:
        return False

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


class DeferredCall(Call):
    """Computes nothing. Until its upgrade is due, the caller runs a kernel of its own."""

    def __init__(self, arguments: Arguments, gpu: Gpu, upgrade: Upgrade | None) -> None:
        self.upgrade, self._gpu, self._kind = upgrade, gpu, arguments.kind

    def is_captured(self, stream: int | None) -> bool:
        stream = self._kind.current_stream(self._gpu.index) if stream is None else stream
        return stream != 0 and self._gpu.is_capturing(stream)

    def run(self, *_: Any, **__: Any) -> None:
        pass


class GpuCall(Call):
    copy_warning: str | None = None

    def __init__(self, arguments: Arguments, results: Operands, gpu: Gpu, replay: Replay) -> None:
        super().__init__(arguments, results)
        self.gpu, self.replay = gpu, replay
        self._current_stream = self._kind.stream_reader(gpu.index)

    @classmethod
    def of(cls, operation: Operation, arguments: Arguments, results: Operands, gpu: Gpu, program: Program) -> "GpuCall":
        alignments = {name: form.alignment for name, form in arguments.given.items()}
        plain = is_plain(operation.operands, alignments, arguments.alpha, arguments.beta)
        return cls(arguments, results, gpu, Replay(program, tuple(arguments.arrays), gpu, plain))

    def resized(self, arguments: Arguments, results: Operands, replay: Replay) -> "GpuCall":
        """Returns the call for arrays that differ from its own only in their sizes."""
        resized = object.__new__(GpuCall)
        vars(resized).update(vars(self), results=results, replay=replay)
        allocated = (operand for name, operand in results.items() if arguments.arrays[name] is None)
        resized._to_allocate = tuple(
            (at, self._kind.allocator(operand, self.gpu.index))
            for (at, _), operand in zip(self._to_allocate, allocated, strict=True)
        )
        if self._given:
            resized._guard = OverlapGuard(arguments, self._given)
        return resized

    def is_captured(self, stream: int | None) -> bool:
        stream = self._current_stream() if stream is None else stream
        return stream != 0 and self.gpu.is_capturing(stream)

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
        gpu, replay = self.gpu, self.replay
        chosen_stream, stream = stream, self._current_stream() if stream is None else stream
        if not gpu.is_current_for(stream):
            if (owner := gpu.for_stream(stream)) is not gpu:
                raise OtherContext(owner)
            with gpu.current():
                return self.run(arrays, addresses, alpha, beta, chosen_stream, options, workspace)
        if self._given:
            self._guard.check(addresses)
        if self.copy_warning:
            _warn_of_copy(self.copy_warning)

        if not (nbytes := replay.workspace_bytes):
            scratch, workspace = 0, None
        elif workspace is None:
            scratch, owner = _allocate_scratch(nbytes, self._kind, options, gpu, stream)
            workspace = None if options.allocator is None else owner
        else:
            scratch = scratch_address("workspace", workspace, nbytes, gpu.index)
            self._guard.check_workspace(scratch, nbytes, addresses)
        for at, allocate in self._to_allocate:
            addresses[at], arrays[at] = allocate(chosen_stream)
        # The default stream cannot be captured.
        if capturing := stream != 0 and gpu.is_capturing(stream):
            hold_with_graph(stream, replay)
        replay(addresses, scratch, stream, alpha, beta, capturing)
        if chosen_stream is not None or workspace is not None:
            self._hold(arrays, workspace, stream)
        for at in self._given:
            self._kind.mark_written(arrays[at])
        return None

    def _hold(self, arrays: list[Any], workspace: Any, stream: int) -> None:
        """Keeps the caller's arrays alive, unless their library reuses memory only in the order of this stream."""
        kind, held = self._kind, []
        if kind.has_streams and stream != self._current_stream():
            allocated = [at for at, _ in self._to_allocate]
            held = [array for at, array in enumerate(arrays) if at not in allocated]
        if owns_memory(workspace) and (held or not kind.has_streams or type(workspace) not in kind.types):
            held.append(workspace)
        if held:
            self.gpu.hold(stream, held)


def _warn_of_copy(message: str) -> None:
    """Warns at the caller's line, however many frames of ours lie between."""
    frames = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe()))
    ours = sum(1 for _ in takewhile(lambda module: module.startswith("pycudnn."), frames))
    warnings.warn(message, CopyWarning, stacklevel=ours + 1)


def _allocate_scratch(nbytes: int, kind: Kind, options: Options, gpu: Gpu, stream: int) -> tuple[int, Any]:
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


def new_testbed(kind: Kind, options: Options, gpu: Gpu, stream: int) -> Testbed:
    return Testbed(gpu, stream, lambda nbytes: _allocate_scratch(nbytes, kind, options, gpu, stream))
