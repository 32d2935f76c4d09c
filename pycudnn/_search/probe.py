"""`Probe`: scratch memory between guard bands, which the host can look into."""

from struct import pack
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pycudnn._dtypes import ITEMSIZE
from pycudnn._launch.elementwise import THREADS, fill_random, grid_for
from pycudnn._launch.program import Program
from pycudnn._launch.routines import KernelCall
from pycudnn._operands import Operand
from pycudnn._ops.operation import Positions, Values
from pycudnn._runtime.device import LaunchShape
from pycudnn._runtime.source import C_TYPES, Source
from pycudnn._search.testbed import Testbed
from pycudnn._strides import ceil_div

# All bits set are NaN in every dtype.
NAN_BYTE = 0xFF
_GUARD_BYTES = 16 << 10
_DIGEST_BLOCKS = 1024


class Guarded:
    """Starts as NaN, like the bands on both sides of it."""

    def __init__(self, nbytes: int, testbed: Testbed, misalignment: int = 0) -> None:
        self._testbed, self._nbytes = testbed, nbytes
        total = 2 * _GUARD_BYTES + misalignment + nbytes
        start, self._owner = testbed.allocate(total)
        self.address = start + _GUARD_BYTES + misalignment
        testbed.gpu.fill(start, NAN_BYTE, total, testbed.stream)

    def fill(self, byte: int) -> None:
        self._testbed.gpu.fill(self.address, byte, self._nbytes, self._testbed.stream)

    def guards_are_intact(self) -> bool:
        starts = (self.address - _GUARD_BYTES, self.address + self._nbytes)
        return all(
            (self._testbed.gpu.read(start, _GUARD_BYTES, self._testbed.stream) == NAN_BYTE).all() for start in starts
        )


class Probe(Guarded):
    def __init__(self, operand: Operand, testbed: Testbed, misalignment: int) -> None:
        super().__init__(operand.nbytes, testbed, misalignment and max(misalignment, ITEMSIZE[operand.dtype]))
        self.operand = operand

    def randomize(self, seed: int) -> None:
        filling = fill_random(self.operand.size, self.operand.dtype, seed, self._testbed.gpu)
        self._testbed.run(filling, target=self.address)

    def digest(self) -> tuple[int, int]:
        """A hash of all the bits, and how many elements are not finite."""
        blocks = min(ceil_div(self.operand.size, 8 * THREADS), _DIGEST_BLOCKS)
        results, _owner = self._testbed.allocate(16 * blocks)
        shape = LaunchShape(blocks, THREADS, 8 * THREADS)
        self._launch("DIGEST", shape, (results,), pack("q", self.operand.size))
        totals = (
            self._testbed.gpu.read(results, 16 * blocks, self._testbed.stream).view(np.uint64).reshape(-1, 2).sum(0)
        )
        return int(totals[0]), int(totals[1])

    def read_all(self) -> Values:
        flat = self._move("GATHER", np.zeros(1, np.int64), self.operand.size, 1)
        strides = [stride * flat.itemsize for stride in self.operand.strides]
        return np.lib.stride_tricks.as_strided(flat, self.operand.shape, strides)

    def read(self, positions: Positions) -> Values:
        return self._move("GATHER", self._offsets(positions), self.operand.shape[1], self.operand.strides[1])

    def write(self, positions: Positions, rows: Values) -> None:
        self._move("SCATTER", self._offsets(positions), self.operand.shape[1], self.operand.strides[1], rows)

    def _offsets(self, positions: Positions) -> NDArray[np.int64]:
        return np.asarray(positions @ np.delete(self.operand.strides, 1))

    def _move(self, mode: str, offsets: NDArray[np.int64], channels: int, stride: int, rows: Any = None) -> Values:
        gpu, stream, allocate = self._testbed
        count = len(offsets) * channels
        (offsets_at, _offsets_owner), (rows_at, _rows_owner) = allocate(offsets.nbytes), allocate(8 * count)
        gpu.write(offsets_at, offsets, stream)
        if rows is not None:
            gpu.write(rows_at, rows, stream)
        self._launch(mode, grid_for(count, gpu), (offsets_at, rows_at), pack("3q", len(offsets), channels, stride))
        return gpu.read(rows_at, 8 * count, stream).view(np.float64).reshape(-1, channels)

    def _launch(self, mode: str, shape: LaunchShape, pointers: tuple[int, ...], constants: bytes) -> None:
        kernel = self._testbed.gpu.kernel(Source.of("inspect", T=C_TYPES[self.operand.dtype], **{mode: 1}))
        self._testbed.run(Program.of(KernelCall(kernel, shape, constants), self.address, *pointers))
