"""A `Banding` is one specialisation of depthwise_banded.cu, with all that follows from it."""

import math
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, NamedTuple

from pycudnn._conv.families.compiling import output_macros
from pycudnn._conv.task import Axis, Task
from pycudnn._core.strides import Shape, ceil_div, packed_strides, round_up
from pycudnn._gpu.device import ALL_BANKS_BYTES, WARP, Limits
from pycudnn._gpu.source import Source

# A matrix product takes one row from each of this many strips, and columns by the octet.
STRIPS = 16
OCTET = 8
_ROW_BYTES = 16
_REGISTER_FILE = 1 << 16
# With more filter rows or fewer spare registers, a filter gradient spills unless its steps are kept apart.
_FEW_ROWS = 9
_SPARE_REGISTERS = 28


class Planes(NamedTuple):
    """Holds the template arguments of planes.cuh, up to the place in shared memory."""

    depth: int
    height: int
    width: int
    rows: int
    octets: int
    vector: int
    pitch: int

    @property
    def plane_bytes(self) -> int:
        return self.octets * self.pitch * _ROW_BYTES


def as_forward(task: Task) -> tuple[Axis, ...]:
    """Returns three axes with the window as x and the tile as y. A data gradient is a forward pass, flipped."""
    if task.direction != "backward_data":
        return task.padded_axes(3)
    return tuple(Axis(a.y_size, a.x_size, a.taps, before=a.taps - 1 - a.before) for a in task.padded_axes(3))


@dataclass(frozen=True)
class Banding:
    # Its batch stands for a class of sizes, and is not compiled in.
    task: Task
    block_channels: int
    warps: int
    # A box is `images` times `strips` strips, each of `strip` rows and `octets` octets.
    images: int
    strips: int
    strip: int
    octets: int
    # How many columns before the tile's box the window's begins.
    shift: int
    # Empty unless that tensor is a slice.
    window_strides: Shape = ()
    given_strides: Shape = ()

    @property
    def name(self) -> str:
        box = f"{self.block_channels}x{self.images}x{self.strips * self.strip}x{OCTET * self.octets}"
        return f"banded,box={box},strip={self.strip},shift={self.shift},warps={self.warps}"

    @property
    def parameters(self) -> list[Any]:
        """Returns its fields between the task and the strides."""
        return [getattr(self, field.name) for field in fields(self)[1:-2]]

    @cached_property
    def axes(self) -> tuple[Axis, ...]:
        return as_forward(self.task)

    @property
    def slabs(self) -> int:
        return self.axes[0].taps

    @property
    def filter_lines(self) -> int:
        """Returns how many rows all the slabs have together."""
        return self.slabs * self.axes[1].taps

    @property
    def reduces(self) -> bool:
        return self.task.direction == "backward_filter"

    @property
    def accumulates(self) -> bool:
        return self.task.accumulate and not self.reduces

    @property
    def adds_to_output(self) -> bool:
        """Returns whether the old output or a residual is read as well."""
        return self.accumulates or self.task.residual

    @property
    def threads(self) -> int:
        return WARP * self.warps

    @property
    def channel_blocks(self) -> int:
        return ceil_div(self.task.groups, self.block_channels)

    @cached_property
    def boxes(self) -> tuple[int, int]:
        """Returns how many boxes an image has, down and across."""
        _, rows, columns = self.axes
        return ceil_div(rows.y_size, self.strips * self.strip), ceil_div(columns.y_size, OCTET * self.octets)

    def items(self, task: Task) -> int:
        return ceil_div(task.batch, self.images) * math.prod(self.boxes) * max(self.tile.depth, self.window.depth)

    @cached_property
    def tile(self) -> Planes:
        return self._planes([axis.y_size for axis in self.axes], self.strips * self.strip, self.octets, 0)

    @cached_property
    def window(self) -> Planes:
        (_, rows, columns), height = self.axes, self.tile.rows
        # Past the padding, all boxes need as many rows as the one before or fewer.
        tops = range(0, min(rows.y_size, max(rows.before, 0) + height), height)
        needed = max(
            min(min(top + height, rows.y_size) + rows.taps - 1 - rows.before, rows.x_size) - max(top - rows.before, 0)
            for top in tops
        )
        reach = min(OCTET * self.octets, columns.y_size) + columns.taps - 1 - columns.before
        octets = ceil_div(self.shift + min(reach, columns.x_size + (self.boxes[1] > 1) * reach), OCTET)
        return self._planes([axis.x_size for axis in self.axes], max(needed, 1), max(octets, 1), self.shift)

    def _planes(self, sizes: list[int], rows: int, octets: int, shift: int) -> Planes:
        task, (depth, height, width) = self.task, sizes
        # The swizzle exchanges rows within aligned groups.
        stacked = round_up(self.images * rows, math.gcd(self.strip, 8))
        if task.channels_last:
            vector = math.gcd(task.alignment // 2, task.groups, self.block_channels)
            return Planes(depth, height, width, rows, octets, vector, stacked)
        # With this remainder, the rows and octets that a warp moves at once lie in different banks.
        remainder = octets if octets % 2 else 8 // math.gcd(octets, 8)
        pitch = stacked + (remainder - stacked) % 8 * (octets > 1)
        return Planes(depth, height, width, rows, octets, math.gcd(task.alignment // 2, width, shift), pitch)

    @cached_property
    def diagonals(self) -> range:
        """Returns by how many octets the window may be ahead of the tile that it contributes to."""
        columns = self.axes[2]
        lead = self.shift - columns.before
        first = max(lead // OCTET, 1 - self.octets)
        last = min(ceil_div(lead + columns.taps - 1, OCTET), self.window.octets - 1)
        return range(first, max(last, first) + 1)

    @cached_property
    def octets_met(self) -> tuple[int, ...]:
        """Returns, for each octet of the tile, how many of the window's contribute to it."""
        window = range(self.window.octets)
        return tuple(sum(octet + ahead in window for ahead in self.diagonals) for octet in range(self.octets))

    @cached_property
    def work(self) -> tuple[int, int]:
        """Counts the matrix products and the loads of the window's rows, for one channel and item."""
        rows = self.axes[1]
        # The first and last step that meet more than padding.
        first, last = rows.before - (self.boxes[0] * self.strips - 1) * self.strip, rows.before + rows.x_size - 1
        pairs = [range(max(first, row) // 2, min(last, row + rows.taps - 1) // 2 + 1) for row in range(self.strip)]
        products, loads = sum(map(len, pairs)) * sum(self.octets_met), len(set().union(*pairs)) * self.window.octets
        return self.slabs * products, self.slabs * loads

    @property
    def warp_channels(self) -> int:
        return self.block_channels // self.warps

    def turns(self, planes: Planes) -> int:
        """Returns how many pieces of a box a thread moves."""
        stacked = self.images * planes.rows
        if not self.task.channels_last:
            return ceil_div(OCTET * planes.octets // planes.vector * stacked, self.threads)
        spots = self.threads // (4 * self.block_channels // planes.vector)
        rows = min(spots, 1 << (stacked - 1).bit_length())
        return ceil_div(stacked, rows) * ceil_div(planes.octets, spots // rows)

    def accesses(self, planes: Planes) -> int:
        return self.turns(planes) * (2 if self.task.channels_last else self.block_channels)

    @cached_property
    def registers(self) -> int:
        """Estimates the registers for what is on its way, for the sums and factors of one step, and for addresses."""
        rows, diagonals = self.axes[1], len(self.diagonals)
        live_rows = min(self.strip, rows.taps)
        window, tile = (self.accesses(each) * ceil_div(each.vector, 2) for each in (self.window, self.tile))
        # Where boxes cut the rows, the bounds checks differ from item to item.
        turns = self.turns(self.window) + self.turns(self.tile)
        checks = (self.boxes[1] > 1) * (12 * (not self.reduces) if self.task.channels_last else 3 * turns)
        if self.reduces:
            sums = 4 * (live_rows + 1) * diagonals + self.filter_lines * self.warp_channels
            return 36 + checks + window + tile + sums + 2 * self.strip * self.octets
        # Channels-last, part of the last output is still waiting when the next window begins to arrive.
        output = tile * self.adds_to_output + (3 * tile // 4 if self.task.channels_last else 10)
        return 32 + checks + window + output + 4 * self.strip * self.octets + 2 * live_rows * diagonals

    @property
    def band_words(self) -> int:
        """Returns the size of one channel's filter in shared memory."""
        return 0 if self.reduces else self.filter_lines * (OCTET * len(self.diagonals) + 6)

    def _box_bytes(self, planes: Planes) -> int:
        skew = ALL_BANKS_BYTES * self.task.channels_last * ceil_div(self.block_channels // planes.vector, 8)
        return self.block_channels * planes.plane_bytes + skew

    @property
    def _window_bytes(self) -> int:
        return round_up(self._box_bytes(self.window), ALL_BANKS_BYTES)

    @cached_property
    def _offsets(self) -> tuple[int, int, int, int]:
        """Returns where each part of shared memory ends: the zeros, a window for each slab, the tile and the bands."""
        zeros = round_up(max(self.window.plane_bytes, self.tile.plane_bytes), ALL_BANKS_BYTES) + ALL_BANKS_BYTES
        windows = zeros + self.slabs * self._window_bytes
        tile = windows + self._box_bytes(self.tile)
        return zeros, windows, tile, tile + 4 * self.block_channels * self.band_words

    @property
    def shared_bytes(self) -> int:
        return self._offsets[-1]

    def resident_blocks(self, limits: Limits) -> int:
        return limits.resident_blocks(self.threads, self.registers, self.shared_bytes)

    def is_cramped(self, resident_blocks: int) -> bool:
        spare_registers = min(_REGISTER_FILE // (resident_blocks * self.threads), 255) - self.registers
        return self.reduces and (self.axes[1].taps > _FEW_ROWS or spare_registers < _SPARE_REGISTERS)

    def _packed_strides(self, planes: Planes) -> Shape:
        return packed_strides((1, self.task.groups, planes.depth, planes.height, planes.width), self.task.channels_last)

    def source(self, resident_blocks: int, bias: bool) -> Source:
        """Returns the kernel's source. It may use all the registers that `resident_blocks` leave to a thread."""
        task, (depths, rows, columns), (window_at, tile_at, bands_at, _) = self.task, self.axes, self._offsets
        return Source.of(
            "depthwise_banded",
            **output_macros(task),
            FLIPPED=task.direction == "backward_data",
            REDUCES=self.reduces,
            BIAS=bias,
            ACCUMULATE=self.accumulates,
            CHANNELS_LAST=task.channels_last,
            CHANNELS=task.groups,
            BLOCK_CHANNELS=self.block_channels,
            WARPS=self.warps,
            FILTER_DEPTH=depths.taps,
            FILTER_ROWS=rows.taps,
            FILTER_COLUMNS=columns.taps,
            PAD_DEPTH=depths.before,
            PAD_ROWS=rows.before,
            PAD_COLUMNS=columns.before,
            IMAGES=self.images,
            STRIP=self.strip,
            SHIFT=self.shift,
            ROW_BOXES=self.boxes[0],
            COLUMN_BOXES=self.boxes[1],
            FIRST_DIAGONAL=self.diagonals.start,
            DIAGONALS=len(self.diagonals),
            ZERO_BYTES=window_at,
            WINDOW_PLANES=(*self.window, window_at),
            TILE_PLANES=(*self.tile, tile_at),
            WINDOW_BYTES=self._window_bytes,
            WINDOW_STRIDES=self.window_strides or self._packed_strides(self.window),
            TILE_STRIDES=self._packed_strides(self.tile),
            GIVEN_STRIDES=self.given_strides or self._packed_strides(self.tile),
            BANDS_AT=bands_at,
            RESIDENT_BLOCKS=resident_blocks,
            CRAMPED=self.is_cramped(resident_blocks),
        )
