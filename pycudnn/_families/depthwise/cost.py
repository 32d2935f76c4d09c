"""Predicts a tiling's time, so that a good one is picked without timing any.

A multiprocessor has three budgets: instruction slots, shared-memory cycles and its share of the memory
bandwidth. `Work` counts what a tiling asks of each, `Schedule` how a grid spreads it, and `Weights` says how
the counts become time.
"""

import math
from collections import Counter
from typing import NamedTuple

from pycudnn._dtypes import ITEMSIZE
from pycudnn._families.box import BoxLayout
from pycudnn._families.depthwise.tiling import Tiling
from pycudnn._runtime.device import WARP, Limits
from pycudnn._strides import ceil_div, even_share
from pycudnn._task import Task

_BANKS = 32
_LINE_BYTES = 128
_WAVES = (0.5, 1, 2, 4, 8, 32)


class Work(NamedTuple):
    """Per multiprocessor, over the whole task. Instructions are counted once per warp."""

    products: float
    code_products: float
    conversions: float
    accesses: float
    checks: float
    tiles: float
    sweeps: float
    chunks: float
    awkward_chunks: float
    item_warps: float
    shared_cycles: float
    compulsory_bytes: float
    halo_bytes: float
    runs: float
    store_segments: float
    # Bytes in cache lines that a box shares with its neighbour.
    ragged_bytes: float
    # How far a block is from giving each of the four schedulers as many warps.
    warp_skew: float


class Schedule(NamedTuple):
    """How a grid spreads that work over a multiprocessor's time."""

    # Resident at once.
    warps: float
    blocks: float
    staged_bytes: float
    waves: float
    # Items that follow one another.
    depth: float
    # Shares of the time lost to uneven partitions, and to a last wave that is not full.
    imbalance: float
    last_wave_gap: float
    # What every block pays once.
    conflicts: float
    weight_loads: float
    reduced_values: float
    partial_sums: float
    serial_sums: float
    unbuffered: float


class Weights(NamedTuple):
    """Fitted by tools/tune_kernels.py. Times are in an H100's cycles. The defaults are for contiguous tensors."""

    product: float = 0.892
    long_code: float = 0.0697
    conversion: float = 1.57
    access: float = 1.27
    check: float = 1.24
    tile: float = 12.9
    sweep: float = 36.2
    chunk: float = 22.7
    awkward_chunk: float = 51.5
    item: float = 22.8
    conflict: float = 0.198
    wave: float = 71.2
    weight_load: float = 2.57
    few_warps: float = 2.85
    warp_skew: float = 0.35
    shared: float = 1.02
    byte: float = 0.0845
    halo_byte: float = 0.00622
    ragged_byte: float = 0.000945
    run: float = 0.584
    store_segment: float = 0.42
    few_bytes: float = 343.0
    overlap: float = 4.32
    few_blocks: float = 0.0755
    unbuffered: float = 0.175
    imbalance: float = 0.0649
    compute_imbalance: float = 0.664
    last_wave_gap: float = 0.11
    few_waves: float = 0.0738
    ramp: float = 0.588
    reduced_value: float = 0.055
    partial_sum: float = 0.69
    serial_sum: float = 4.65
    latency: float = 70.7
    launch: float = 4020.0


_CONTIGUOUS = Weights()
# One set for both layouts picks tilings that are up to a fifth slower for one of them.
_CHANNELS_LAST = Weights(
    product=0.8045,
    long_code=0.1134,
    conversion=1.675,
    access=1.972,
    check=0.9328,
    tile=27.88,
    sweep=24.49,
    chunk=19.29,
    awkward_chunk=37.63,
    item=3.795,
    conflict=0.3307,
    wave=791.8,
    weight_load=0.8353,
    few_warps=2.6,
    warp_skew=0.777,
    shared=0.83,
    byte=0.06222,
    halo_byte=0.01035,
    ragged_byte=0.0008904,
    run=0.8692,
    store_segment=0.4017,
    few_bytes=487.0,
    overlap=3.66,
    few_blocks=0.138,
    unbuffered=0.177,
    imbalance=0.0786,
    compute_imbalance=0.69,
    last_wave_gap=0.165,
    few_waves=0.0936,
    ramp=0.717,
    reduced_value=0.06095,
    partial_sum=0.8035,
    serial_sum=4.441,
    latency=240.6,
    launch=2290.0,
)


def cycles(work: Work, schedule: Schedule, w: Weights) -> float:
    instructions = (
        work.products * (w.product + w.long_code * work.code_products / 1000)
        + w.conversion * work.conversions
        + w.access * work.accesses
        + w.check * work.checks
        + w.tile * work.tiles
        + w.sweep * work.sweeps
        + w.chunk * work.chunks
        + w.awkward_chunk * work.awkward_chunks
        + w.item * work.item_warps
        + w.weight_load * schedule.weight_loads
    )
    idle = (w.few_warps + w.warp_skew * work.warp_skew) / schedule.warps + w.compute_imbalance * schedule.imbalance
    issue = instructions / 4 * (1 + idle)
    memory = (1 + w.few_bytes / schedule.staged_bytes) * (
        w.byte * work.compulsory_bytes
        + w.halo_byte * work.halo_bytes
        + w.ragged_byte * work.ragged_bytes
        + w.run * work.runs
        + w.store_segment * work.store_segments
    )
    # A smooth maximum of the three budgets.
    others = (issue / memory) ** w.overlap + (w.shared * work.shared_cycles / memory) ** w.overlap
    steady: float = memory * (1 + others) ** (1 / w.overlap)
    stalls = (
        (w.few_blocks + w.unbuffered * schedule.unbuffered) / schedule.blocks
        + w.imbalance * schedule.imbalance
        + w.last_wave_gap * schedule.last_wave_gap
        + w.few_waves / schedule.waves
    )
    # The first load and the last arithmetic overlap with nothing.
    ramp = w.ramp * issue * memory / (issue + memory) / schedule.depth
    reduction = (
        w.reduced_value * schedule.reduced_values
        + w.partial_sum * schedule.partial_sums
        + w.serial_sum * schedule.serial_sums
    )
    starts = w.conflict * schedule.conflicts + w.wave * schedule.waves
    return steady * (1 + stalls) + ramp + reduction + starts + w.latency * schedule.depth + w.launch


def reading_cycles(nbytes: int, limits: Limits) -> float:
    """Of a kernel that does little but read so much."""
    return _CONTIGUOUS.byte * nbytes / limits.multiprocessors + _CONTIGUOUS.launch


def best_grid(tiling: Tiling, task: Task, limits: Limits, resident: int) -> tuple[float, int]:
    """The least predicted cycles, and into how many partitions each group block's items are split for that.

    A grid that fills the device once reads weights and writes partial sums least often. More waves even
    out the differences between multiprocessors.
    """
    items = tiling.items(task)
    even = {in_waves(waves, tiling, items, limits, resident) for waves in _WAVES}
    work, weights = _work(tiling, task, limits), _CHANNELS_LAST if task.channels_last else _CONTIGUOUS
    return min((cycles(work, _schedule(tiling, items, limits, resident, count), weights), count) for count in even)


def in_waves(waves: float, tiling: Tiling, items: int, limits: Limits, resident: int) -> int:
    """The partitions of a grid that fills the device about so often, with as many items in each."""
    once = resident * limits.multiprocessors / tiling.group_blocks
    return even_share(items, min(max(int(once * waves), 1), items))


def demand(tiling: Tiling, task: Task, limits: Limits, resident: int, partitions: int) -> tuple[Work, Schedule]:
    return _work(tiling, task, limits), _schedule(tiling, tiling.items(task), limits, resident, partitions)


def _schedule(tiling: Tiling, items: int, limits: Limits, resident: int, partitions: int) -> Schedule:
    thread, multiprocessors = tiling.thread, limits.multiprocessors
    blocks = partitions * tiling.group_blocks / multiprocessors
    per_block, most_blocks = ceil_div(items, partitions), math.ceil(blocks)
    at_once, warps = min(resident, most_blocks), ceil_div(tiling.threads, WARP)
    waves = most_blocks / at_once
    return Schedule(
        warps=at_once * warps,
        blocks=at_once,
        staged_bytes=at_once * min(tiling.stages, per_block) * tiling.stage_bytes,
        waves=waves,
        depth=per_block * math.ceil(waves),
        imbalance=per_block * most_blocks * multiprocessors / (items * tiling.group_blocks) - 1,
        last_wave_gap=(math.ceil(waves) - waves) / waves,
        conflicts=blocks * warps * thread.slab_weights * (_weight_conflicts(tiling) - 1),
        weight_loads=blocks * thread.writes * warps * thread.slab_weights,
        reduced_values=blocks * thread.reduces * tiling.block_weights * tiling.slots,
        partial_sums=blocks * thread.reduces * tiling.block_weights,
        serial_sums=waves * thread.reduces * tiling.slots * ceil_div(tiling.block_weights, tiling.threads),
        unbuffered=min(tiling.stages, per_block) == 1,
    )


def _work(tiling: Tiling, task: Task, limits: Limits) -> Work:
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
    direct_stores = thread.writes and task.channels_last
    staged_tiles = thread.reduces + (thread.writes and not direct_stores)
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
    compulsory_bytes = window_bytes + tile_bytes * (thread.writes + thread.reduces)
    return Work(
        products=sweeps * thread.products * (2 if itemsize == 8 else 1),
        code_products=thread.products,
        conversions=(window_values + tile_values * (thread.reduces + thread.writes / 2) + slab_loads) * (itemsize == 2),
        accesses=window_accesses + tile_accesses * (thread.writes + thread.reduces) + slab_loads,
        checks=sweeps * rows.work[1] * (columns.work[2] * window_channels / window_vector + 1),
        tiles=tiles,
        sweeps=sweeps,
        chunks=chunks,
        awkward_chunks=items * sum(box.chunks for box in boxes if not box.aligned) / WARP,
        item_warps=items * warps,
        shared_cycles=shared_cycles + slab_loads + 4 * chunks,
        compulsory_bytes=compulsory_bytes,
        halo_bytes=max(items * tiling.window_box.runs * tiling.window_box.run_bytes - window_bytes, 0),
        runs=items * sum(box.runs for box in boxes),
        store_segments=items * tiling.tile_box.runs * direct_stores,
        ragged_bytes=compulsory_bytes
        * (tiling.tile_box.run_bytes % _LINE_BYTES > 0)
        * min(_LINE_BYTES / tiling.tile_box.run_bytes, 1),
        warp_skew=-warps % 4 / warps,
    )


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
    """The cycles that one access by the first warp takes: the most words that it wants from one bank."""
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
    """Where the first lane's tile or window begins in the box. `place` counts slots, and then slabs."""
    depths, rows, columns = tiling.thread.axes
    slab, slot = divmod(place, tiling.slots)
    rest, w = divmod(slot, tiling.tiles[2])
    d, h = divmod(rest, tiling.tiles[1])
    h, w = rows.tile_start(h), columns.tile_start(w)
    if is_window:
        d = depths.window_start(d) + slab // rows.slabs
        h, w = rows.window_start(h) + slab % rows.slabs, columns.window_start(w)
    return d * box.pitches[1] + h * box.pitches[2] + w * box.pitches[3]
