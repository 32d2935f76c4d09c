"""Estimates how long a norm's kernels take, in microseconds, to choose between them.

The numbers were fitted to timings of the layers of tools/bench/norms.py on an H200. There, the choice that they give
is on average 1% slower than the best.
"""

import math

from pycudnn._core.dtypes import ITEMSIZE
from pycudnn._core.strides import ceil_div
from pycudnn._gpu.device import Limits
from pycudnn._norm.problem import NormProblem
from pycudnn._norm.tiling import Tiling, Walk, channel_width, loads_in_flight

# In bytes a microsecond: the share of one multiprocessor while all are busy, and what it can take alone.
_SPLIT_SHARE, _RESIDENT_SHARE, _ALONE = 31_000, 24_600, 60_700
_CACHE_LINE = 128
# norm_columns.cuh merges so many entries between two barriers.
_AT_ONCE = 8


def split_us(problem: NormProblem, walk: Walk, limits: Limits) -> float:
    overhang = walk.is_ragged * (0.15 + 100 / problem.plane_size)
    moved = problem.nbytes * (5 if problem.is_backward else 3) * (1 + overhang)
    return 7.6 + 1.5 * _has_extra_launch(problem) + moved / (_SPLIT_SHARE * limits.multiprocessors)


def resident_us(problem: NormProblem, walk: Walk, tiling: Tiling, limits: Limits) -> float:
    """Combines the times of the memory, of the busiest multiprocessor and of the waits within a block."""
    (blocks, threads, shared_bytes), inputs = tiling.launch_shape, 1 + problem.is_backward
    sweeps = 1 + min(tiling.first_kept / tiling.turns, 1)
    moved = problem.nbytes * (1 + inputs * sweeps)
    is_strided = walk.across_columns and tiling.slabs > 1
    waste = max(_CACHE_LINE / (tiling.across * walk.vector * ITEMSIZE[problem.dtype]) - 1, 0) * is_strided
    memory = moved * (1 + 0.29 * waste) / (_RESIDENT_SHARE * limits.multiprocessors)

    most_blocks = ceil_div(blocks, limits.multiprocessors)
    block = moved / blocks / _ALONE * (1 + 0.49 * waste) * (1 + 3.8 * walk.is_ragged)
    multiprocessor = most_blocks * (block + threads / 174 * (1 + 0.17 * walk.across_columns))

    registers = limits.registers_per_multiprocessor // walk.most_resident_threads
    waves = ceil_div(most_blocks, max(limits.resident_blocks(threads, registers, shared_bytes), 1))
    round_trips = sweeps * ceil_div(tiling.turns * inputs, loads_in_flight(problem, walk))
    lists = tiling.along, problem.group_size * channel_width(problem, walk)
    barriers = sum(math.ceil(math.log(length, _AT_ONCE)) for length in lists)
    waits = waves * (0.49 * round_trips + 1.38 * barriers + 0.21 * tiling.turns)
    return 1.3 + 0.4 * _has_extra_launch(problem) + math.cbrt(memory**3 + multiprocessor**3 + waits**3)


def _has_extra_launch(problem: NormProblem) -> bool:
    """Returns True for a group norm's backward pass, which sums its parameters' gradients in a launch of their own."""
    return problem.is_backward and problem.groups is not None
