"""How a norm's tensor is shared out among blocks and threads. norm_sweep.cuh explains the terms."""

import math
from collections.abc import Iterator
from struct import pack
from typing import NamedTuple

from pycudnn._core.dtypes import ITEMSIZE, accumulator
from pycudnn._core.strides import ceil_div, even_share, power_of_two_below, round_up
from pycudnn._gpu.device import LaunchShape, Limits
from pycudnn._gpu.launch.elementwise import divisor, index_type
from pycudnn._norm.problem import NormProblem

# The threads of a block of the split kernels.
THREADS = 256
# A wider slab would have more partial totals. Channels-last, this many vectors make runs of 512 bytes.
_MOST_ACROSS = 32
# With fewer turns, a thread would spend more on its columns than on its steps.
_FEWEST_TURNS = 4
# Vectors of this many bytes are as good as wider ones that overhang the planes.
_ENOUGH_VECTOR_BYTES = 8
_NOTHING_KEPT = 2**32 - 1
WAVES = 1


class Walk(NamedTuple):
    """What the kernels are compiled for. All sizes come at run time."""

    channels_last: bool
    vector: int
    is_ragged: bool = False
    index: str = "unsigned"

    @property
    def columns_per_thread(self) -> int:
        return self.vector if self.channels_last else 1

    @property
    def most_resident_threads(self) -> int:
        """A thread with several columns needs up to 128 registers, and one with a single column half of that."""
        return 512 if self.channels_last or self.is_ragged else 1024


class Tiling(NamedTuple):
    samples: int
    steps: int
    columns: int
    plane_size: int = 1
    plane_steps: int = 1
    across: int = 1
    along: int = 1
    slabs: int = 1
    partitions: int = 1
    first_kept: int = _NOTHING_KEPT
    kept_at: int = 0
    shared_bytes: int = 0

    @property
    def turns(self) -> int:
        """How many steps a thread takes at most."""
        return ceil_div(self.steps, self.along * self.partitions)

    @property
    def launch_shape(self) -> LaunchShape:
        return LaunchShape(self.samples * self.partitions * self.slabs, self.across * self.along, self.shared_bytes)

    def packed(self) -> bytes:
        """Returns the kernels' Tiling."""
        planes = self.steps, self.plane_size, self.plane_steps, *divisor(min(self.plane_steps, 2**31))
        blocks = self.columns, self.across, self.along, self.slabs, self.partitions, self.first_kept, self.kept_at
        return pack("3q10I", *planes, *blocks)


def walk_for(problem: NormProblem, is_resident: bool) -> Walk:
    itemsize, channels, plane_size = ITEMSIZE[problem.dtype], problem.channels, problem.plane_size
    widest, size = problem.alignment // itemsize, math.prod(problem.shape)
    if plane_size == 1 or (problem.channels_last and channels > 1):
        # Several positions make one step where the channels alone do not fill whole vectors.
        may_join = not is_resident and channels < 2**16
        walk = Walk(True, math.gcd(size // problem.samples if may_join else channels, widest))
    else:
        even, wide = math.gcd(plane_size, widest), math.gcd(size, widest, power_of_two_below(plane_size))
        is_ragged = wide > even and even * itemsize < _ENOUGH_VECTOR_BYTES
        walk = Walk(False, wide if is_ragged else even, is_ragged)
    return walk._replace(index=index_type(_whole(problem, walk).steps))


def totals_bytes(problem: NormProblem, columns: int = 1) -> int:
    """Returns the size of the kernels' Totals. A Pair is two thirds of one for a single column."""
    return (2 * columns + 1) * ITEMSIZE[accumulator(problem.dtype)]


def split_tiling(problem: NormProblem, walk: Walk) -> Tiling:
    """Returns the tiling of norm_reduce and norm_apply, still with one partition."""
    whole = _whole(problem, walk)
    sides = whole.columns // walk.columns_per_thread
    if walk.channels_last:
        # An even number of vectors ends where a sector does.
        across = sides if sides <= _MOST_ACROSS else round_up(even_share(sides, _MOST_ACROSS), 2)
        along = min(THREADS // across, whole.steps)
    else:
        along = min(_lanes_for(whole.steps), THREADS)
        across = min(THREADS // along, sides)
    return whole._replace(across=across, along=along, slabs=ceil_div(sides, across))


def partitioned(tiling: Tiling, capacity: int) -> Tiling:
    """Cuts the steps into the partitions that best fill a GPU which holds so many blocks at a time."""
    blocks, most = tiling.samples * tiling.slabs, ceil_div(tiling.turns, _FEWEST_TURNS)

    def duration(partitions: int) -> float:
        # A wave that is at least half full still draws all the memory's bandwidth.
        waves, rest = divmod(blocks * partitions, capacity)
        return (waves + (rest and max(rest / capacity, 0.5))) / partitions * (1 + 0.01 * waves)

    filling = min(max(WAVES * capacity // blocks, 1), most)
    return tiling._replace(partitions=min(range(filling, min(filling + 4, most) + 1), key=duration))


def merge_tiling(problem: NormProblem, samples: int, groups: int, partials: int) -> Tiling:
    """Returns the tiling of norm_merge, for sets that each have so many partial totals."""
    along = min(_lanes_for(partials), THREADS)
    across = min(THREADS // along, groups)
    tiling = Tiling(samples, partials, groups, across=across, along=along, slabs=ceil_div(groups, across))
    return tiling._replace(shared_bytes=across * along * totals_bytes(problem))


def resident_tilings(problem: NormProblem, walk: Walk, limits: Limits) -> Iterator[Tiling]:
    """Yields the ways to give each block of norm_resident whole sets."""
    whole, per_thread = _whole(problem, walk), walk.columns_per_thread
    sides, narrowest = whole.columns // per_thread, math.lcm(problem.group_size, per_thread) // per_thread
    for across in dict.fromkeys(min(narrowest << doublings, sides) for doublings in range(7)):
        budgets = (threads for threads in (256, 512, 1024) if across <= threads <= walk.most_resident_threads)
        for along in dict.fromkeys(min(threads // across, whole.steps) for threads in budgets):
            tiling = whole._replace(across=across, along=along, slabs=ceil_div(sides, across))
            if (
                tiling := _with_shared_memory(tiling, problem, walk, limits)
            ).shared_bytes <= limits.shared_bytes_per_block:
                yield tiling


def kept_bytes_per_turn(tiling: Tiling, problem: NormProblem, walk: Walk) -> int:
    """The forward pass keeps x, and the backward pass a gradient too."""
    return tiling.across * tiling.along * walk.vector * ITEMSIZE[problem.dtype] * (1 + problem.is_backward)


def _with_shared_memory(tiling: Tiling, problem: NormProblem, walk: Walk, limits: Limits) -> Tiling:
    lanes = tiling.across * tiling.along * totals_bytes(problem, walk.columns_per_thread)
    kept_at = round_up(lanes + 2 * tiling.across * walk.columns_per_thread * totals_bytes(problem), 16)
    per_turn = kept_bytes_per_turn(tiling, problem, walk)
    kept = min(max(limits.shared_bytes_per_block - kept_at, 0) // per_turn, tiling.turns)
    first_kept = tiling.turns - kept if tiling.turns < _NOTHING_KEPT else _NOTHING_KEPT
    return tiling._replace(first_kept=first_kept, kept_at=kept_at, shared_bytes=kept_at + kept * per_turn)


def _whole(problem: NormProblem, walk: Walk) -> Tiling:
    """Returns the tensor's steps and columns, not yet shared out."""
    planes, plane_size = problem.shape[0] // problem.samples, problem.plane_size
    if walk.channels_last:
        columns = math.lcm(problem.channels, walk.vector)
        return Tiling(problem.samples, planes * plane_size * problem.channels // columns, columns)
    longest_lead = walk.vector - math.gcd(plane_size, walk.vector)
    plane_steps = ceil_div(longest_lead + plane_size, walk.vector)
    return Tiling(problem.samples, planes * plane_steps, problem.channels, plane_size, plane_steps)


def _lanes_for(steps: int) -> int:
    return 1 << (ceil_div(steps, _FEWEST_TURNS) - 1).bit_length()
