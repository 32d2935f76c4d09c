"""Predicts a tiling's time, so that a good one is picked without timing any.

A multiprocessor has three budgets: instruction slots, shared-memory cycles and its share of the memory
bandwidth. `Work` counts what a tiling asks of each, `Schedule` how a grid spreads it, and `Weights` says how
the counts become time.
"""

from typing import NamedTuple

from pycudnn._conv.families.depthwise import weights
from pycudnn._conv.families.depthwise.counts import SCHEDULERS, Schedule, Work, schedule_of, work_of
from pycudnn._conv.families.depthwise.tiling import Tiling
from pycudnn._conv.task import Task
from pycudnn._core.strides import even_share
from pycudnn._gpu.device import Limits

# How nearly the two limits on memory traffic combine as a true maximum.
_MEMORY_SHARPNESS = 6
# How often a grid may fill the device.
_WAVES = (0.5, 0.75, 1, 2, 4, 8, 32)


class Weights(NamedTuple):
    """Says what each count costs, mostly in cycles. weights.py has the values."""

    product: float
    long_code: float
    deep: float
    conversion: float
    access: float
    check: float
    sweep: float
    chunk: float
    awkward_chunk: float
    item: float
    weight_load: float
    few_warps: float
    few_blocks: float
    warp_skew: float
    block_skew: float
    imbalance: float
    shared: float
    read_byte: float
    written_byte: float
    halo_byte: float
    torn_sector: float
    torn_line: float
    staged_mib: float
    drift: float
    own_read_byte: float
    own_written_byte: float
    round_trip: float
    overlap: float
    last_wave_gap: float
    ramp: float
    unbuffered: float
    refill: float
    reduced_value: float
    partial_sum: float
    serial_sum: float
    fold: float
    fold_step: float
    conflict: float
    wave: float
    lone_wave: float
    second_wave: float
    code: float
    launch: float


FITTED = weights.by_layout(Weights, weights.TILED)


def cycles(work: Work, schedule: Schedule, w: Weights) -> float:
    """Takes arrays as well as numbers, so that fitting can use it."""
    uneven = 1 + w.imbalance * schedule.imbalance
    issue, memory = _issue_cycles(work, schedule, w) * uneven, _memory_cycles(work, schedule, w)
    steady = smooth_maximum(w.overlap, memory, issue, w.shared * work.shared_cycles * uneven)
    # The first load and the last arithmetic overlap with nothing. With one buffer, only other blocks hide the rest.
    exposed = w.ramp / schedule.depth + w.unbuffered * schedule.unbuffered / schedule.blocks
    reduction = (
        w.reduced_value * schedule.reduced_values
        + w.partial_sum * schedule.partial_sums
        + w.serial_sum * schedule.serial_sums
        + w.fold * schedule.folds
        + w.fold_step * schedule.fold_steps
    )
    waves = (w.wave + w.lone_wave / schedule.blocks) * schedule.waves + w.second_wave * schedule.has_second_wave
    starts = waves + w.conflict * schedule.conflicts + w.code * work.code_size + w.launch
    pauses = exposed * issue * memory / (issue + memory)
    stalls = w.last_wave_gap * schedule.last_wave_gap + w.refill * schedule.refills
    return steady * (1 + stalls) + pauses + reduction + starts


def smooth_maximum(sharpness: float, first: float, *others: float) -> float:
    """Combines times that overlap imperfectly. A sharpness of 1 gives their sum, and a high one nearly the largest."""
    maximum: float = first * (1 + sum((other / first) ** sharpness for other in others)) ** (1 / sharpness)
    return maximum


def _issue_cycles(work: Work, schedule: Schedule, w: Weights) -> float:
    instructions = (
        work.products * (w.product + w.long_code * work.code_size**2)
        + w.conversion * work.conversions
        + w.access * work.accesses
        + w.check * work.checks
        + w.sweep * work.sweeps
        + w.chunk * work.chunks
        + w.awkward_chunk * work.awkward_chunks
        + w.item * work.item_warps
        + w.weight_load * schedule.weight_loads
    )
    skew = w.warp_skew * schedule.warp_skew + w.block_skew * schedule.block_skew
    idle = w.few_warps / schedule.warps + w.few_blocks / schedule.blocks + skew
    return instructions / SCHEDULERS * (1 + idle + w.deep * work.is_deep)


def _memory_cycles(work: Work, schedule: Schedule, w: Weights) -> float:
    """Returns the longer of a share of the whole device's traffic, and the busiest multiprocessor's own traffic."""
    share = (1 + w.staged_mib * schedule.staged_mib + w.drift * schedule.drift) * (
        w.read_byte * work.read_bytes
        + w.written_byte * work.written_bytes
        + w.halo_byte * work.halo_bytes
        + w.torn_sector * work.torn_sectors
        + w.torn_line * work.torn_lines
    )
    own = w.own_read_byte * (work.read_bytes + work.halo_bytes) + w.own_written_byte * work.written_bytes
    busiest = own * (1 + schedule.imbalance) + w.round_trip * schedule.round_trips
    return smooth_maximum(_MEMORY_SHARPNESS, share, busiest)


def reading_cycles(nbytes: int, limits: Limits) -> float:
    """Returns the cycles of a kernel that does little but read so much, and of a fold."""
    w = FITTED[False]
    return w.read_byte * nbytes / limits.multiprocessors + w.launch + w.fold


def best_grid(tiling: Tiling, task: Task, limits: Limits, resident: int) -> tuple[float, int]:
    """Returns the least predicted cycles, and into how many partitions each group block's items are split for that.

    A small grid reads weights and writes partial sums least often. More waves even out the differences between
    multiprocessors.
    """
    items, work, w = tiling.items(task), work_of(tiling, task, limits), FITTED[task.channels_last]
    counts = grids(tiling, items, limits, resident)
    return min((cycles(work, schedule_of(tiling, items, limits, resident, count), w), count) for count in counts)


def grids(tiling: Tiling, items: int, limits: Limits, resident: int) -> set[int]:
    return {partitions_for(max(int(resident * waves), 1), tiling, items, limits) for waves in _WAVES}


def partitions_for(blocks: int, tiling: Tiling, items: int, limits: Limits) -> int:
    """Returns the partitions of a grid that gives each multiprocessor about so many blocks, with equal work."""
    return even_share(items, min(max(blocks * limits.multiprocessors // tiling.group_blocks, 1), items))


def cost_terms(tiling: Tiling, task: Task, limits: Limits, resident: int, partitions: int) -> tuple[Work, Schedule]:
    return work_of(tiling, task, limits), schedule_of(tiling, tiling.items(task), limits, resident, partitions)
