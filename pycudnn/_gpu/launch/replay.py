"""A `Replay` is a program made ready to run on one GPU, by replay.c or else by Python.

Both read the same code. Each word of a launch is a pair (source, offset), which stands for values[source] + offset.
The values are 0, for constants, and then what a call brings.
"""

import ctypes
import struct
import threading
from array import array
from collections.abc import Mapping, Sequence
from ctypes import c_uint64
from typing import Any

from pycudnn._core.operands import MAX_ALIGNMENT, Operands
from pycudnn._gpu import native
from pycudnn._gpu.gpu import Gpu
from pycudnn._gpu.launch.program import ALPHA, BETA, WORKSPACE, Argument, Launch, Program, Slot
from pycudnn._gpu.launch.routines import KernelCall, SequenceKernelCall, as_words, call_address
from pycudnn.cudnn._library import library
from pycudnn.cudnn._resource import address_of

# The values ahead of the operands' addresses. No slot can name the first three.
_LEADING = ("<zero>", "<stream>", "<cuDNN handle>", ALPHA.name, BETA.name, WORKSPACE.name)
# replay.c has room for so many words in one launch.
MOST_WORDS = 96


class _Queue:
    """Makes the library calls of one device take turns, since neither handles nor plans are thread-safe."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.address = loaded.pycudnn_new_queue() if (loaded := native.library()) else 0
        if self.address is None:
            raise MemoryError


_queues: dict[Gpu, _Queue] = {}


class Replay:
    """Runs a program. `names` are those of the addresses that each call brings. The GPU must be current in a call."""

    def __init__(self, program: Program, names: Sequence[str], gpu: Gpu, plain: bool) -> None:
        self.workspace_bytes = program.workspace_bytes
        self.launches = program.plain_launches if plain else program.launches
        self._gpu = gpu
        self._queue = _queues.get(gpu) or _queues.setdefault(gpu, _Queue())
        self._values = struct.Struct(f"3Q2d{1 + len(names)}Q")
        # The place of each slot among the values of a call.
        self.slots = {name: index for index, name in enumerate((*_LEADING, *names))}
        uses_cudnn = any(launch.routine.uses_cudnn for launch in self.launches)
        self.cudnn = address_of(gpu.handles.eager) if uses_cudnn else 0
        self._set_stream = library().address("cudnnSetStream") if uses_cudnn else 0
        self._native = native.library()

        flat = array("Q", (self._queue.address, self._set_stream, len(self.launches)))
        # Where each launch's pairs lie in the code.
        self._places = []
        for launch in self.launches:
            pairs = _pairs(launch, self.slots)
            flat.extend((launch.routine.kind, len(pairs) // 2, *pairs))
            self._places.append((len(flat) - len(pairs), len(flat)))
        self._use(flat)

    def _use(self, flat: "array[int]") -> None:
        self._flat = flat
        # replay.c calls this a Program.
        self.code: ctypes.Array[c_uint64] = (c_uint64 * len(flat)).from_buffer(flat)

    @property
    def sequence_kernels(self) -> list[SequenceKernelCall]:
        return [routine for routine, _ in self.launches if isinstance(routine, SequenceKernelCall)]

    def resized(self, batch: int, x_length: int, y_length: int) -> "Replay | None":
        """Returns the same launches with other sizes for the sequence kernels, or None if one cannot take them."""
        flat = self._flat[:]
        for (routine, _), (_, end) in zip(self.launches, self._places, strict=True):
            if isinstance(routine, SequenceKernelCall):
                if (constants := routine.constants_for(batch, x_length, y_length)) is None:
                    return None
                words = as_words(constants)
                flat[end + 1 - 2 * len(words) : end : 2] = words
        resized = object.__new__(Replay)
        vars(resized).update(vars(self))
        resized._use(flat)
        return resized

    def __call__(
        self, addresses: Sequence[int], workspace: int, stream: int, alpha: float, beta: float, capturing: bool
    ) -> None:
        cudnn = address_of(self._gpu.handles.capturing(stream)) if capturing and self.cudnn else self.cudnn
        values = self._values.pack(0, stream, cudnn, alpha, beta, workspace, *addresses)
        if self._native is None:
            self._in_python(memoryview(values).cast("Q").tolist(), cudnn, stream)
        elif failure := self._native.pycudnn_run(self.code, values):
            index, status = divmod(failure, 1 << 32)
            raise self.launches[index].routine.failure(status)

    def _in_python(self, values: Sequence[int], cudnn: int, stream: int) -> None:
        flat = self._flat
        for (routine, _), (start, end) in zip(self.launches, self._places, strict=True):
            words = [values[flat[at]] + flat[at + 1] for at in range(start, end, 2)]
            if routine.kind == KernelCall.kind:
                status = routine.call(words, cudnn, stream)
            else:
                with self._queue.lock:
                    status = call_address(self._set_stream, cudnn, stream) if routine.uses_cudnn else 0
                    status = status or routine.call(words, cudnn, stream)
            if status:
                raise routine.failure(status)


def is_plain(operands: Operands, alignments: Mapping[str, int], alpha: float, beta: float) -> bool:
    """Returns whether a call may take a program's fast path. `alignments` may be the addresses themselves."""
    loose = (alignments.get(name, 0) for name, operand in operands.items() if not operand.aligned)
    return alpha == 1 and beta == 0 and not any(each % MAX_ALIGNMENT for each in loose)


def _pairs(launch: Launch, sources: Mapping[str, int]) -> list[int]:
    """Returns the launch's pairs of source and offset, end to end."""
    before, after = launch.routine.words()
    words: list[Argument] = [*before, *launch.arguments, *after]
    assert len(words) <= MOST_WORDS, launch
    pairs: list[Any] = [0] * (2 * len(words))
    pairs[1::2] = words
    for at, argument in enumerate(launch.arguments, len(before)):
        if isinstance(argument, Slot):
            pairs[2 * at : 2 * at + 2] = sources[argument.name], argument.offset
        elif isinstance(argument, float):
            (pairs[2 * at + 1],) = struct.unpack("Q", struct.pack("d", argument))
    return pairs
