"""Lists the tilings worth considering for a task. They follow from its sizes and the device's limits alone."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from typing import Any

from pycudnn._conv.families.box import CHUNK_BYTES
from pycudnn._conv.families.depthwise.axis import TiledAxis
from pycudnn._conv.families.depthwise.tiling import ThreadTile, Tiling
from pycudnn._conv.task import Task
from pycudnn._core.dtypes import ITEMSIZE
from pycudnn._core.strides import ceil_div, even_share, round_up
from pycudnn._gpu.device import Limits

_MOST_REGISTERS = 200
# Past this the unrolled code outgrows the instruction cache and takes seconds to compile.
_MOST_PRODUCTS = 3000
_MOST_UNROLLED_TAPS = 81
_WIDE_TAPS = 9
_MOST_THREADS = 512
_MOST_MULTIPLIER = 8
_MOST_STRIDE = 8
_MOST_WINDOW = 128
# The kernel keeps coordinates and item numbers in 32 bits.
_MOST_COUNT = 2**30

# A size counts as the nearest of these, on a log scale. With one spatial axis both lists apply at once.
_BATCH_CLASSES = (1, 6, 32, 128)
_SEQUENCE_BATCH_CLASSES = (2, 32)
_LENGTH_CLASSES = (32, 256, 2048)


def size_class(task: Task) -> Task:
    """Returns the task that is tiled in this one's stead, so that other batch sizes and lengths reuse its kernel."""
    axes, batches = task.axes, _BATCH_CLASSES if len(task.axes) > 1 else _SEQUENCE_BATCH_CLASSES
    if len(axes) == 1:
        length = _nearest(axes[0].y_size, _LENGTH_CLASSES)
        axes = (axes[0]._replace(x_size=length * axes[0].stride, y_size=length),)
    batch = _nearest(task.batch, batches)
    return replace(
        task, batch=batch, axes=axes, scaled=False, w_channels_last=False, dw_dtype=task.dtype, db_dtype=task.dtype
    )


def ranking_task(typical: Task) -> Task:
    """Returns the task whose time ranks a class's tilings.

    For sequences it is a larger one, since those take longest.
    """
    if len(typical.axes) > 1:
        return typical
    (axis,) = typical.axes
    doubled = axis._replace(x_size=2 * axis.x_size, y_size=2 * axis.y_size)
    return replace(typical, batch=2 * typical.batch, axes=(doubled,))


def _nearest(size: int, classes: tuple[int, ...]) -> int:
    return min(classes, key=lambda typical: abs(math.log(size / typical)))


def can_be_tiled(task: Task) -> bool:
    positions = max(math.prod(axis.x_size for axis in task.axes), math.prod(axis.y_size for axis in task.axes))
    channels = max(task.x_channels, task.y_channels)
    return (
        channels <= _MOST_MULTIPLIER * task.groups
        and all(axis.stride <= _MOST_STRIDE for axis in task.axes)
        and all(axis.x_size + axis.before + axis.taps * axis.dilation + axis.after < _MOST_COUNT for axis in task.axes)
        and max(task.batch * positions // 4, channels * task.taps) < _MOST_COUNT
    )


def thread_tiles(task: Task) -> Iterator[ThreadTile]:
    _, rows, columns = thread_tile(task, 1, False, 1, 1).axes
    heights = [(False, size) for size in _tile_sizes(rows, (1, 2, 4, 7, 10, 16))]
    if rows.taps > 1 and rows.taps * columns.taps > _MOST_UNROLLED_TAPS:
        heights = []
    if rows.taps > 1 and (rows.taps * columns.taps > 49 or not heights):
        heights.append((True, 1))
    targets = (1, 2, 4, 7, 8, 14, 16, 32) if columns.static else (4, 7, 8, 14, 16, 22, 30)
    # A tile that spans the row forms no products with its padding, of which a wide filter has much.
    widths = _tile_sizes(columns, (*targets, 64) if columns.static and columns.taps > _WIDE_TAPS else targets)
    for lane_groups, (rolled, height), width in itertools.product(_lane_groups(task), heights, widths):
        tile = thread_tile(task, lane_groups, rolled, height, width)
        if is_practical(tile):
            yield tile


def is_practical(tile: ThreadTile) -> bool:
    is_small = tile.registers <= _MOST_REGISTERS and tile.products <= _MOST_PRODUCTS
    return is_small and not (tile.task.direction == "backward" and tile.slabs > 1)


def thread_tile(task: Task, lane_groups: int, rolled: bool, height: int, width: int) -> ThreadTile:
    in_x = task.direction in ("backward_data", "backward")
    depth, row, column = task.padded_axes(3)
    axes = (
        _tiled_axis(depth, in_x, static=True, rolled=True, tile=1),
        _tiled_axis(row, in_x, static=True, rolled=rolled, tile=height),
        _tiled_axis(column, in_x, static=len(task.axes) > 1, rolled=False, tile=width),
    )
    return ThreadTile(task, axes, lane_groups)


def tiling_of(task: Task, parameters: list[Any]) -> Tiling:
    lane_groups, rolled, rows, columns, tiles, *block = parameters
    return Tiling(thread_tile(task, lane_groups, rolled, rows, columns), tuple(tiles), *block)


# Tiles share their axes, and with them what those have worked out.
_tiled_axis = lru_cache(256)(TiledAxis)


def _tile_sizes(axis: TiledAxis, targets: tuple[int, ...]) -> list[int]:
    """Returns, for each target, the tile of at most about that size that wastes least at the end of the axis."""
    unit = axis.axis.stride if axis.in_x else 1
    length = ceil_div(axis.tile_size, axis.step)
    sizes = set()
    for target in targets:
        size = even_share(length, target) if axis.static else target
        sizes.add(round_up(size, unit))
        if target % 2 == 0 and size > 1:  # 16-bit columns move in pairs where the tile is even.
            sizes.add(round_up(size, math.lcm(unit, 2)))
    return [size for size in sorted(sizes) if axis.window_length(size) <= _MOST_WINDOW]


def _lane_groups(task: Task) -> list[int]:
    """Returns how many groups a thread may take. Channels-last, that is up to 8 bytes, and 4 or more if it can."""
    if not task.channels_last:
        return [1]
    itemsize = ITEMSIZE[task.dtype]
    possible = [n for n in (1, 2, 4) if task.groups % n == 0 and n * itemsize <= min(task.alignment, 8)]
    crowded = task.taps > 25 or task.x_channels != task.y_channels or task.direction == "backward"
    return possible if crowded else [n for n in possible if n * itemsize >= 4] or possible


def tilings(tile: ThreadTile, threads: int, rounds: int, stages: int, every_width: bool = True) -> Iterator[Tiling]:
    """Yields tilings with about `threads` threads in a block, each of which takes about `rounds` tiles of a box."""
    task = tile.task
    widths = _channels_last_groups(task) if task.channels_last else [1]
    for block_groups in widths if every_width else widths[:1]:
        lanes = block_groups // tile.lane_groups
        tiles = _box(tile.axes, task.channels_last, max(threads // lanes, 1) * rounds)
        slots = ceil_div(math.prod(tiles), rounds * tile.slab_threads)
        if not task.channels_last:
            most = max(threads // (slots * tile.slab_threads), 1)
            block_groups = _balanced(task.groups, most, _plane_unit(tile, most))
        yield Tiling(tile, tiles, block_groups, slots, stages)


def fits(tiling: Tiling, limits: Limits) -> bool:
    # The compiler may need well over the estimate, and a block's size caps what it can have.
    registers = min(tiling.thread.registers * 5 // 4, 256)
    most_threads = min(_MOST_THREADS, limits.registers_per_multiprocessor // registers)
    return tiling.threads <= most_threads and tiling.shared_bytes <= limits.shared_bytes_per_block


def _balanced(total: int, most: int, unit: int) -> int:
    """Returns the size, a multiple of `unit`, of the fewest equal parts of about `most` that cover `total`."""
    return min(round_up(even_share(total, max(most // unit, 1) * unit), unit), total)


def _channels_last_groups(task: Task) -> list[int]:
    """Returns how many groups a box may take, the safest first: whole sectors up to 256 bytes of a pixel, or all."""
    groups, itemsize = task.groups, ITEMSIZE[task.dtype]
    unit = 2 * CHUNK_BYTES // itemsize
    evenly = [n for n in range(128 // itemsize, unit, -unit) if groups % n == 0][:1]
    balanced = [_balanced(groups, size // itemsize, unit) for size in (128, 64, 256, 32)]
    return list(dict.fromkeys([*evenly, *balanced, *[groups] * (groups * itemsize <= 512)]))


def _plane_unit(tile: ThreadTile, most: int) -> int:
    """Returns how many planes make whole chunks, if a block can take as many; that keeps its runs aligned."""
    planes = (math.prod(tensor.shape[2:]) for tensor in (tile.task.x, tile.task.y))
    unit = CHUNK_BYTES // math.gcd(CHUNK_BYTES, math.gcd(*planes) * ITEMSIZE[tile.task.dtype])
    return unit if unit <= most and tile.axes[2].static else 1


@lru_cache(256)
def _box(axes: tuple[TiledAxis, ...], channels_last: bool, most: int) -> tuple[int, ...]:
    """Returns the box of up to `most` tiles that loads least over the whole image."""
    # A contiguous run ends where its box does; that costs about as much as this many columns more.
    seam = 0 if channels_last else 32
    options: list[list[tuple[int, float]]] = []
    for axis in axes:
        sets = axis.tiles // axis.interleaved
        fitting = min(sets, max(most // axis.interleaved, 1))
        counts = {even_share(sets, n) if axis.static else n for n in _spread_up_to(fitting)}
        cut = seam if len(options) == 2 else 0
        sizes = sorted(count * axis.interleaved for count in counts)
        options.append([(tiles, _loads(axis, tiles, cut)) for tiles in sizes])
    most = max(most, math.prod(axis[0][0] for axis in options))
    _, best = min(
        (d_loads * h_loads * w_loads, (d, h, w))
        for (d, d_loads), (h, h_loads) in itertools.product(*options[:2])
        if d * h <= most
        for w, w_loads in options[2]
        if d * h * w <= most
    )
    return best


def _loads(axis: TiledAxis, tiles: int, seam: int) -> float:
    """Returns the positions that boxes of so many tiles load along an axis. The 0.1 favours fewer boxes."""
    return ceil_div(axis.tiles, tiles) * (axis.window_extent(tiles) + (seam if tiles < axis.tiles else 0) + 0.1)


def _spread_up_to(most: int) -> set[int]:
    return {*range(1, min(most, 8) + 1), *(most >> shift for shift in range(most.bit_length()))}
