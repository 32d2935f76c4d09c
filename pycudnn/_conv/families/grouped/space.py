"""Lists the products, tilings and boxes that the grouped kernels can run a task with."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache

from pycudnn._conv.families.grouped.boxes import POSITIONS, Boxing, Sizes
from pycudnn._conv.families.grouped.product import CHUNK, Product
from pycudnn._conv.families.grouped.tiling import Tiling
from pycudnn._conv.task import Task
from pycudnn._core.dtypes import ITEMSIZE
from pycudnn._core.strides import Shape, ceil_div, even_share
from pycudnn._gpu.device import WARP, Limits

MOST_WIDTH = 64
# Offsets are 32 bits wide.
_MOST_ELEMENTS = 2**30
_MOST_STRIDE = 8
_MOST_PHASES = 16
_MOST_REGISTERS = 236
_WARPS = range(3, 17)
# Channels-last, a block that reads shorter runs than 64 bytes falls behind.
_LEAST_BLOCK_CHANNELS, _MOST_BLOCK_CHANNELS = 32, 128
_MOST_TILES = 8
_MOST_SLICES = 8
_TEAMS = (1, 2, 3, 4, 8)
# Boxes are tried with at most so many positions, and at most so many columns.
_POSITIONS = (16, 32, 64, 96, 128, 192, 256, 384, 512, 768, 1024)
_COLUMNS = (256, 128, 64, 32, 16)
_TALL = 4


def objection(task: Task, limits: Limits) -> str | None:
    widths = task.x_channels // task.groups, task.y_channels // task.groups
    if limits.arch < 80 or ITEMSIZE[task.dtype] != 2:
        return "it takes only float16 and bfloat16, from sm_80 on"
    if (min(widths) if task.groups == 1 else max(widths)) > MOST_WIDTH or (task.is_depthwise and task.groups > 1):
        return f"it takes only groups of 2 to {MOST_WIDTH} channels, or one group with that few on one side"
    if max(task.x.size, task.y.size, task.w.size) >= _MOST_ELEMENTS:
        return "it takes only tensors of fewer than 2^30 elements"
    if any(axis.stride > _MOST_STRIDE or max(axis.before, axis.dilation) > _MOST_ELEMENTS >> 20 for axis in task.axes):
        return f"it takes only strides up to {_MOST_STRIDE}, and padding and dilation up to 1024"
    return None


def products(task: Task) -> tuple[Product, ...]:
    """Returns the products that compute the task, the most promising first."""
    return _variants(Product.of(task))


@lru_cache(256)
def _variants(plain: Product) -> tuple[Product, ...]:
    """Returns the variants of a product. They are cached, so that all sizes of a layer share their properties."""
    task, variants = plain.task, []
    widest = max(plain.window.width, plain.grid.width)
    if widest in (2, 4) and task.groups % (CHUNK // widest) == 0:
        variants.append(replace(plain, joined=CHUNK // widest))
    has_rows = task.taps > task.axes[-1].taps
    if task.groups == 1 and has_rows and not plain.reduces and plain.grid.width < CHUNK < plain.window.width:
        variants.append(replace(plain, has_lines=True))
    return *variants, plain


@lru_cache(256)
def has_tilings(product: Product, limits: Limits) -> bool:
    return any(tilings(product, limits))


def tilings(product: Product, limits: Limits) -> Iterator[Tiling]:
    phases = math.prod(axis.phases for axis in product.axes)
    if phases > _MOST_PHASES or any(axis.phases > 1 and axis.dilation > 1 for axis in product.axes):
        return
    # Cells that are gathered free their stage, so one can be enough.
    frees_its_stage = product.window.is_gathered and (product.grid.is_gathered or not product.reduces)
    for slicing, teams, stages in itertools.product(_slicings(product), _TEAMS, (1, 2) if frees_its_stage else (2,)):
        tiling = Tiling(product, *slicing, teams, stages)
        fits = tiling.threads // WARP in _WARPS and tiling.registers <= _MOST_REGISTERS
        if fits and limits.resident_blocks(tiling.threads, tiling.registers, tiling.weight_bytes):
            yield tiling


def _slicings(product: Product) -> Iterator[tuple[int, int, tuple[int, int, int]]]:
    """Lists the choices of a warp's groups and tiles, and of a block's slices."""
    all_tiles, pairs = product.grid.chunks, ceil_div(product.terms, 2)
    widest = max(product.window.width, product.grid.width)
    # Only the whole chunks of a single group can be shared among blocks, and not those of a head's x.
    may_cut = product.groups == 1 and product.grid.width % CHUNK == 0
    may_cut &= not (product.has_lines or (product.reduces and product.in_x))
    least = min(ceil_div(_LEAST_BLOCK_CHANNELS, widest), product.groups, 4)
    most = max(_MOST_BLOCK_CHANNELS // widest, 1)
    term_slices = [ceil_div(pairs, each) for each in _even_parts(pairs, pairs)] if product.reduces else [1]
    # Groups that can fill whole cache lines should.
    group_counts = (1, 2, 4) if _MOST_BLOCK_CHANNELS % widest == 0 and product.groups % 2 == 0 else (1, 2, 3, 4)
    for tiles in _even_parts(all_tiles, _MOST_TILES):
        column_slices = ceil_div(all_tiles, tiles)
        if may_cut:
            column_slices = even_share(column_slices, _MOST_BLOCK_CHANNELS // (tiles * CHUNK))
        warp_groups = [each for each in (1, 2, 4) if each == 1 or (column_slices == 1 and each * tiles <= 4)]
        for groups, group_slices, terms in itertools.product(warp_groups, group_counts, term_slices):
            if least <= groups * group_slices <= min(most, product.groups) and terms <= _MOST_SLICES:
                yield groups, tiles, (group_slices, column_slices, terms)


def boxings(tiling: Tiling, sizes: Sizes, limits: Limits) -> Iterator[Boxing]:
    """Lists a few boxings that fit shared memory and cut each axis about evenly. Each new size pays for them all."""
    product = tiling.product
    widths = list(dict.fromkeys(even_share(sizes.grid[2], most) for most in _COLUMNS))
    # Channels-last, tall boxes have less halo and longer sweeps. Contiguous, wide ones have longer runs.
    is_tall = product.task.channels_last and sizes.grid[1] >= _TALL
    fitting = (list(_of_width(tiling, sizes, width, limits)) for width in (widths[::-1] if is_tall else widths))
    return itertools.chain.from_iterable(itertools.islice(filter(None, fitting), 2 if is_tall else 3))


def _of_width(tiling: Tiling, sizes: Sizes, width: int, limits: Limits) -> Iterator[Boxing]:
    # A smaller box leaves teams idle, but the smallest may be all that fits.
    targets = [each for each in _POSITIONS if each >= POSITIONS * tiling.teams or each == POSITIONS]
    for depth in (1, 2, 4) if tiling.product.axes[0].taps > 1 else (1,):
        lines = filter(None, (positions // (width * depth) for positions in targets))
        for box in dict.fromkeys(_box(sizes, depth, count, width) for count in lines):
            if (boxing := Boxing(tiling, sizes, box)).shared_bytes > limits.shared_bytes_per_block:
                break
            yield boxing


def box_like(model: Shape, sizes: Sizes) -> Shape:
    """Returns a box that has about as many positions, and cuts each axis of these sizes about evenly."""
    depth, rows, columns = model
    # The rows that the grid lacks, as a sequence's does, become columns.
    width = even_share(sizes.grid[2], min(columns * max(rows // sizes.grid[1], 1), _COLUMNS[0]))
    return _box(sizes, depth, rows * columns // width, width)


def _box(sizes: Sizes, depth: int, lines: int, width: int) -> Shape:
    """Returns a box of so many lines at each depth. Those that an image has no rows for add to the depth."""
    depths, rows, _ = sizes.grid
    height = even_share(rows, lines)
    return even_share(depths, depth * (lines // height)), height, width


def _even_parts(count: int, most: int) -> list[int]:
    """Returns the sizes up to `most` of the parts that cut a count about evenly, the largest first."""
    return list(dict.fromkeys(even_share(count, each) for each in range(most, 0, -1)))
