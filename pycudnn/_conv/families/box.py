"""Lays out a box of a tensor in shared memory. This is the host's side of box.cuh."""

import math
from typing import NamedTuple

from pycudnn._core.strides import Shape, ceil_div, round_up
from pycudnn._gpu.launch.elementwise import divisors

CHUNK_BYTES = 16
# The instructions with which a thread begins a sweep, and copies a chunk of it.
_PER_START, PER_STEP = 60, 8


class Sweep(NamedTuple):
    # A thread's instructions.
    cost: int
    teams: int


def sweep(chunks: int, length: int, threads: int, least_teams: int = 1, per_step: int = PER_STEP) -> Sweep:
    """Shares out some chunks, if each thread works out where it starts and then steps along an axis of that length."""

    def with_teams(teams: int) -> Sweep:
        teams = min(max(teams, least_teams), length)
        return Sweep(ceil_div(starts * teams, threads) * (_PER_START + per_step * ceil_div(length, teams)), teams)

    starts = chunks // length
    return min(with_teams(rounds * threads // starts) for rounds in (1, 2, 3))


class BoxLayout(NamedTuple):
    """Says how a box lies in shared memory.

    `sizes`, `extents` and `pitches` are for channel, depth, row and column. A size of 0 is a run-time one.

    `strides` are in that order too, and empty unless the tensor is a slice.
    """

    sizes: Shape
    extents: Shape
    pitches: Shape
    run_level: int
    aligned: bool
    runs: int
    run_bytes: int
    nbytes: int
    channels_last: bool
    strides: Shape

    @property
    def chunks(self) -> int:
        return self.runs * ceil_div(self.run_bytes + (0 if self.aligned else CHUNK_BYTES - 1), CHUNK_BYTES)

    @property
    def run_alignment(self) -> int:
        """Returns the bytes to which every run's start in the tensor is aligned, if the sizes are known."""
        axis = (self.run_level + self.channels_last) % 4
        return self.run_bytes // self.extents[axis] * math.gcd(self.extents[axis], self.sizes[axis])

    @property
    def constants(self) -> tuple[int, ...]:
        return (self.run_level, self.aligned, *self.sizes, *self.extents, *self.pitches, *self.strides)

    def fields(self, threads: int) -> tuple[int, ...]:
        """Returns the fields of box.cuh's BoxLayout, for a kernel that takes them at run time."""
        by_level = (*self.extents[1:], self.extents[0]) if self.channels_last else self.extents
        weights = [math.prod(by_level[level + 1 :]) if level == self.run_level else 0 for level in range(4)]
        counts = [*(by_level[level] if level < self.run_level else 1 for level in range(3)), self.chunks // self.runs]
        # Threads that are side by side must still copy chunks that are.
        sweeps = {level: sweep(self.chunks, counts[level], threads) for level in range(3) if counts[level] > 1}
        sweeps[3] = sweep(self.chunks, counts[3], threads, least_teams=8)
        swept = min(sweeps, key=sweeps.__getitem__)
        starts = [sweeps[swept].teams if level == swept else count for level, count in enumerate(counts)]
        sweeping = counts[3], *(level == swept for level in range(4)), starts[swept], math.prod(starts)
        return *self.sizes, *self.extents, *self.pitches, *weights, *sweeping, *divisors(starts[1:])


def lay_out(
    sizes: Shape,
    extents: Shape,
    channels_last: bool,
    itemsize: int,
    alignment: int,
    regular: bool,
    skewed: int | None = None,
    strides: Shape = (),
) -> BoxLayout:
    """Works out the pitches of a box in shared memory, and the runs in which it is copied.

    `regular` says, for the innermost axis that is cut, whether every box begins at a multiple of its extent.

    The pitch of the axis `skewed` is kept off even numbers of chunks, which would put its steps in the same banks.
    """
    chunk = CHUNK_BYTES // itemsize
    order = (1, 2, 3, 0) if channels_last else (0, 1, 2, 3)
    run_level = max((level for level, axis in enumerate(order) if extents[axis] != sizes[axis]), default=0)
    if skewed is not None and math.prod(sizes[axis] for axis in order[order.index(skewed) + 1 :]) % (2 * chunk) == 0:
        run_level = max(run_level, order.index(skewed) + 1)
    dense_level = _dense_level(sizes, strides, order) if strides else 0
    run_level = max(run_level, dense_level)
    run_axis = order[run_level]
    # A run that reaches from one gap to the next is as aligned as the slice, whatever its length.
    fills = run_level == dense_level > 0 and extents[run_axis] == sizes[run_axis]
    inner = math.prod(sizes[axis] for axis in order[run_level + 1 :])
    aligned = alignment >= CHUNK_BYTES and (
        fills
        or inner % chunk == 0
        or (regular and sizes[run_axis] > 0 and inner * math.gcd(sizes[run_axis], extents[run_axis]) % chunk == 0)
    )

    pitches = [0] * 4
    stride = span = 1  # of the axis at hand: in the tensor, and the least it can be in shared memory
    for level in range(3, -1, -1):
        axis = order[level]
        stride = strides[axis] if strides else stride
        pitches[axis] = span + (stride - span) % chunk if level < run_level else span
        if axis == skewed and level < run_level and pitches[axis] // chunk % 2 == 0:
            pitches[axis] += chunk
        # Behind a run-time size, box.cuh adds up to a chunk to the pitch.
        most = pitches[axis] + (chunk - 1 if sizes[3] == 0 and level < 3 and not channels_last else 0)
        span += most * (extents[axis] - 1)
        if level == run_level and not aligned:
            span += chunk - 1  # Whole chunks are copied, so no two runs may share one.
        stride *= sizes[axis]
    runs = math.prod(extents[axis] for axis in order[:run_level])
    run_bytes = inner * extents[run_axis] * itemsize
    nbytes = round_up(span * itemsize, CHUNK_BYTES)
    return BoxLayout(
        sizes, extents, tuple(pitches), run_level, aligned, runs, run_bytes, nbytes, channels_last, strides
    )


def _dense_level(sizes: Shape, strides: Shape, order: Shape) -> int:
    """Returns the level from which the axes inward have no gaps."""
    for level in (2, 1, 0):
        axis, packed = order[level], math.prod(sizes[inner] for inner in order[level + 1 :])
        if sizes[axis] != 1 and strides[axis] != packed:
            return level + 1
    return 0
