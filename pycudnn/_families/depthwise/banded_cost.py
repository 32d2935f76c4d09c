"""Predicts a banding's time, in the terms and on the scale of cost.py."""

import math
from typing import NamedTuple

from pycudnn._families.depthwise.banding import OCTET, Banding, Planes
from pycudnn._runtime.device import Limits
from pycudnn._strides import ceil_div
from pycudnn._task import Task

_SECTOR_BYTES = 32


class Work(NamedTuple):
    """Of one block for one item. Instructions are counted once per warp."""

    products: float
    row_loads: float
    band_loads: float
    output_octets: float
    diagonal_sums: float
    accesses: float
    turns: float
    channels: float
    moved_bytes: float
    # Separate runs of global memory, and stores of less than a sector.
    runs: float
    partial_stores: float


class Schedule(NamedTuple):
    """How a grid spreads the items over the busiest multiprocessor's time."""

    items: float
    # Resident at once.
    blocks: float
    warps: float
    # Items that follow one another.
    depth: float
    waves: float
    # What every block pays once.
    band_words: float
    # Per multiprocessor, were the whole task shared out evenly.
    compulsory_bytes: float
    partial_sums: float
    folds: float


class Weights(NamedTuple):
    """Fitted by tools/tune_depthwise.py on an H200. Times are in cycles."""

    product: float = 0.883
    row_load: float = 2.25
    band_load: float = 0.273
    output_octet: float = 0.599
    diagonal_sum: float = 3.39
    access: float = 1.5
    turn: float = 5.83
    channel: float = 0.874
    few_warps: float = 2.38
    moved_byte: float = 0.00202
    run: float = 1.3
    partial_store: float = 1.1
    byte: float = 0.0457
    overlap: float = 1.6
    few_blocks: float = 0.272
    ramp: float = 1.69
    band_word: float = 0.114
    partial_sum: float = 0.747
    wave: float = 2040.0
    latency: float = 564.0
    fold: float = 2310.0
    launch: float = 627.0


_FITTED = Weights()


def cycles(work: Work, schedule: Schedule, w: Weights = _FITTED) -> float:
    instructions = (
        w.product * work.products
        + w.row_load * work.row_loads
        + w.band_load * work.band_loads
        + w.output_octet * work.output_octets
        + w.diagonal_sum * work.diagonal_sums
        + w.access * work.accesses
        + w.turn * work.turns
        + w.channel * work.channels
    )
    issue = schedule.items * instructions * (1 + w.few_warps / schedule.warps)
    moving = w.moved_byte * work.moved_bytes + w.run * work.runs + w.partial_store * work.partial_stores
    # Smooth maxima: of the multiprocessor's own way to memory and its share of the whole, then of that and issue.
    memory: float = ((schedule.items * moving) ** w.overlap + (w.byte * schedule.compulsory_bytes) ** w.overlap) ** (
        1 / w.overlap
    )
    steady: float = (issue**w.overlap + memory**w.overlap) ** (1 / w.overlap)
    # The first load and the last arithmetic overlap with nothing.
    ramp = w.ramp * issue * memory / (issue + memory) / schedule.depth
    starts = w.band_word * schedule.band_words + w.wave * schedule.waves + w.latency * schedule.depth + w.launch
    reduction = w.partial_sum * schedule.partial_sums + w.fold * schedule.folds
    return steady * (1 + w.few_blocks / schedule.blocks) + ramp + starts + reduction


def best_grid(banding: Banding, task: Task, limits: Limits, resident: int) -> tuple[float, int]:
    """The least predicted cycles, and into how many partitions each channel block's items are split for that."""
    items, once = banding.items(task), resident * limits.multiprocessors / banding.channel_blocks
    counts = {min(max(int(once * waves), 1), items) for waves in (0.5, 1, 2, 3)}
    even = {ceil_div(items, ceil_div(items, count)) for count in counts}
    return min((cycles(*demand(banding, task, limits, resident, count)), count) for count in even)


def demand(banding: Banding, task: Task, limits: Limits, resident: int, partitions: int) -> tuple[Work, Schedule]:
    blocks = ceil_div(partitions * banding.channel_blocks, limits.multiprocessors)
    per_block, at_once = ceil_div(banding.items(task), partitions), min(blocks, resident)
    return _work(banding), Schedule(
        items=per_block * blocks,
        blocks=at_once,
        warps=at_once * banding.warps,
        depth=per_block * ceil_div(blocks, resident),
        waves=ceil_div(blocks, resident),
        band_words=blocks * banding.block_channels * banding.band_words,
        compulsory_bytes=(task.x.nbytes + task.y.nbytes) / limits.multiprocessors,
        partial_sums=banding.reduces * partitions * task.w.size / limits.multiprocessors,
        folds=banding.reduces,
    )


def _work(banding: Banding) -> Work:
    (rows, columns), (products, row_loads) = banding.axes, banding.work
    channels, writes = banding.block_channels, not banding.reduces
    moved = [banding.window, *[banding.tile] * (1 + banding.accumulates)]
    sizes = [_runs(banding, planes) for planes in moved]
    return Work(
        products=channels * products,
        row_loads=channels * row_loads,
        band_loads=channels * writes * rows.taps * len(banding.diagonals),
        output_octets=channels * banding.strip * banding.octets,
        diagonal_sums=channels * banding.reduces * rows.taps * ceil_div(columns.taps, OCTET),
        accesses=banding.warps * sum(map(banding.accesses, moved)),
        turns=banding.warps * sum(map(banding.turns, moved)),
        channels=channels,
        moved_bytes=sum(map(math.prod, sizes)),
        runs=sum(count for count, _ in sizes),
        partial_stores=writes * sizes[-1][0] * (sizes[-1][1] < _SECTOR_BYTES),
    )


def _runs(banding: Banding, planes: Planes) -> tuple[int, int]:
    """How many separate runs of its tensor a box is, and the bytes of one."""
    channels, columns = min(banding.block_channels, banding.task.groups), min(OCTET * planes.octets, planes.width)
    if banding.task.channels_last:
        return banding.images * planes.rows * columns, 2 * channels
    if columns < planes.width:
        return banding.images * channels * planes.rows, 2 * columns
    return banding.images * channels, 2 * planes.rows * columns
