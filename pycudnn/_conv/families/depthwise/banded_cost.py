"""Predicts a banding's time, in the terms and on the scale of cost.py."""

import math
from collections import Counter
from functools import lru_cache
from statistics import fmean
from typing import NamedTuple

from pycudnn._conv.families.depthwise import weights
from pycudnn._conv.families.depthwise.banding import OCTET, STRIPS, Banding, Planes
from pycudnn._conv.families.depthwise.cost import smooth_maximum
from pycudnn._conv.task import Task
from pycudnn._core.strides import ceil_div, even_share
from pycudnn._gpu.device import SECTOR_BYTES, Limits


class Work(NamedTuple):
    """Counts the work of one block for one item. Instructions are counted once for each warp."""

    products: float
    row_loads: float
    # A load is repeated where its rows share banks.
    replays: float
    band_loads: float
    output_octets: float
    diagonal_sums: float
    accesses: float
    turns: float
    # Separate runs of global memory.
    runs: float
    # Steps that the assembler may not interleave.
    lone_steps: float


class Schedule(NamedTuple):
    """Describes how a grid spreads the items over the busiest multiprocessor's time."""

    items: float
    # So many are resident at once.
    blocks: float
    warps: float
    # Items that follow one another.
    depth: float
    waves: float
    # What every block pays once.
    band_words: float
    # This is one multiprocessor's even share of the whole task.
    compulsory_bytes: float
    # That grows by so much if each channels-last run takes two whole sectors.
    narrow_bytes: float
    partial_sums: float
    folds: float


class Weights(NamedTuple):
    """Says what each count costs, mostly in cycles. weights.py has the values."""

    product: float
    row_load: float
    replay: float
    band_load: float
    output_octet: float
    diagonal_sum: float
    access: float
    turn: float
    lone_step: float
    few_warps: float
    run: float
    narrow_byte: float
    byte: float
    overlap: float
    few_blocks: float
    ramp: float
    band_word: float
    partial_sum: float
    wave: float
    barrier: float
    lone_barrier: float
    fold: float
    launch: float


FITTED = weights.by_layout(Weights, weights.BANDED)


def cycles(work: Work, schedule: Schedule, w: Weights) -> float:
    instructions = (
        w.product * work.products
        + w.row_load * work.row_loads
        + w.replay * work.replays
        + w.band_load * work.band_loads
        + w.output_octet * work.output_octets
        + w.diagonal_sum * work.diagonal_sums
        + w.access * work.accesses
        + w.turn * work.turns
        + w.lone_step * work.lone_steps
    )
    issue = schedule.items * instructions * (1 + w.few_warps / schedule.warps)
    # Memory takes the longer of a share of the whole device's traffic and the multiprocessor's own runs.
    share = w.byte * schedule.compulsory_bytes + w.narrow_byte * schedule.narrow_bytes
    memory = smooth_maximum(w.overlap, share, schedule.items * w.run * work.runs)
    steady = smooth_maximum(w.overlap, memory, issue)
    # The first load and the last arithmetic overlap with nothing.
    ramp = w.ramp * issue * memory / (issue + memory) / schedule.depth
    barriers = (w.barrier + w.lone_barrier / schedule.blocks) * schedule.depth
    starts = w.band_word * schedule.band_words + w.wave * schedule.waves + w.launch
    reduction = w.partial_sum * schedule.partial_sums + w.fold * schedule.folds
    return steady * (1 + w.few_blocks / schedule.blocks) + ramp + barriers + starts + reduction


def best_grid(banding: Banding, task: Task, limits: Limits, resident: int) -> tuple[float, int]:
    """Returns the least predicted cycles, and how many partitions of each channel block's items give them."""
    counts, w = grids(banding, banding.items(task), limits, resident), FITTED[task.channels_last]
    return min((cycles(*cost_terms(banding, task, limits, resident, count), w), count) for count in counts)


def grids(banding: Banding, items: int, limits: Limits, resident: int) -> set[int]:
    once = resident * limits.multiprocessors / banding.channel_blocks
    return {even_share(items, min(max(int(once * waves), 1), items)) for waves in (0.5, 1, 2, 3)}


def cost_terms(banding: Banding, task: Task, limits: Limits, resident: int, partitions: int) -> tuple[Work, Schedule]:
    blocks = ceil_div(partitions * banding.channel_blocks, limits.multiprocessors)
    per_block, at_once = float(ceil_div(banding.items(task), partitions)), min(blocks, resident)
    # Filling the ring moves windows, but computes nothing.
    per_block += (banding.slabs - 1) / 2
    nbytes = (task.x.nbytes + task.y.nbytes) / limits.multiprocessors
    return _work(banding, resident), Schedule(
        items=per_block * blocks,
        blocks=at_once,
        warps=at_once * banding.warps,
        depth=per_block * ceil_div(blocks, resident),
        waves=ceil_div(blocks, resident),
        band_words=blocks * banding.block_channels * banding.band_words,
        compulsory_bytes=nbytes,
        narrow_bytes=nbytes * task.channels_last * max(SECTOR_BYTES / banding.block_channels - 1, 0),
        partial_sums=banding.reduces * partitions * task.w.size / limits.multiprocessors,
        folds=banding.reduces,
    )


def _work(banding: Banding, resident: int) -> Work:
    (_, rows, columns), (products, row_loads) = banding.axes, banding.work
    channels, writes = banding.block_channels, not banding.reduces
    moved = [banding.window, *[banding.tile] * (1 + banding.adds_to_output)]
    return Work(
        products=channels * products,
        row_loads=channels * row_loads,
        replays=channels * row_loads * (_conflicts(banding.window.rows, banding.strips, banding.strip) - 1),
        band_loads=channels * writes * banding.filter_lines * len(banding.diagonals),
        output_octets=channels * banding.strip * banding.octets,
        diagonal_sums=channels * banding.reduces * banding.filter_lines * ceil_div(columns.taps, OCTET),
        accesses=banding.warps * sum(map(banding.accesses, moved)),
        turns=banding.warps * sum(map(banding.turns, moved)),
        runs=sum(_runs(banding, planes) for planes in moved),
        lone_steps=channels * banding.is_cramped(resident) * banding.slabs * (rows.taps + banding.strip) / 2,
    )


@lru_cache(1024)
def _conflicts(image_rows: int, strips: int, strip: int) -> float:
    """Returns how many of the eight rows of a matrix share banks, on average. The swizzle is that of planes.cuh."""
    firsts = [each // strips * image_rows + each % strips * strip for each in range(STRIPS)]
    matrices = ({row + step for row in half} for half in (firsts[:OCTET], firsts[OCTET:]) for step in range(OCTET))
    swizzle = math.gcd(strip, OCTET) - 1
    return fmean(max(Counter((row ^ row >> 3 & swizzle) % OCTET for row in rows).values()) for rows in matrices)


def _runs(banding: Banding, planes: Planes) -> int:
    """Returns how many separate runs of its tensor a box is."""
    columns = min(OCTET * planes.octets, planes.width)
    if banding.task.channels_last:
        return banding.images * planes.rows * columns
    channels = min(banding.block_channels, banding.task.groups)
    return banding.images * channels * (planes.rows if columns < planes.width else 1)
