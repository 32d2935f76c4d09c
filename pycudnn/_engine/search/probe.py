"""A `Probe` is scratch memory between guard bands, which the host can look into."""

import math
from struct import pack
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pycudnn._core.dtypes import INTEGERS, ITEMSIZE
from pycudnn._core.operands import MAX_ALIGNMENT, Strided
from pycudnn._core.strides import array_at, ceil_div
from pycudnn._engine.operation import Positions, Values
from pycudnn._engine.search.testbed import Testbed
from pycudnn._gpu.device import LaunchShape
from pycudnn._gpu.launch.elementwise import THREADS, fill_random, grid_for
from pycudnn._gpu.launch.program import Program
from pycudnn._gpu.launch.routines import KernelCall
from pycudnn._gpu.source import C_TYPES, Source

# All bits set are NaN in every dtype.
NAN_BYTE = 0xFF
_GUARD_BYTES = 16 << 10
_DIGEST_BLOCKS = 1024


class Guarded:
    """Holds device memory between two guard bands. All of it starts as NaN."""

    def __init__(self, nbytes: int, testbed: Testbed, misalignment: int = 0) -> None:
        self._testbed, self._nbytes = testbed, nbytes
        total = 2 * _GUARD_BYTES + misalignment + nbytes
        start, self._owner = testbed.allocate(total)
        self.start = start + _GUARD_BYTES + misalignment
        testbed.gpu.fill(start, NAN_BYTE, total, testbed.stream)

    def fill(self, byte: int) -> None:
        self._testbed.gpu.fill(self.start, byte, self._nbytes, self._testbed.stream)

    def guards_are_intact(self) -> bool:
        starts = (self.start - _GUARD_BYTES, self.start + self._nbytes)
        return all(
            (self._testbed.gpu.read(start, _GUARD_BYTES, self._testbed.stream) == NAN_BYTE).all() for start in starts
        )


class Probe(Guarded):
    """A probe is an array of any strides. `fill` and `digest` also cover the gaps between its elements."""

    def __init__(self, form: Strided, testbed: Testbed) -> None:
        (low, high), itemsize = form.span, ITEMSIZE[form.dtype]
        super().__init__(high - low, testbed, (form.alignment + low) % MAX_ALIGNMENT)
        self.address = self.start - low
        self._form, self._first, self._count = form, -low // itemsize, (high - low) // itemsize
        # The kernels know no integers, and take their bits for those of floats.
        self._float = f"float{8 * itemsize}" if form.dtype in INTEGERS else form.dtype

    @property
    def gaps(self) -> int:
        """Returns how many elements would fit between its own."""
        return self._count - math.prod(self._form.shape)

    def randomize(self, seed: int) -> None:
        self._testbed.run(fill_random(self._count, self._float, seed, self._testbed.gpu), target=self.start)

    def digest(self) -> tuple[int, int]:
        """Returns a hash of all the bits, and how many elements are not finite."""
        blocks = min(ceil_div(self._count, 8 * THREADS), _DIGEST_BLOCKS) or 1
        results, _owner = self._testbed.allocate(16 * blocks)
        shape = LaunchShape(blocks, THREADS, 8 * THREADS)
        self._launch("DIGEST", shape, (results,), pack("q", self._count))
        of_blocks = self._testbed.gpu.read(results, 16 * blocks, self._testbed.stream).view(np.uint64)
        totals = of_blocks.reshape(-1, 2).sum(0)
        return int(totals[0]), int(totals[1])

    def read_all(self) -> Values:
        return self._move("GATHER", *self._all_rows()).reshape(self._form.shape)

    def write_all(self, values: Values) -> None:
        shape, strides, dtype = self._form[:3]
        if dtype not in INTEGERS:
            self._move("SCATTER", *self._all_rows(), np.asarray(values, np.float64))
        elif self._count:
            memory = np.zeros(self._count, dtype)
            array_at(memory[self._first :].ctypes.data, shape, strides, dtype)[...] = values
            self._testbed.gpu.write(self.start, memory, self._testbed.stream)

    def read(self, positions: Positions) -> Values:
        return self._move("GATHER", *self._rows_at(positions))

    def write(self, positions: Positions, rows: Values) -> None:
        self._move("SCATTER", *self._rows_at(positions), rows)

    def _rows_at(self, positions: Positions) -> tuple[NDArray[np.int64], int, int]:
        """Returns where each row starts, and the length and the stride of a row."""
        shape, strides = self._form[:2]
        offsets = self._first + positions @ np.delete(strides, 1)
        return np.where(positions[:, 0] < 0, -1, offsets), shape[1], strides[1]

    def _all_rows(self) -> tuple[NDArray[np.int64], int, int]:
        (*sizes, length), (*steps, stride) = self._form[:2]
        offsets = np.array([self._first])
        for size, step in zip(sizes, steps, strict=True):
            offsets = np.add.outer(offsets, step * np.arange(size)).ravel()
        return offsets, length, stride

    def _move(self, mode: str, offsets: NDArray[np.int64], channels: int, stride: int, rows: Any = None) -> Values:
        gpu, stream, allocate = self._testbed
        if not (count := len(offsets) * channels):
            return np.zeros(0)
        (offsets_at, _offsets_owner), (rows_at, _rows_owner) = allocate(offsets.nbytes), allocate(8 * count)
        gpu.write(offsets_at, offsets, stream)
        if rows is not None:
            gpu.write(rows_at, rows, stream)
        self._launch(mode, grid_for(count, gpu), (offsets_at, rows_at), pack("3q", len(offsets), channels, stride))
        return gpu.read(rows_at, 8 * count, stream).view(np.float64).reshape(-1, channels)

    def _launch(self, mode: str, shape: LaunchShape, pointers: tuple[int, ...], constants: bytes) -> None:
        kernel = self._testbed.gpu.kernel(Source.of("inspect", T=C_TYPES[self._float], **{mode: 1}))
        self._testbed.run(Program.of(KernelCall(kernel, shape, constants), self.start, *pointers))
