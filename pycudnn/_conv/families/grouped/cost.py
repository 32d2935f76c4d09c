"""Predicts the time of a tiling with a box, so that a good one is picked without timing any.

The grouped kernels are bound by the instructions around the tensor cores as much as by memory, and have few warps to
hide latency with. `Work` counts what one item asks, and `Schedule` how the items are spread.
"""

import math
from typing import NamedTuple

from pycudnn._conv.families.box import CHUNK_BYTES
from pycudnn._conv.families.grouped.boxes import POSITIONS, Boxing
from pycudnn._conv.families.grouped.product import CHUNK
from pycudnn._core.strides import ceil_div
from pycudnn._gpu.device import SECTOR_BYTES, WARP, Limits

# One multiprocessor's share of the memory's bandwidth.
_CYCLES_PER_BYTE = 0.064


class Work(NamedTuple):
    """Counts the work of one block for one item. Instructions are counted once for each warp."""

    products: float
    matrix_loads: float
    stores: float
    tiles: float
    # The share by which the teams' last round of tiles falls short.
    idle: float
    chunks: float
    gathered: float
    # Columns of cells, at each of which a thread works out where it is.
    columns: float
    # Each warp begins so many sweeps and phases, at least.
    beginnings: float
    moved_bytes: float
    halo_bytes: float
    runs: float
    # Runs of the output that end within a sector, and within a chunk.
    ragged_runs: float
    torn_runs: float


class Schedule(NamedTuple):
    # So many are resident at once on a multiprocessor.
    blocks: float
    warps: float
    # How far those are from giving each of the four schedulers as many warps.
    warp_skew: float
    # Items that follow one another.
    depth: float
    stages: float
    # What every block pays once.
    weights: float
    partial_sums: float
    serial_sums: float
    busy_share: float


class Weights(NamedTuple):
    """Says what each count costs, mostly in cycles. tools/tune/kernels.py fitted the values on an H200."""

    product: float = 0.322
    matrix_load: float = 1.65
    store: float = 1.21
    tile: float = 6.16
    idle: float = 0.494
    chunk: float = 2.81
    gathered: float = 0.757
    column: float = 16.0
    beginning: float = 21.1
    few_warps: float = 6.91
    lone_block: float = 0.397
    warp_skew: float = 0.61
    item: float = 4.92
    halo_byte: float = 0.000624
    run: float = 1.3
    ragged_run: float = 2.1
    torn_run: float = 14.8
    one_stage: float = 0.0619
    overlap: float = 2.1
    ramp: float = 0.177
    weight: float = 0.0768
    partial_sum: float = 0.479
    serial_sum: float = 84.0
    launch: float = 6240.0


_FITTED = Weights()


def cycles(work: Work, schedule: Schedule, w: Weights = _FITTED) -> float:
    """Takes arrays as well as numbers, so that fitting can use it."""
    blocks = schedule.blocks
    multiplying = w.product * work.products + w.matrix_load * work.matrix_loads + w.store * work.stores
    multiplying = (multiplying + w.tile * work.tiles) * (1 + w.idle * work.idle + w.warp_skew * schedule.warp_skew)
    moving = (
        w.chunk * work.chunks + w.gathered * work.gathered + w.column * work.columns + w.beginning * work.beginnings
    )
    issuing = blocks * (multiplying + moving) * (1 + w.few_warps / schedule.warps + w.lone_block / blocks) + w.item
    memory = _CYCLES_PER_BYTE * work.moved_bytes + w.halo_byte * work.halo_bytes + w.run * work.runs
    memory = blocks * (memory + w.ragged_run * work.ragged_runs + w.torn_run * work.torn_runs)
    item = (issuing**w.overlap + (memory * schedule.busy_share) ** w.overlap) ** (1 / w.overlap)
    item += w.one_stage * memory / blocks / schedule.stages**2
    once = blocks * (w.weight * schedule.weights + w.partial_sum * schedule.partial_sums)
    total: float = schedule.depth * item + w.ramp * memory + once + w.serial_sum * schedule.serial_sums + w.launch
    return total


def partitions_for(boxing: Boxing, limits: Limits, resident: int) -> int:
    """Returns the partitions that make one wave of blocks."""
    return max(min(limits.multiprocessors * resident // boxing.tiling.channel_blocks, boxing.items), 1)


def predicted_cycles(boxing: Boxing, limits: Limits, resident: int) -> float:
    return cycles(*cost_terms(boxing, limits, resident, partitions_for(boxing, limits, resident)))


def cost_terms(boxing: Boxing, limits: Limits, resident: int, partitions: int) -> tuple[Work, Schedule]:
    tiling, product = boxing.tiling, boxing.tiling.product
    per_multiprocessor = partitions * tiling.channel_blocks / limits.multiprocessors
    blocks = min(resident, math.ceil(per_multiprocessor))
    warps = blocks * tiling.threads // WARP
    kept = tiling.warp_groups * tiling.tiles * tiling.warp_terms
    schedule = Schedule(
        blocks=blocks,
        warps=warps,
        warp_skew=-warps % 4 / warps,
        depth=ceil_div(boxing.items, partitions) * math.ceil(per_multiprocessor / resident),
        stages=tiling.stages,
        weights=0 if product.reduces else kept * tiling.threads,
        partial_sums=tiling.weight_bytes // 4 if product.reduces else 0,
        serial_sums=kept * tiling.teams if product.reduces else 0,
        busy_share=min(per_multiprocessor / blocks, 1),
    )
    return _work(boxing), schedule


def _work(boxing: Boxing) -> Work:
    tiling, product, positions = boxing.tiling, boxing.tiling.product, math.prod(boxing.box)
    in_box = ceil_div(positions, POSITIONS)
    tiles, columns = in_box * math.prod(tiling.slices), tiling.warp_groups * tiling.tiles
    phases, pairs = math.prod(axis.phases for axis in product.axes), tiling.warp_terms / 2
    chunks = gathered = cell_columns = fetched_bytes = runs = ragged_runs = torn_runs = stores = 0.0
    beginnings = 2
    for layout in boxing.inputs:
        box, cell_chunks = layout.as_in_tensor, math.prod(layout.extents) * layout.cells.chunks
        chunks += box.chunks if layout.cells.is_gathered else cell_chunks
        gathered += CHUNK * cell_chunks * layout.cells.is_gathered
        cell_columns += layout.extents[0] * layout.extents[2] * layout.cells.parts
        beginnings += 1 + 2 * layout.cells.is_gathered
        fetched_bytes += box.runs * box.run_bytes
        runs += box.runs
    steps = math.prod(axis.step for axis in product.axes)
    needed = min(
        2 * positions * (steps * tiling.window.channels + product.reduces * tiling.grid.channels), fetched_bytes
    )
    written = 0
    if boxing.outputs:
        box = boxing.outputs
        written = box.runs * box.run_bytes * (1 + product.has_lines)
        stores = tiles * phases * columns * (4 if product.grid.is_gathered else 2)
        chunks += written / CHUNK_BYTES
        beginnings += 1
        runs += box.runs
        ragged_runs = box.runs * (box.run_alignment % SECTOR_BYTES != 0)
        torn_runs = box.runs * (box.run_alignment % CHUNK_BYTES != 0) * (not product.has_lines)
    return Work(
        products=tiles * pairs * columns,
        matrix_loads=tiles * (pairs * tiling.warp_groups + product.reduces * columns / 2),
        stores=stores,
        tiles=tiles * phases,
        idle=-in_box % tiling.teams / in_box,
        chunks=chunks / WARP,
        gathered=gathered / WARP,
        columns=cell_columns / WARP,
        beginnings=beginnings * tiling.threads / WARP,
        moved_bytes=needed + written,
        halo_bytes=fetched_bytes - needed,
        runs=runs,
        ragged_runs=ragged_runs,
        torn_runs=torn_runs,
    )
