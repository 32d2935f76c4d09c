"""A `Tiling` is one specialisation of depthwise_tiled.cu, with all that follows from it."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from pycudnn._conv.families.box import CHUNK_BYTES, BoxLayout, lay_out
from pycudnn._conv.families.compiling import AXIS_MACROS, output_macros
from pycudnn._conv.families.depthwise.axis import TiledAxis, anchor
from pycudnn._conv.task import Task
from pycudnn._core.dtypes import ITEMSIZE, accumulator
from pycudnn._core.strides import Shape, ceil_div, round_up
from pycudnn._gpu.device import Limits
from pycudnn._gpu.source import Constant, Source

# A window's columns times a slab's weights. Past about so many, NVRTC 13.0 stops unrolling.
_MOST_UNROLLED_TERMS = 1450


@dataclass(frozen=True)
class ThreadTile:
    """Describes what one thread computes at a time."""

    # Its batch and, with one spatial axis, its length stand for a class of sizes: neither is compiled in.
    task: Task
    axes: tuple[TiledAxis, TiledAxis, TiledAxis]
    lane_groups: int

    def __hash__(self) -> int:
        return hash((self.lane_groups, self.axes[1].tile, self.axes[2].tile))  # Cheap, and tells a task's tiles apart.

    @cached_property
    def in_x(self) -> bool:
        return self.axes[0].in_x

    @cached_property
    def writes(self) -> bool:
        return self.task.direction != "backward_filter"

    @cached_property
    def reduces(self) -> bool:
        return self.task.direction in ("backward_filter", "backward")

    @cached_property
    def per_group(self) -> tuple[int, int]:
        """Returns the channels of a group in the tile tensor and in the window tensor."""
        x, y = self.task.x_channels // self.task.groups, self.task.y_channels // self.task.groups
        return (x, y) if self.in_x else (y, x)

    @cached_property
    def multiplier(self) -> int:
        return max(self.per_group)

    @cached_property
    def slabs(self) -> int:
        return self.axes[0].slabs * self.axes[1].slabs

    @cached_property
    def slab_threads(self) -> int:
        return self.slabs if self.reduces else 1

    @cached_property
    def slab_weights(self) -> int:
        return self.axes[1].taps * self.axes[2].taps * self.lane_groups * self.multiplier

    @cached_property
    def spreads(self) -> tuple[int, int]:
        """Returns how many columns one access takes in the tile tensor and the window tensor. All tiles must agree."""
        columns, task = self.axes[2], self.task
        if task.channels_last or not columns.static or columns.step > 1:
            return 1, 1
        most = min(task.alignment, CHUNK_BYTES) // ITEMSIZE[task.dtype]
        advance = (columns.window_start(columns.tile) - columns.window_start(0)) * (columns.tiles > 1)
        return math.gcd(most, columns.tile, columns.tile_size), math.gcd(most, advance, columns.window_size)

    @cached_property
    def products(self) -> int:
        """Counts the multiply-adds in the unrolled code."""
        passes = self.writes + self.reduces
        return self.axes[1].work[0] * self.axes[2].work[0] * self.lane_groups * self.multiplier * passes

    @property
    def is_unrolled(self) -> bool:
        """Returns whether NVRTC unrolls the window's columns. A loop is slow to compile, and a third as fast to run."""
        _, rows, columns = self.axes
        return rows.tile == 1 or columns.window_length(columns.tile) * self.slab_weights <= _MOST_UNROLLED_TERMS

    @cached_property
    def registers(self) -> int:
        """Estimates the registers for the filter slab, for the tile rows that are live at once, and for addresses."""
        rows, columns = self.axes[1:]
        live_rows = rows.taps if self.in_x else ceil_div(rows.taps, rows.axis.stride)
        if self.slabs > 1 and self.writes:
            live_rows = rows.tile
        live = min(live_rows, rows.tile) * columns.tile * self.lane_groups * self.per_group[0]
        words = ITEMSIZE[accumulator(self.task.dtype)] // 4
        return 36 + words * (self.slab_weights + live) * (self.writes + self.reduces)


@dataclass(frozen=True)
class Tiling:
    thread: ThreadTile
    # Tiles per box, along depth, rows and columns.
    tiles: tuple[int, ...]
    block_groups: int
    # Threads that share the tiles of one lane of groups.
    slots: int
    stages: int
    # Empty unless that tensor is a slice.
    window_strides: Shape = ()
    given_strides: Shape = ()

    @property
    def name(self) -> str:
        _, rows, columns = self.thread.axes
        kind = "fused" if self.thread.task.direction == "backward" else "rolled" if rows.rolled else "tiled"
        tile = f"{self.thread.lane_groups}x{rows.tile}x{columns.tile}"
        box = "x".join(map(str, (self.block_groups, *self.tiles)))
        return f"{kind},tile={tile},box={box},slots={self.slots},stages={self.stages}"

    @property
    def parameters(self) -> list[Any]:
        """Returns what `space.tiling_of` makes it from."""
        _, rows, columns = self.thread.axes
        block = [self.tiles, self.block_groups, self.slots, self.stages]
        return [self.thread.lane_groups, rows.rolled, rows.tile, columns.tile, *block]

    @property
    def lanes(self) -> int:
        return self.block_groups // self.thread.lane_groups

    @cached_property
    def threads(self) -> int:
        return self.lanes * self.slots * self.thread.slab_threads

    @cached_property
    def group_blocks(self) -> int:
        return ceil_div(self.thread.task.groups, self.block_groups)

    def items(self, task: Task) -> int:
        """Returns how many boxes the whole batch of a task of this class has."""
        sizes = (axis.x_size if self.thread.in_x else axis.y_size for axis in task.padded_axes(3))
        lengths = (axis.tile * tiles for axis, tiles in zip(self.thread.axes, self.tiles, strict=True))
        return task.batch * math.prod(map(ceil_div, sizes, lengths))

    @cached_property
    def tile_box(self) -> BoxLayout:
        return self._under_tiles(())

    @property
    def given_box(self) -> BoxLayout:
        return self._under_tiles(self.given_strides) if self.given_strides else self.tile_box

    def _under_tiles(self, strides: Shape) -> BoxLayout:
        axes = self.thread.axes
        extents = map(TiledAxis.tile_extent, axes, self.tiles)
        return self._box(self.thread.per_group[0], [axis.tile_size for axis in axes], list(extents), True, strides)

    @cached_property
    def window_box(self) -> BoxLayout:
        axes = self.thread.axes
        sizes, extents = ([axis.window_size for axis in axes], list(map(TiledAxis.window_extent, axes, self.tiles)))
        # A halo shifts a box's beginning, so only a cut along the channels is regular.
        cut_groups = self.block_groups < self.thread.task.groups
        regular = (cut_groups and self.thread.task.channels_last) or (sizes == extents and axes[2].static)
        return self._box(self.thread.per_group[1], sizes, extents, regular, self.window_strides)

    def _box(self, per_group: int, sizes: list[int], extents: list[int], regular: bool, strides: Shape) -> BoxLayout:
        task = self.thread.task
        known = (size if axis.static else 0 for size, axis in zip(sizes, self.thread.axes, strict=True))
        return lay_out(
            (task.groups * per_group, *known),
            (self.block_groups * per_group, *extents),
            task.channels_last,
            ITEMSIZE[task.dtype],
            task.alignment,
            regular,
            strides=strides,
        )

    @cached_property
    def block_weights(self) -> int:
        return self.block_groups * self.thread.multiplier * self.thread.task.taps

    # Shared memory holds `stages` times (window, given), then the output, then the weights. Once the last
    # item is done, the table of the block's reduction takes their place.

    @cached_property
    def stage_bytes(self) -> int:
        return self.window_box.nbytes + (self.given_box.nbytes if self.thread.reduces else 0)

    @property
    def _weights_at(self) -> int:
        stages_output = self.thread.writes and not self.thread.task.channels_last
        return self.stages * self.stage_bytes + (self.tile_box.nbytes if stages_output else 0)

    @property
    def _shared_offsets(self) -> tuple[int, int, int, int]:
        return self.stage_bytes, self.window_box.nbytes, self.stages * self.stage_bytes, self._weights_at

    @cached_property
    def shared_bytes(self) -> int:
        thread, dtype = self.thread, self.thread.task.dtype
        weights = round_up(self.block_weights * ITEMSIZE[dtype], CHUNK_BYTES) + CHUNK_BYTES
        biases = self.block_groups * thread.per_group[1] * thread.task.bias
        table = self.slots * (self.block_weights + biases + 1) * ITEMSIZE[accumulator(dtype)]
        return max(self._weights_at + weights * thread.writes, table * thread.reduces)

    def resident_blocks(self, limits: Limits) -> int:
        return max(limits.resident_blocks(self.threads, min(self.thread.registers, 255), self.shared_bytes), 1)

    def source(self, resident_blocks: int, bias: bool) -> Source:
        """Returns the kernel's source. It may use all the registers that `resident_blocks` leave to a thread."""
        thread, task = self.thread, self.thread.task
        _, rows, columns = thread.axes
        return Source.of(
            "depthwise_tiled",
            **output_macros(task),
            TILE_IN_X=thread.in_x,
            WRITES=thread.writes,
            REDUCES=thread.reduces,
            BIAS=bias,
            ANCHOR_ROW=anchor(rows.axis),
            ANCHOR_COLUMN=anchor(columns.axis),
            ACCUMULATE=task.accumulate and thread.writes,
            CHANNELS_LAST=task.channels_last,
            ALIGNMENT=task.alignment,
            TILE_PER_GROUP=thread.per_group[0],
            WINDOW_PER_GROUP=thread.per_group[1],
            TILE_SPREAD=thread.spreads[0],
            WINDOW_SPREAD=thread.spreads[1],
            LANE_GROUPS=thread.lane_groups,
            STAGES=self.stages,
            SLICES=bool(self.window_strides or self.given_strides),
            RESIDENT_BLOCKS=resident_blocks,
            **self._size_macros(),
        )

    def _size_macros(self) -> dict[str, Constant]:
        axes = map(TiledAxis.constants, self.thread.axes, self.tiles)
        return {
            "ANY_SIZE": False,
            **dict(zip(AXIS_MACROS, axes, strict=True)),
            "TILE_BOX": self.tile_box.constants,
            "GIVEN_BOX": self.given_box.constants,
            "WINDOW_BOX": self.window_box.constants,
            "THREADS": self.threads,
            "GROUPS": self.thread.task.groups,
            "BLOCK_GROUPS": self.block_groups,
            "SLOTS": self.slots,
            **dict(zip(("STAGE_BYTES", "GIVEN_AT", "OUTPUT_AT", "WEIGHTS_AT"), self._shared_offsets, strict=True)),
        }

    def run_time_sizes(self, x_width: int, y_width: int) -> tuple[int, ...]:
        """Returns the kernel's arguments after the batch and the partitions."""
        return (x_width, y_width) if self.thread.in_x else (y_width, x_width)
