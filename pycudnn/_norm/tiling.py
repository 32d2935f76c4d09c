"""Shares out a norm's tensor among blocks and threads. norm_sweep.cuh explains the terms."""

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
# A wider slab would have more partial totals. Across columns, this many vectors make runs of 512 bytes.
_MOST_ACROSS = 32
# With fewer turns, a thread would spend more on its columns than on its steps.
_FEWEST_TURNS = 4
# Vectors of this many bytes are as good as wider ones that overhang the planes.
_ENOUGH_VECTOR_BYTES = 8
# In a batch of at least so many samples, each position of a plane this small may be a column.
_LARGE_BATCH, _SMALL_PLANE = 32, 512
_NOTHING_KEPT = 2**32 - 1


class Walk(NamedTuple):
    """Says how threads walk through the tensor. The kernels are compiled for this, and take all sizes at run time."""

    across_columns: bool
    vector: int
    is_ragged: bool = False
    index_type: str = "unsigned"

    @property
    def columns_per_thread(self) -> int:
        return self.vector if self.across_columns else 1

    @property
    def most_resident_threads(self) -> int:
        """Returns the largest block. A thread with several columns needs up to 128 registers, and any other 64."""
        return 512 if self.across_columns or self.is_ragged else 1024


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
        """Returns how many steps a thread takes at most."""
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
    itemsize, plane_size, size = ITEMSIZE[problem.dtype], problem.plane_size, math.prod(problem.shape)
    widest = problem.alignment // itemsize
    even = math.gcd(plane_size, widest)
    is_small = problem.groups is None and problem.shape[0] >= _LARGE_BATCH and plane_size <= _SMALL_PLANE
    if plane_size == 1 or _has_adjacent_channels(problem) or (is_small and even < widest and problem.channels < 2**16):
        width = problem.channels * (1 if _has_adjacent_channels(problem) else plane_size)
        # Several rows make one step where one alone does not fill whole vectors.
        walk = Walk(True, math.gcd(width if is_resident or width >= 2**16 else size // problem.samples, widest))
    else:
        wide = math.gcd(size, widest, power_of_two_below(plane_size))
        is_ragged = wide > even and even * itemsize < _ENOUGH_VECTOR_BYTES
        walk = Walk(False, wide if is_ragged else even, is_ragged)
    return walk._replace(index_type=index_type(_whole(problem, walk).steps))


def channel_width(problem: NormProblem, walk: Walk) -> int:
    """Returns how many columns each channel has."""
    return problem.plane_size if walk.across_columns and not _has_adjacent_channels(problem) else 1


def loads_in_flight(problem: NormProblem, walk: Walk) -> int:
    """Returns how many loads a thread starts at once. It takes more if they are short or the threads few."""
    is_short = walk.vector * ITEMSIZE[problem.dtype] < 16
    return 8 if is_short or (walk.across_columns and problem.is_backward) else 4


def pair_bytes(problem: NormProblem) -> int:
    return 2 * ITEMSIZE[accumulator(problem.dtype)]


def totals_bytes(problem: NormProblem) -> int:
    return pair_bytes(problem) * (1 if problem.is_backward else 2)


def exchange_bytes(problem: NormProblem, walk: Walk, tiling: Tiling, merges: bool) -> int:
    """Returns the shared memory that norm_columns.cuh takes, for up to three pairs of a column or for the totals."""
    looking_up = (tiling.across | 1) * 3 * pair_bytes(problem)
    merging = (tiling.across * tiling.along | 1) * totals_bytes(problem)
    return walk.columns_per_thread * max(looking_up, merging * merges)


def split_tiling(problem: NormProblem, walk: Walk) -> Tiling:
    """Returns the tiling of norm_reduce and norm_apply, still with one partition."""
    whole = _whole(problem, walk)
    sides = whole.columns // walk.columns_per_thread
    if walk.across_columns:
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
        return (waves + (rest and max(rest / capacity, 0.5))) / partitions * (1 + 0.05 * (waves + (rest > 0)))

    filling = min(max(capacity // blocks, 1), most)
    return tiling._replace(partitions=min(range(filling, min(filling + 4, most) + 1), key=duration))


def merge_tiling(problem: NormProblem, sets: int, partials: int) -> Tiling:
    """Returns the tiling of norm_merge, for so many sets in a sample, which each have so many partial totals."""
    along = min(_lanes_for(partials), THREADS)
    across = min(THREADS // along, sets)
    tiling = Tiling(problem.samples, partials, sets, across=across, along=along, slabs=ceil_div(sets, across))
    return tiling._replace(shared_bytes=across * along * totals_bytes(problem))


def resident_tilings(problem: NormProblem, walk: Walk, limits: Limits) -> Iterator[Tiling]:
    """Yields the ways to give each block of norm_resident whole sets."""
    whole, per_thread = _whole(problem, walk), walk.columns_per_thread
    sides = whole.columns // per_thread
    narrowest = math.lcm(problem.group_size * channel_width(problem, walk), per_thread) // per_thread
    for across in dict.fromkeys(min(narrowest << doublings, sides) for doublings in range(7)):
        budgets = (threads for threads in (128, 256, 512, 1024) if across <= threads <= walk.most_resident_threads)
        for along in dict.fromkeys(min(threads // across, whole.steps) for threads in budgets):
            tiling = whole._replace(across=across, along=along, slabs=ceil_div(sides, across))
            tiling = _with_shared_memory(tiling, problem, walk, limits)
            if tiling.shared_bytes <= limits.shared_bytes_per_block:
                yield tiling


def _with_shared_memory(tiling: Tiling, problem: NormProblem, walk: Walk, limits: Limits) -> Tiling:
    pairs = tiling.across * walk.columns_per_thread * pair_bytes(problem)
    kept_at = round_up(exchange_bytes(problem, walk, tiling, merges=True) + pairs, 16)
    # The forward pass keeps x, and the backward pass a gradient too.
    per_turn = tiling.across * tiling.along * walk.vector * ITEMSIZE[problem.dtype] * (1 + problem.is_backward)
    kept = min(max(limits.shared_bytes_per_block - kept_at, 0) // per_turn, tiling.turns)
    first_kept = tiling.turns - kept if tiling.turns < _NOTHING_KEPT else _NOTHING_KEPT
    return tiling._replace(first_kept=first_kept, kept_at=kept_at, shared_bytes=kept_at + kept * per_turn)


def _has_adjacent_channels(problem: NormProblem) -> bool:
    return problem.channels_last and problem.channels > 1


def _whole(problem: NormProblem, walk: Walk) -> Tiling:
    """Returns the tensor's steps and columns, not yet shared out."""
    planes, plane_size = problem.shape[0] // problem.samples, problem.plane_size
    if walk.across_columns:
        columns = math.lcm(problem.channels * channel_width(problem, walk), walk.vector)
        return Tiling(problem.samples, planes * plane_size * problem.channels // columns, columns)
    longest_lead = walk.vector - math.gcd(plane_size, walk.vector)
    plane_steps = ceil_div(longest_lead + plane_size, walk.vector)
    return Tiling(problem.samples, planes * plane_steps, problem.channels, plane_size, plane_steps)


def _lanes_for(steps: int) -> int:
    return 1 << (ceil_div(steps, _FEWEST_TURNS) - 1).bit_length()
