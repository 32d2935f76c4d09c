"""A `Product` is a task as the matrix product of grouped.cuh. It leaves out the batch and the spatial sizes."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from pycudnn._conv.task import Axis, Task
from pycudnn._core.operands import MAX_ALIGNMENT
from pycudnn._core.strides import ceil_div

# The 16-bit elements of a chunk, which is also the side of the tensor cores' smallest matrix.
CHUNK = 8
# The elements of a filter row that one cell can hold.
MOST_FOLDED = 64


class GridAxis(NamedTuple):
    """Holds the fields of the kernels' struct of that name."""

    taps: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    in_x: bool = False

    @property
    def step(self) -> int:
        """Returns the distance between the windows of neighbouring positions."""
        return 1 if self.in_x else self.stride

    @property
    def phases(self) -> int:
        return self.stride if self.in_x else 1

    def window(self, positions: int) -> int:
        """Returns how far the windows of so many positions reach together."""
        last = (self.taps - 1) * self.dilation - self.before
        return (positions - 1) * self.step + last // self.phases - -self.before // self.phases + 1


class Cell(NamedTuple):
    """Describes how grouped_cells.cuh holds the channels of one pixel, for one group."""

    width: int
    is_gathered: bool
    folded_taps: int = 1

    @property
    def chunks(self) -> int:
        return ceil_div(self.folded_taps * self.width, CHUNK)


@dataclass(frozen=True)
class Product:
    # With a batch and sizes of 1.
    task: Task
    # So many of the task's groups count as one, with zeros between their weights.
    joined: int = 1
    # Whether the filter's rows and depths go to the product's columns, for grouped_lines.cu to add up.
    has_lines: bool = False

    @classmethod
    def of(cls, task: Task) -> "Product":
        axes = tuple(Axis(1, 1, *axis[2:]) for axis in task.padded_axes(2))
        return cls(replace(task, batch=1, axes=axes, scaled=False, dw_dtype=task.dtype, db_dtype=task.dtype))

    @property
    def reduces(self) -> bool:
        return self.task.direction == "backward_filter"

    @property
    def groups(self) -> int:
        return self.task.groups // self.joined

    @cached_property
    def in_x(self) -> bool:
        """Returns whether the grid is in x.

        A head's filter gradient has it there, so its few channels are the window.
        """
        task = self.task
        is_head = task.groups == 1 and task.y_channels < min(CHUNK, task.x_channels)
        is_unstrided = all(axis.stride == 1 for axis in task.axes)
        return task.direction == "backward_data" or (self.reduces and is_head and is_unstrided)

    @cached_property
    def filter_axes(self) -> tuple[GridAxis, ...]:
        return tuple(GridAxis(*axis[2:], self.in_x) for axis in self.task.padded_axes(3))

    @cached_property
    def axes(self) -> tuple[GridAxis, ...]:
        """Returns the axes of depth, rows and columns."""
        return (GridAxis(), GridAxis(), self.filter_axes[2]) if self.has_lines else self.filter_axes

    @property
    def lines(self) -> int:
        return self.task.taps // self.task.axes[-1].taps if self.has_lines else 1

    @cached_property
    def window(self) -> Cell:
        width, columns = self._widths[self.in_x], self.axes[2]
        folds = width < CHUNK and columns.phases == 1 and columns.taps * width <= MOST_FOLDED
        return Cell(width, not self._is_aligned(width), columns.taps if folds else 1)

    @cached_property
    def grid(self) -> Cell:
        width = self._widths[not self.in_x] * self.lines
        return Cell(width, not self._is_aligned(width))

    @cached_property
    def terms(self) -> int:
        """Returns how many chunks one position's outputs sum over, at all its phases."""
        return math.prod(axis.taps for axis in self.axes) // self.window.folded_taps * self.window.chunks

    @cached_property
    def row_length(self) -> int:
        """Returns how many weights one channel of y has."""
        return self.task.w.size // self.task.y_channels

    @property
    def _widths(self) -> tuple[int, int]:
        """Returns the widths of a group in x and in y."""
        return self.task.x_channels // self.groups, self.task.y_channels // self.groups

    def _is_aligned(self, width: int) -> bool:
        return self.task.channels_last and self.task.alignment >= MAX_ALIGNMENT and width % CHUNK == 0
