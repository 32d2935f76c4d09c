"""A `Tiling` says how a block's warps share a product. With that product, it is all that a kernel is compiled for."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from pycudnn._conv.families.box import CHUNK_BYTES
from pycudnn._conv.families.compiling import AXIS_MACROS, output_macros
from pycudnn._conv.families.grouped.product import CHUNK, Cell, Product
from pycudnn._core.strides import ceil_div
from pycudnn._gpu.device import WARP, Limits
from pycudnn._gpu.source import C_TYPES, Constant, Source

# Addresses, counters and the factors on their way to the tensor cores.
_OTHER_REGISTERS = 56
_WIDEST_PIECE = 32


class Cells(NamedTuple):
    """Holds the last arguments of grouped_cells.cuh's template."""

    is_gathered: bool
    folds: bool
    pieces: int
    width: int
    chunks: int

    @classmethod
    def of(cls, cell: Cell, groups: int) -> "Cells":
        channels, width = groups * cell.width, cell.width
        if width % CHUNK == 0:
            width = min(channels, _WIDEST_PIECE)
            width = max(each for each in range(CHUNK, width + 1, CHUNK) if channels % each == 0)
        return cls(cell.is_gathered, cell.folded_taps > 1, channels // width, width, groups * cell.chunks)

    @property
    def channels(self) -> int:
        return self.pieces * self.width

    @property
    def parts(self) -> int:
        """Returns how many threads share a cell."""
        return self.pieces if self.is_gathered else self.chunks

    def step_bytes(self, step: int = 1) -> int:
        return CHUNK_BYTES * (step * self.chunks | 1)


@dataclass(frozen=True)
class Tiling:
    product: Product
    # A warp's slice: so many groups, and of each so many tiles of 8 columns.
    warp_groups: int
    tiles: int
    # How many slices a block has along the groups, the columns and, in a filter gradient, the terms.
    slices: tuple[int, int, int]
    teams: int
    stages: int

    @classmethod
    def of(cls, product: Product, parameters: list[Any]) -> "Tiling":
        warp_groups, tiles, slices, teams, stages = parameters
        return cls(product, warp_groups, tiles, tuple(slices), teams, stages)

    @property
    def parameters(self) -> list[Any]:
        return [self.warp_groups, self.tiles, self.slices, self.teams, self.stages]

    @property
    def name(self) -> str:
        product, slices = self.product, "x".join(map(str, self.slices))
        kind = "joined," * (product.joined > 1) + "lines," * product.has_lines
        return f"{kind}slice={self.warp_groups}x{self.tiles},slices={slices},teams={self.teams},stages={self.stages}"

    @cached_property
    def threads(self) -> int:
        return WARP * math.prod(self.slices) * self.teams

    @property
    def block_groups(self) -> int:
        return self.warp_groups * self.slices[0]

    @property
    def block_columns(self) -> int:
        return min(CHUNK * self.tiles * self.slices[1], self.product.grid.width)

    @cached_property
    def channel_blocks(self) -> int:
        product = self.product
        return ceil_div(product.groups, self.block_groups) * ceil_div(product.grid.width, self.block_columns)

    @cached_property
    def window(self) -> Cells:
        return Cells.of(self.product.window, self.block_groups)

    @cached_property
    def grid(self) -> Cells:
        return Cells.of(self.product.grid._replace(width=self.block_columns), self.block_groups)

    @cached_property
    def warp_terms(self) -> int:
        product = self.product
        return 2 * ceil_div(ceil_div(product.terms, 2), self.slices[2]) if product.reduces else product.terms

    @property
    def registers(self) -> int:
        """Estimates a thread's registers. For each tile, a term takes one for weights or two for the gradient."""
        tiles = self.warp_groups * self.tiles
        if self.product.reduces:
            return (2 * self.warp_terms + 2) * tiles + self.warp_terms // 2 + _OTHER_REGISTERS - 16
        return (self.warp_terms + 4 + 2 * self.product.task.bias) * tiles + _OTHER_REGISTERS

    @cached_property
    def weight_bytes(self) -> int:
        """Returns the bytes of shared memory for the block's rows of w or of dw."""
        product = self.product
        rows = self.window.channels if product.in_x else self.grid.channels // product.lines
        return rows * self._row_pitch * (4 if product.reduces else 2) + 2 * CHUNK_BYTES

    @property
    def _row_pitch(self) -> int:
        """Returns a pitch that keeps rows which lie two apart out of each other's banks."""
        length = self.product.row_length
        if self.product.reduces:
            return length + (4 - length) % 8
        return length + (CHUNK if length // CHUNK % 2 == 0 else 2 * CHUNK)

    def resident_blocks(self, limits: Limits) -> int:
        return max(limits.resident_blocks(self.threads, min(self.registers, 255), 0), 1)

    def source(self, resident_blocks: int, bias: bool) -> Source:
        product, task = self.product, self.product.task
        macros: dict[str, Constant] = {
            "GRID_IN_X": product.in_x,
            "CHANNELS_LAST": task.channels_last,
            "W_CHANNELS_LAST": task.w_channels_last,
            "BATCH_IS_DEPTH": len(task.axes) < 3,
            **{macro: axis[:4] for macro, axis in zip(AXIS_MACROS, product.axes, strict=True)},
            "WINDOW_WIDTH": product.window.width,
            "GRID_WIDTH": product.grid.width,
            "JOINED": product.joined,
            "WINDOW_CELLS": self.window[:4],
            "WARP_GROUPS": self.warp_groups,
            "WARP_TILES": self.tiles,
            **dict(zip(("GROUP_SLICES", "COLUMN_SLICES", "TERM_SLICES"), self.slices, strict=True)),
            "BLOCK_TEAMS": self.teams,
            "STAGES": self.stages,
            "RESIDENT_BLOCKS": resident_blocks,
        }
        if product.reduces:
            macros |= {"T": C_TYPES[task.dtype], "GIVEN_CELLS": self.grid[:4], "TABLE_PITCH": self._row_pitch}
            return Source.of("grouped_filter", **macros)
        finished = task.bare if product.has_lines else task
        macros |= {"BIAS": bias and finished.bias, "ACCUMULATE": finished.accumulate, **output_macros(finished)}
        macros |= {"LINES": product.lines, "ALIGNED_OUTPUT": not product.grid.is_gathered}
        macros |= {"ALIGNED_WEIGHTS": task.alignment >= CHUNK_BYTES}
        return Source.of("grouped_output", **macros, WEIGHT_PITCH=self._row_pitch)
