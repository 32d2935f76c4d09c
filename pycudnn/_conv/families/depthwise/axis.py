"""Cuts one spatial axis into tiles and boxes. This is the host's side of axis.cuh."""

from dataclasses import dataclass
from functools import cached_property

from pycudnn._conv.task import Axis
from pycudnn._core.strides import ceil_div


@dataclass(frozen=True)
class TiledAxis:
    axis: Axis
    in_x: bool
    # Whether the sizes are compiled in. If not, `axis` has typical ones.
    static: bool
    rolled: bool
    tile: int

    @cached_property
    def tile_size(self) -> int:
        return self.axis.x_size if self.in_x else self.axis.y_size

    @cached_property
    def window_size(self) -> int:
        return self.axis.y_size if self.in_x else self.axis.x_size

    @cached_property
    def taps(self) -> int:
        return 1 if self.rolled else self.axis.taps

    @cached_property
    def slabs(self) -> int:
        return self.axis.taps if self.rolled else 1

    @cached_property
    def step(self) -> int:
        return self.axis.dilation if self.axis.stride == 1 and self.taps > 1 else 1

    @cached_property
    def interleaved(self) -> int:
        """Returns how many tiles interleave under dilation. A box holds a multiple of so many."""
        return self.step if self.tile > 1 else 1

    @cached_property
    def tiles(self) -> int:
        """Returns how many tiles cover the axis."""
        return ceil_div(self.tile_size, self.tile * self.interleaved) * self.interleaved

    def lowest(self, at: int) -> int:
        _, _, taps, stride, dilation, before = self.axis
        return ceil_div(at + before - (taps - 1) * dilation, stride) if self.in_x else at * stride - before

    def highest(self, at: int) -> int:
        _, _, taps, stride, dilation, before = self.axis
        return (at + before) // stride if self.in_x else at * stride - before + (taps - 1) * dilation

    def window_length(self, tile: int) -> int:
        """Returns how many positions a tile of that size takes its terms from."""
        return (self.highest((tile - 1) * self.step) - self.lowest(0)) // self.step + 1

    def window_start(self, tile_start: int) -> int:
        return self.lowest(0) + (tile_start // self.axis.stride if self.in_x else tile_start * self.axis.stride)

    def tile_start(self, index: int) -> int:
        return index // self.step * self.step * self.tile + index % self.step

    def tile_extent(self, tiles: int) -> int:
        """Returns the most positions of the tile tensor in a box of that many tiles."""
        return min(tiles * self.tile, self.tile_size) if self.static else tiles * self.tile

    def window_extent(self, tiles: int) -> int:
        """Returns the most positions of the window tensor that such a box needs."""
        if self.static and tiles >= self.tiles:
            return self.window_size
        length = tiles * self.tile
        # In x, the box of a rolled axis may begin at any phase of the stride.
        phases = range(min(self.axis.stride, self.tiles)) if self.in_x and self.rolled else (0,)
        needed = max(1, *(self.highest((box + 1) * length - 1) - self.lowest(box * length) + 1 for box in phases))
        return min(needed, self.window_size) if self.static else needed

    @cached_property
    def work(self) -> tuple[int, int, int]:
        """Counts one tile's products in a slab, the window positions that it loads, and those that it must check."""
        if self.rolled:
            return 1, 1, 0
        _, _, taps, stride, dilation, before = self.axis
        reached = []
        for at in range(0, min(self.tile * self.step, self.tile_size), self.step):
            for tap in range(taps):
                scaled = at + before - tap * dilation
                if not self.in_x or scaled % stride == 0:
                    reached.append(scaled // stride if self.in_x else at * stride - before + tap * dilation)
        if not self.static:
            return len(reached), len(set(reached)), len(set(reached))
        last = self.window_start(min(self.tile_start(self.tiles - 1), self.tile_size - 1)) - self.lowest(0)
        reached = [at for at in reached if at + last >= 0 and at < self.window_size]
        return (len(reached), len(set(reached)), sum(at < 0 or at + last >= self.window_size for at in set(reached)))

    @cached_property
    def share_inside(self) -> float:
        """Estimates what share of the products meets x rather than its padding."""
        if self.tiles == 1 and not self.rolled:
            return 1.0
        x_size, y_size, taps, stride, dilation, before = self.axis
        shifts = (tap * dilation - before for tap in range(taps))
        spans = (min(y_size, ceil_div(x_size - shift, stride)) - max(0, ceil_div(-shift, stride)) for shift in shifts)
        return max(sum(max(span, 0) for span in spans), 1) / (taps * y_size)

    def constants(self, tiles: int) -> tuple[int, ...]:
        sizes = self.axis[:2] if self.static else (0, 0)
        return (*sizes, *self.axis[2:], self.tile, tiles, self.rolled)


def anchor(axis: Axis) -> int:
    """Returns the first tap that clears the padding. It depends on no size."""
    return ceil_div(axis.before, axis.dilation)


def is_anchored(axis: Axis) -> bool:
    """Returns whether the anchor tap links every position of y to one inside x."""
    last = (axis.y_size - 1) * axis.stride + anchor(axis) * axis.dilation - axis.before
    return anchor(axis) < axis.taps and last < axis.x_size
