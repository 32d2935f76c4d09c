"""Counts what a tiling asks of a multiprocessor. cost.py turns the counts into time."""

import math
from collections import Counter
from typing import NamedTuple

from pycudnn._conv.families.box import BoxLayout
from pycudnn._conv.families.depthwise.tiling import Tiling
from pycudnn._conv.task import Task
from pycudnn._core.dtypes import ITEMSIZE
from pycudnn._core.strides import ceil_div
from pycudnn._gpu.device import SECTOR_BYTES, WARP, Limits

SCHEDULERS = 4
_BANKS = 32
_LINE_BYTES = 128


class Work(NamedTuple):
    """Counts one multiprocessor's work over the whole task. Instructions are counted once for each warp."""

    products: float
    # Thousands of products in the unrolled code.
    code_size: float
    # Whether the filter has taps in depth.
    is_deep: float
    conversions: float
    accesses: float
    checks: float
    sweeps: float
    chunks: float
    awkward_chunks: float
    item_warps: float
    shared_cycles: float
    read_bytes: float
    written_bytes: float
    halo_bytes: float
    # Sectors and cache lines that a run shares with its neighbour.
    torn_sectors: float
    torn_lines: float


class Schedule(NamedTuple):
    """Describes how a grid spreads that work over a multiprocessor's time."""

    # So many are resident at once.
    warps: float
    blocks: float
    staged_mib: float
    # How unevenly warps fall on the schedulers: all the resident ones, and those of one block.
    warp_skew: float
    block_skew: float
    waves: float
    has_second_wave: float
    # Items that follow one another, and how often a block waits for memory if it does nothing else.
    depth: float
    round_trips: float
    # The logarithm of a block's items. Blocks that live long drift apart, and the slowest ends the kernel.
    drift: float
    # Shares of the time lost to uneven partitions, and to a last wave that is not full.
    imbalance: float
    last_wave_gap: float
    # Whether a block has one item in shared memory at a time, and whether it then waits for another.
    unbuffered: float
    refills: float
    # What every block pays once.
    conflicts: float
    weight_loads: float
    reduced_values: float
    partial_sums: float
    serial_sums: float
    folds: float
    fold_steps: float


def schedule_of(tiling: Tiling, items: int, limits: Limits, resident: int, partitions: int) -> Schedule:
    thread, multiprocessors = tiling.thread, limits.multiprocessors
    blocks = partitions * tiling.group_blocks / multiprocessors
    per_block, most_blocks = ceil_div(items, partitions), math.ceil(blocks)
    at_once, warps = min(resident, most_blocks), ceil_div(tiling.threads, WARP)
    waves, stages = most_blocks / at_once, min(tiling.stages, per_block)
    depth = per_block * math.ceil(waves)
    return Schedule(
        warps=at_once * warps,
        blocks=at_once,
        staged_mib=at_once * stages * tiling.stage_bytes / 2**20,
        warp_skew=_skew(at_once * warps),
        block_skew=_skew(warps),
        waves=waves,
        has_second_wave=waves > 1,
        depth=depth,
        round_trips=depth / stages,
        drift=math.log(per_block),
        imbalance=per_block * most_blocks * multiprocessors / (items * tiling.group_blocks) - 1,
        last_wave_gap=(math.ceil(waves) - waves) / waves,
        unbuffered=stages == 1,
        refills=stages == 1 < per_block,
        conflicts=blocks * warps * thread.slab_weights * (_weight_conflicts(tiling) - 1),
        weight_loads=blocks * thread.writes * warps * thread.slab_weights,
        reduced_values=blocks * thread.reduces * tiling.block_weights * tiling.slots,
        partial_sums=blocks * thread.reduces * tiling.block_weights,
        serial_sums=waves * thread.reduces * tiling.slots * ceil_div(tiling.block_weights, tiling.threads),
        folds=thread.reduces,
        fold_steps=thread.reduces * math.log2(partitions),
    )


def _skew(warps: int) -> float:
    return -warps % SCHEDULERS / warps


def work_of(tiling: Tiling, task: Task, limits: Limits) -> Work:
    thread = tiling.thread
    _, rows, columns = thread.axes
    itemsize = ITEMSIZE[task.dtype]
    items = tiling.items(task) * tiling.group_blocks / limits.multiprocessors
    warps = ceil_div(tiling.threads, WARP)
    tiles = items * warps * ceil_div(math.prod(tiling.tiles), tiling.slots)
    sweeps = tiles * (thread.slabs // thread.slab_threads)
    sweeps *= _share_not_skipped(tiling)

    tile_channels, window_channels = (thread.lane_groups * count for count in thread.per_group)
    tile_vector, window_vector = (
        channels & -channels if task.channels_last else spread
        for channels, spread in zip((tile_channels, window_channels), thread.spreads, strict=True)
    )
    window_values = sweeps * rows.work[1] * columns.work[1] * window_channels
    tile_values = tiles * rows.tile * columns.tile * tile_channels
    window_accesses, tile_accesses = window_values / window_vector, tile_values / tile_vector
    slab_loads = sweeps * thread.slab_weights if thread.writes and thread.slabs > 1 else 0
    staged_tiles = thread.reduces + (thread.writes and not task.channels_last)
    boxes = [tiling.window_box] + [tiling.tile_box] * staged_tiles
    chunks = items * sum(box.chunks for box in boxes) / WARP

    shared_cycles = window_accesses * _wavefronts(tiling, tiling.window_box, window_vector * itemsize, True)
    if staged_tiles:
        shared_cycles += (
            tile_accesses * staged_tiles * _wavefronts(tiling, tiling.tile_box, tile_vector * itemsize, False)
        )
    tile_bytes, window_bytes = (
        tensor.nbytes / limits.multiprocessors for tensor in (task.x, task.y)[:: 1 if thread.in_x else -1]
    )
    moved = [tiling.window_box] + [tiling.tile_box] * (thread.writes + thread.reduces)
    return Work(
        products=sweeps * thread.products * (2 if itemsize == 8 else 1),
        code_size=thread.products / 1000,
        is_deep=thread.axes[0].slabs > 1,
        conversions=(window_values + tile_values * (thread.reduces + thread.writes / 2) + slab_loads) * (itemsize == 2),
        accesses=window_accesses + tile_accesses * (thread.writes + thread.reduces) + slab_loads,
        checks=sweeps * rows.work[1] * (columns.work[2] * window_channels / window_vector + 1),
        sweeps=sweeps,
        chunks=chunks,
        awkward_chunks=items * sum(box.chunks for box in boxes if not box.aligned) / WARP,
        item_warps=items * warps,
        shared_cycles=shared_cycles + slab_loads + 4 * chunks,
        read_bytes=window_bytes + tile_bytes * thread.reduces,
        written_bytes=tile_bytes * thread.writes,
        halo_bytes=max(items * tiling.window_box.runs * tiling.window_box.run_bytes - window_bytes, 0),
        torn_sectors=items * sum(_torn(box, SECTOR_BYTES) for box in moved),
        torn_lines=items * sum(_torn(box, _LINE_BYTES) for box in moved),
    )


def _torn(box: BoxLayout, unit_bytes: int) -> float:
    """Returns how many of a box's runs begin within such a unit of memory, on average."""
    return box.runs * (1 - math.gcd(box.run_alignment, unit_bytes) / unit_bytes)


def _share_not_skipped(tiling: Tiling) -> float:
    """Rows in the padding are skipped, which saves time as far as the threads of a warp agree on them."""
    thread = tiling.thread
    depths, rows, _ = thread.axes
    slots_in_warp = ceil_div(WARP, tiling.lanes) if thread.task.channels_last else WARP
    if slots_in_warp > tiling.slots and thread.slab_threads > 1:
        return 1.0
    disagreement = min((ceil_div(min(slots_in_warp, tiling.slots), tiling.tiles[2]) - 1) / rows.tiles, 1)
    inside = rows.share_inside * depths.share_inside
    # A thread that loops over the rows of the filter leaves out its own padding, whatever the others do.
    most = min(rows.window_size / rows.slabs, 1) if rows.rolled and thread.writes else 1
    return inside + max(most - inside, 0) * disagreement


def _weight_conflicts(tiling: Tiling) -> int:
    """Lanes read their weights a whole filter apart. With an even number of taps, that is few banks."""
    thread = tiling.thread
    words = thread.lane_groups * thread.multiplier * thread.task.taps * ITEMSIZE[thread.task.dtype] // 4
    lanes = min(tiling.lanes, WARP if thread.task.channels_last else ceil_div(WARP, tiling.slots))
    return max(lanes * math.gcd(words, _BANKS) // _BANKS, 1) if words else 1


def _wavefronts(tiling: Tiling, box: BoxLayout, access_bytes: int, is_window: bool) -> int:
    """Returns the cycles that one access by the first warp takes: the most words that it wants from one bank."""
    thread = tiling.thread
    itemsize, lanes, places = ITEMSIZE[thread.task.dtype], tiling.lanes, tiling.slots * thread.slab_threads
    lane_pitch = thread.lane_groups * thread.per_group[is_window] * box.pitches[0]
    warp = range(min(WARP, tiling.threads))
    starts = [
        _start_of(place, tiling, box, is_window)
        for place in range(ceil_div(len(warp), lanes) if thread.task.channels_last else min(len(warp), places))
    ]
    if thread.task.channels_last:
        elements = [starts[index // lanes] + index % lanes * lane_pitch for index in warp]
    else:
        elements = [starts[index % places] + index // places * lane_pitch for index in warp]
    words = {itemsize * element // 4 + word for word in range(max(access_bytes // 4, 1)) for element in elements}
    return max(Counter([word % _BANKS for word in words]).values())


def _start_of(place: int, tiling: Tiling, box: BoxLayout, is_window: bool) -> int:
    """Returns where the first lane's tile or window begins in the box. `place` counts slots, and then slabs."""
    depths, rows, columns = tiling.thread.axes
    slab, slot = divmod(place, tiling.slots)
    rest, w = divmod(slot, tiling.tiles[2])
    d, h = divmod(rest, tiling.tiles[1])
    h, w = rows.tile_start(h), columns.tile_start(w)
    if is_window:
        d = depths.window_start(d) + slab // rows.slabs
        h, w = rows.window_start(h) + slab % rows.slabs, columns.window_start(w)
    return d * box.pitches[1] + h * box.pitches[2] + w * box.pitches[3]
