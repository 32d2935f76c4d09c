"""Lists the bandings worth considering for a task. They follow from its sizes and the device's limits alone."""

import itertools
import math
from collections.abc import Iterator

from pycudnn._conv.families.depthwise.banding import OCTET, STRIPS, Banding, as_forward
from pycudnn._conv.task import Task
from pycudnn._core.dtypes import ITEMSIZE
from pycudnn._core.strides import ceil_div, even_share
from pycudnn._gpu.device import SECTOR_BYTES, Limits

_FIRST_ARCH = 80
# With fewer taps, the CUDA cores are near enough to the speed of memory.
_LEAST_TAPS = 25
# The kernel takes filters of these sizes along depth, rows and columns.
_TAPS = (range(1, 8), range(3, 32), range(3, 32))
_STRIP_ROWS = range(1, 9)
# (channels, warps) of a block, contiguous and channels-last. There, fewer than 32 channels slow memory down.
_BLOCKS = (((2, 2), (4, 4), (8, 8)), ((8, 8), (16, 8), (16, 16), (32, 8), (32, 16), (64, 16)))
# Runs shorter than a sector triple the time of a copy. Only the arithmetic of so many taps can hide that.
_LEAST_TAPS_FOR_SHORT_RUNS = 49
_MOST_OCTETS = 8
_MOST_REGISTERS = 256
# Past this the unrolled code takes seconds to compile.
_MOST_PRODUCTS = 1200
# The kernel keeps item numbers, and offsets within a box, in 32 bits.
_MOST_COUNT = 2**30


def can_be_banded(task: Task, limits: Limits) -> bool:
    positions = task.batch * math.prod(max(axis.x_size, axis.y_size) for axis in task.axes)
    return (
        limits.arch >= _FIRST_ARCH
        and task.direction != "backward"
        and ITEMSIZE[task.dtype] == 2
        and task.x_channels == task.y_channels == task.groups
        and task.taps >= _LEAST_TAPS
        and all(axis.taps in taps for axis, taps in zip(task.padded_axes(3), _TAPS, strict=True))
        and all(axis.stride == axis.dilation == 1 and axis.before < axis.taps for axis in task.axes)
        # Shared memory has one tile for either.
        and not (task.accumulate and task.residual)
        # Channels move in pairs at least.
        and not (task.channels_last and (task.groups % 2 or task.alignment < 4))
        and max(_sample_size(task), positions, task.w.size) < _MOST_COUNT
    )


def bandings(task: Task, limits: Limits) -> Iterator[Banding]:
    _, rows, columns = as_forward(task)
    all_octets = ceil_div(columns.y_size, OCTET)
    widths = {even_share(all_octets, most) for most in (2, 4, _MOST_OCTETS)}
    for strip, octets in itertools.product(_STRIP_ROWS[: rows.y_size], sorted(widths)):
        strips = even_share(ceil_div(rows.y_size, strip), STRIPS)
        most_images = min(STRIPS // strips, task.batch, _MOST_COUNT // _sample_size(task))
        # Only a box that spans the row can do without the columns before it.
        least_shift = columns.before * (octets < all_octets)
        shifted = (
            Banding(task, *_BLOCKS[task.channels_last][0], most_images, strips, strip, octets, shift)
            for shift in range(least_shift, least_shift + OCTET)
        )
        shift = min(shifted, key=_cost_of_shift).shift
        # A box that is not quite full can share a small layer out more evenly.
        image_counts = {even_share(task.batch, most) for most in range(most_images, 2 * most_images // 3, -1)}
        for block, images in itertools.product(_blocks(task), sorted(image_counts)):
            banding = Banding(task, *block, images, strips, strip, octets, shift)
            is_small = (
                banding.registers <= _MOST_REGISTERS and banding.work[0] * banding.warp_channels <= _MOST_PRODUCTS
            )
            if is_small and banding.resident_blocks(limits):
                yield banding


def _blocks(task: Task) -> list[tuple[int, int]]:
    needs_sectors = task.channels_last and task.taps < _LEAST_TAPS_FOR_SHORT_RUNS
    least_channels = min(SECTOR_BYTES // ITEMSIZE[task.dtype], task.groups) if needs_sectors else 0
    return [block for block in _BLOCKS[task.channels_last] if block[0] >= least_channels]


def _sample_size(task: Task) -> int:
    return max(task.x.size, task.y.size) // task.batch


def _cost_of_shift(banding: Banding) -> float:
    """Scores a shift. A shift can spare a diagonal, but may add an octet to the window or narrow its accesses."""
    window = banding.window
    return sum(banding.octets_met) + window.octets * (1.5 + 3 / window.vector) + len(banding.diagonals) / 2
