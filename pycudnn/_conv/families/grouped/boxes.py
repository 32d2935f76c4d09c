"""A `Boxing` is a tiling at a task's sizes. It cuts the grid into boxes, and lays one out in shared memory."""

import math
from typing import Any, NamedTuple

from pycudnn._conv.families.box import CHUNK_BYTES, PER_STEP, BoxLayout, lay_out, sweep
from pycudnn._conv.families.grouped.product import CHUNK, GridAxis, Product
from pycudnn._conv.families.grouped.tiling import Cells, Tiling
from pycudnn._conv.task import Task
from pycudnn._core.strides import Shape, ceil_div, round_up
from pycudnn._gpu.device import ALL_BANKS_BYTES, Limits
from pycudnn._gpu.launch.elementwise import divisors

# The positions of one product on the tensor cores.
POSITIONS = 16
_CHANNEL, _DEPTH, _ROW, _COLUMN = range(4)
_PLACE_BYTES = 12
_POINTWISE = (GridAxis(),) * 3


class Sizes(NamedTuple):
    """Holds the depth, rows and columns of the grid and of both tensors. Where there is no depth, the batch is that."""

    images: int
    grid: Shape
    in_grid_tensor: Shape
    in_window_tensor: Shape

    @classmethod
    def of(cls, task: Task, product: Product) -> "Sizes":
        is_flat = len(task.axes) < 3
        x, y = ([axis[side] for axis in task.padded_axes(3)] for side in (0, 1))
        if is_flat:
            x[0] = y[0] = task.batch
        own, window = (x, y) if product.in_x else (y, x)
        if product.has_lines:
            own[:2] = window[:2]
        grid = tuple(ceil_div(size, axis.phases) for size, axis in zip(own, product.axes, strict=True))
        return cls(1 if is_flat else task.batch, grid, tuple(own), tuple(window))


class CellLayout(NamedTuple):
    """Holds the fields of the kernels' struct of that name."""

    cells: Cells
    extents: Shape
    pitches: tuple[int, int]
    nbytes: int
    as_in_tensor: BoxLayout

    @property
    def stage_bytes(self) -> int:
        return self.as_in_tensor.nbytes if self.cells.is_gathered else self.nbytes

    @property
    def gathered_bytes(self) -> int:
        return self.nbytes if self.cells.is_gathered else 0

    def fields(self, threads: int) -> tuple[int, ...]:
        cells, (depths, rows, columns) = self.cells, self.extents
        # A gathering thread takes a piece at each step, with about two instructions for each element.
        per_step = 2 * CHUNK * cells.chunks // cells.pieces if cells.is_gathered else PER_STEP
        starts = depths, sweep(depths * rows * columns * cells.parts, rows, threads, per_step=per_step).teams, columns
        counts = *_extents(self.extents), *_extents(starts), *divisors([math.prod(starts)])
        return *counts, *self.pitches, *self.as_in_tensor.fields(threads)


class Boxing:
    """Lays out shared memory for one size of box.

    Shared memory holds the stages, the gathered cells, the outputs and the places, one after another.

    The weights pass through it before the first box, and a filter gradient after the last.
    """

    def __init__(self, tiling: Tiling, sizes: Sizes, box: Shape) -> None:
        self.tiling, self.sizes, self.box, product = tiling, sizes, box, tiling.product
        self.boxes = tuple(map(ceil_div, sizes.grid, box))
        self.items = sizes.images * math.prod(self.boxes)
        window = self._cells(tiling.window, product.axes, sizes.in_window_tensor, product.window.width)
        self.inputs, self.outputs = [window], None
        if product.reduces:
            self.inputs.append(given := self._given_cells())
            stage = window.stage_bytes + given.stage_bytes
            given_cells_at = tiling.stages * stage + window.gathered_bytes
            self._offsets = stage, window.stage_bytes, tiling.stages * stage, given_cells_at
            self.shared_bytes = max(given_cells_at + given.gathered_bytes, tiling.weight_bytes)
            return
        extents = tuple(count * axis.phases for count, axis in zip(box, product.axes, strict=True))
        self.outputs = self._as_in_tensor(tiling.grid, sizes.in_grid_tensor, extents, product.grid.width, True)
        cells_at = tiling.stages * window.stage_bytes
        outputs_at = cells_at + window.gathered_bytes
        places_at = outputs_at + self.outputs.nbytes * (not product.has_lines)
        self._offsets = window.stage_bytes, cells_at, outputs_at, places_at
        end = places_at + _PLACE_BYTES * round_up(math.prod(box), POSITIONS)
        self.shared_bytes = max(end, window.stage_bytes + tiling.weight_bytes)

    @property
    def parameters(self) -> list[Any]:
        return [self.tiling.parameters, self.box]

    def resident_blocks(self, registers: int, limits: Limits) -> int:
        return max(limits.resident_blocks(self.tiling.threads, registers, self.shared_bytes), 1)

    def fields(self, partitions: int) -> tuple[int, ...]:
        """Returns the kernel's arguments from its `Cut` on."""
        tiling = self.tiling
        cut = *_extents(self.box), *_extents(self.boxes), *divisors((math.prod(self.boxes), tiling.channel_blocks))
        counts = math.prod(self.box), self.sizes.images, self.items, partitions, tiling.product.groups
        layouts = (field for each in (*self.inputs, self.outputs) if each for field in each.fields(tiling.threads))
        return *cut, *counts, *layouts, *self._offsets

    def _given_cells(self) -> CellLayout:
        """Returns the cells of the given tensor. They have no gaps, and zeros fill up those of the last product."""
        cells = self._cells(self.tiling.grid, _POINTWISE, self.sizes.in_grid_tensor, self.tiling.product.grid.width)
        return cells._replace(nbytes=round_up(math.prod(self.box), POSITIONS) * cells.cells.step_bytes())

    def _cells(self, cells: Cells, axes: tuple[GridAxis, ...], sizes: Shape, width: int) -> CellLayout:
        _, rows, columns = self.box
        reached = tuple(map(GridAxis.window, axes, self.box))
        extents = (*reached[:2], columns) if cells.folds else reached
        step = 1 if cells.folds else axes[2].step
        step_bytes = cells.step_bytes(step)
        # Positions should keep to their turn in the banks where a line of the box ends.
        row_pitch = _pitch(ceil_div(extents[2], step) * step_bytes, axes[1].step, columns * step_bytes)
        depth_pitch = _pitch(extents[1] * row_pitch, axes[0].step, rows * columns * step_bytes)
        as_in_tensor = self._as_in_tensor(cells, sizes, reached, width, False)
        return CellLayout(cells, extents, (row_pitch, depth_pitch), extents[0] * depth_pitch, as_in_tensor)

    def _as_in_tensor(self, cells: Cells, sizes: Shape, extents: Shape, width: int, is_written: bool) -> BoxLayout:
        task = self.tiling.product.task
        whole = [self.tiling.product.groups * width, *sizes]
        part = list(map(min, whole, (cells.channels, *extents)))
        channel_axis = _CHANNEL
        if len(task.axes) < 3 and not task.channels_last:
            channel_axis = _DEPTH
            for each in (whole, part):
                each[:2] = each[1::-1]
        # The lanes that write sums side by side are a pixel apart, or two channels.
        skewed = (_COLUMN if task.channels_last else channel_axis) if is_written else None
        alignment = 2 if cells.is_gathered else CHUNK_BYTES
        return lay_out(tuple(whole), tuple(part), task.channels_last, 2, alignment, True, skewed)


def _pitch(least: int, step: int, wanted: int) -> int:
    """Returns the first pitch from `least` on of which `step` end in the bank where `wanted` bytes do, or `least`."""
    pitches = range(least, least + ALL_BANKS_BYTES, CHUNK_BYTES)
    return next((each for each in pitches if (step * each - wanted) % ALL_BANKS_BYTES == 0), least)


def _extents(shape: Shape) -> tuple[int, ...]:
    return *divisors((shape[2], shape[1])), shape[0]
