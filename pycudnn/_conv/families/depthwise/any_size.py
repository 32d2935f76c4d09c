"""Tiles a task for the kernel for any size. One is compiled for each filter geometry, dtype, layout and pass.

A thread's tile follows from those alone. Only the boxes are fitted to the sizes, and each launch passes them on.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import islice, product
from typing import Any, NamedTuple

from pycudnn._conv.families.box import CHUNK_BYTES
from pycudnn._conv.families.compiling import AXIS_MACROS
from pycudnn._conv.families.depthwise import space
from pycudnn._conv.families.depthwise.tiling import ThreadTile, Tiling
from pycudnn._conv.task import Task
from pycudnn._core.cache import Cache
from pycudnn._core.dtypes import ITEMSIZE
from pycudnn._core.strides import ceil_div, round_up
from pycudnn._gpu.device import Limits
from pycudnn._gpu.launch.elementwise import divisor, divisors
from pycudnn._gpu.source import Constant

MOST_THREADS = 256
# Offsets within one image are 32 bits wide.
_MOST_IMAGE = 2**30

_IN_X = ("backward_data", "backward")
_STAGES = 2
_LARGE = 256
# These are tried in turn if the wanted tile or block is too large.
_SMALLER_TILES = ((2, 7), (1, 7), (1, 4), (1, 1))
_SMALLER_BLOCKS = ((64, 1), (32, 1), (8, 1), (1, 1))

_tiles = Cache[list[list[Any]]](1024, "tiles for any size")


class _Wanted(NamedTuple):
    height: int
    width: int
    threads: int
    # Tiles of a box that each thread takes.
    rounds: int


class AnySizeTiling(Tiling):
    @property
    def name(self) -> str:
        return "any_size"

    def resident_blocks(self, limits: Limits) -> int:
        """Returns the bound for the compiler, which must not depend on the sizes."""
        return max(limits.resident_blocks(MOST_THREADS, min(self.thread.registers + 24, 255), 0), 1)

    def _size_macros(self) -> dict[str, Constant]:
        # Axes that the task lacks have the size 1, which the kernel may know.
        known = [index < 3 - len(self.thread.task.axes) for index in range(3)]
        axes = (
            (each, each, *axis.axis[2:], axis.tile, each, axis.rolled)
            for axis, each in zip(self.thread.axes, known, strict=True)
        )
        pitches = (1, 0, 0, 0) if self.thread.task.channels_last else (0, 0, 0, 1)
        box = (-1, self.thread.task.alignment == CHUNK_BYTES, 0, *known, 0, *known, *pitches)
        macros: dict[str, Constant] = dict(zip(AXIS_MACROS, axes, strict=True))
        boxes = dict.fromkeys(("TILE_BOX", "GIVEN_BOX", "WINDOW_BOX"), box)
        return macros | boxes | {"ANY_SIZE": True, "THREADS": MOST_THREADS}

    def run_time_sizes(self, x_width: int, y_width: int) -> tuple[int, ...]:
        widths = super().run_time_sizes(x_width, y_width)
        return *widths, *divisor(ceil_div(widths[0], self.thread.axes[2].tile * self.tiles[2])), *self._cut

    @cached_property
    def _cut(self) -> tuple[int, ...]:
        """Returns the kernel's `Cut`, from its second field on."""
        depths, rows, _ = self.thread.axes
        boxes = ceil_div(rows.tile_size, rows.tile * self.tiles[1]), ceil_div(depths.tile_size, self.tiles[0])
        divided = (*boxes, self.tiles[2], self.tiles[1], self.group_blocks, self.lanes, self.slots)
        counts = self.tiles[0], self.thread.task.groups, self.block_groups, *self._shared_offsets
        layouts = (*self.window_box.fields(self.threads), *self.tile_box.fields(self.threads))
        return *divisors(divided), *counts, *layouts


def tiling_for(task: Task, limits: Limits) -> AnySizeTiling | None:
    if not space.can_be_tiled(task) or max(task.x.size, task.y.size) >= _MOST_IMAGE * task.batch:
        return None
    typical = with_assumed_alignment(task)
    # What a tile costs depends on the sizes where it reaches past them, so it is chosen for a large image.
    axes = tuple(axis._replace(x_size=_LARGE * axis.stride, y_size=_LARGE) for axis in task.axes)
    large = replace(typical, batch=1, axes=axes)
    for parameters in _tiles.get_or_build((large, limits), lambda: _best_tile(large, limits)):
        return _fitted(space.thread_tile(typical, *parameters), limits)
    return None


def _best_tile(task: Task, limits: Limits) -> list[list[Any]]:
    """Returns the arguments of `space.thread_tile` for one tile, or for none."""
    fitted = filter(None, (_fitted(tile, limits) for tile in _thread_tiles(task)))
    return [tiling.parameters[:4] for tiling in islice(fitted, 1)]


def _fitted(tile: ThreadTile, limits: Limits) -> AnySizeTiling | None:
    blocks = (_wanted(tile.task)[2:], *_SMALLER_BLOCKS)
    candidates = (each for block in blocks for each in tilings(tile, *block, _STAGES))
    return next((each for each in candidates if space.fits(each, limits)), None)


def _wanted(task: Task) -> _Wanted:
    """Returns the tile and block to aim for.

    On an H100 they come within about 6% of the best, for filters up to 7x7.
    """
    is_last, is_narrow = task.channels_last, ITEMSIZE[task.dtype] == 2
    threads = 128 if is_last or is_narrow else 64
    if len(task.axes) == 1:
        return _Wanted(1, 7 if is_last else 22, 128, 2)
    if any(axis.stride > 1 for axis in task.axes):
        if task.direction in _IN_X:
            return _Wanted(4, 4, 128, 2) if is_last else _Wanted(2, 14, 128, 2)
        # The window is several times the tile, and fills shared memory first.
        return _Wanted(2 if is_narrow and (task.taps > 9 or not is_last) else 1, 7, threads, 1)
    if (task.taps > 9 and task.direction == "backward") or (task.taps > 25 and not is_last):
        return _Wanted(2, 7, 128, 2)
    if not is_last:
        return _Wanted(7 if is_narrow else 4, 7, threads, 1)
    # Larger blocks load less of a wide halo.
    return _Wanted(4, 7, 256, 1) if task.taps > 25 else _Wanted(7, 4, 256 if task.taps > 9 else 128, 1)


def _thread_tiles(task: Task) -> Iterator[ThreadTile]:
    """Yields the practical tiles, the best first."""
    _, rows, columns = task.padded_axes(3)
    units = (rows.stride, columns.stride) if task.direction in _IN_X else (1, 1)
    rolled = rows.taps > 1 and rows.taps * columns.taps > 49
    pairs = task.channels_last and ITEMSIZE[task.dtype] == 2 and task.groups % 2 == 0 and task.alignment >= 4
    for sizes, lane_groups in product((_wanted(task)[:2], *_SMALLER_TILES), (2, 1) if pairs else (1,)):
        height, width = map(round_up, sizes, units)
        tile = space.thread_tile(task, lane_groups, rolled, 1 if rolled or len(task.axes) == 1 else height, width)
        if space.is_practical(tile):
            yield tile


def with_assumed_alignment(task: Task) -> Task:
    """Returns the task with the alignment that the kernel may assume. Contiguous rows have any length, and so none."""
    itemsize, typical = ITEMSIZE[task.dtype], space.size_class(task)
    whole_chunks = task.groups * itemsize % CHUNK_BYTES == 0
    alignment = min(task.alignment, CHUNK_BYTES if whole_chunks else 8) if task.channels_last else itemsize
    return replace(typical, alignment=alignment)


def tilings(tile: ThreadTile, threads: int, rounds: int, stages: int) -> Iterator[AnySizeTiling]:
    for each in space.tilings(tile, threads, rounds, stages):
        if each.threads <= MOST_THREADS:
            yield AnySizeTiling(each.thread, each.tiles, each.block_groups, each.slots, each.stages)
