"""The `grouped` family has our own kernels for narrow groups, and for stems and heads, which are one such group."""

import math
from collections.abc import Callable, Iterator
from functools import partial

from pycudnn._conv.families import matmul
from pycudnn._conv.families.grouped import choice, launch, space
from pycudnn._conv.families.grouped.product import CHUNK, MOST_FOLDED
from pycudnn._conv.families.grouped.tiling import Tiling
from pycudnn._conv.rewrites import patches, reshaped
from pycudnn._conv.task import Task
from pycudnn._core.dtypes import ITEMSIZE
from pycudnn._engine.candidate import Candidate
from pycudnn._engine.family import Family
from pycudnn._gpu.device import Device, Limits
from pycudnn._gpu.launch.program import Program
from pycudnn.errors import NotSupportedError

# cuDNN has good kernels for such groups, which read channels-last operands in place.
_CUDNNS_WIDTH = 64
_WIDEST_DENSE = 32
# Beyond so many products for each output, the work is the tensor cores' alone, and a library's kernels suit it better.
_MOST_PRODUCTS, _MOST_DENSE_PRODUCTS, _MOST_PATCH = 800, 400, 128
# A box loads all that lies between the taps. That is little beside a stretch of a sequence, but soon much in an image.
_MOST_DILATION, _MOST_SEQUENCE_REACH = 2, 64
# With fewer elements in y, our kernels do not repay what each block spends once: on its weights, or on its share of dw.
_SMALL, _SMALL_FOR_A_STRIDED_DW = 2**21, 2**23
# With so many channels in its batch, cuBLAS has enough blocks for a pointwise head's filter gradient.
_MANY_PLANES = 2048


def propose(task: Task, device: Device) -> Iterator[Candidate]:
    if reason := space.objection(task, device.limits):
        raise NotSupportedError(reason)
    tilings = (each for product in space.products(task) for each in choice.ranked_tilings(product, device.limits))
    tiling = None
    for tiling in tilings:
        yield _candidate(tiling, partial(launch.build, task, tiling, device))
    if tiling is None:
        raise NotSupportedError("the filter is too large for its registers, or its stride too large for its dilation")


def propose_if_it_wins(task: Task, device: Device) -> Iterator[Candidate]:
    if wins(task, device.limits):
        yield from propose(task, device)


def _propose_generic(task: Task, device: Device) -> Iterator[Candidate]:
    """Yields the same kernels with a box that is guessed, which spares comparing boxes."""
    for product in space.products(task) if wins(task, device.limits) else ():
        for tiling in choice.ranked_tilings(product, device.limits):
            yield _candidate(tiling, partial(launch.build_with_likely_box, task, tiling, device))


def _candidate(tiling: Tiling, build: Callable[[], Program]) -> Candidate:
    # A filter gradient drops what the joined groups make together.
    is_banded = tiling.product.joined > 1 and not tiling.product.reduces
    return Candidate(f"grouped:{tiling.name}", build, banded=is_banded, is_own_kernel=True)


def may_apply(task: Task, limits: Limits) -> bool:
    """Returns whether it applies to the task or to slices of its batch, and so is worth a line in a search."""
    return space.objection(task.altered(batch=1) if reshaped.is_huge(task) else task, limits) is None


def suits(task: Task) -> bool:
    """Returns whether the layer is like those on which it beat the libraries on Hopper."""
    narrow, wide = sorted((task.x_channels // task.groups, task.y_channels // task.groups))
    if ITEMSIZE[task.dtype] != 2 or narrow * task.taps > (_MOST_PATCH if patches.applies(task) else _MOST_PRODUCTS):
        return False
    if _has_a_wide_halo(task):
        return False
    if task.groups > 1:
        return wide < _CUDNNS_WIDTH or not task.channels_last
    if task.taps == 1:
        # A matrix product needs no help, unless it is long and too narrow to be aligned.
        return narrow < CHUNK < wide and task.y.size > task.batch * task.y_channels
    if narrow < CHUNK:
        return narrow * task.axes[-1].taps <= MOST_FOLDED
    return wide <= _WIDEST_DENSE and narrow * task.taps <= _MOST_DENSE_PRODUCTS


def _has_a_wide_halo(task: Task) -> bool:
    *outer, columns = task.axes
    if all(axis.taps == 1 for axis in outer):
        return columns.dilation > 1 and (columns.taps - 1) * columns.dilation > _MOST_SEQUENCE_REACH
    return any(axis.dilation > _MOST_DILATION and axis.taps > 1 for axis in task.axes)


def _cudnn_keeps_up_with_groups(task: Task) -> bool:
    """Returns whether cuDNN is as fast. It reads square channels-last groups of 4, 8, 16 or 32 in place."""
    width, is_strided = task.x_channels // task.groups, any(axis.stride > 1 for axis in task.axes)
    is_square = task.groups >= 4 and task.x_channels == task.y_channels and width in (4, 8, 16, 32)
    # cuDNN would need another pass for a bias or an epilogue, and wider operands for a float32 dw or float16's alpha.
    is_bare = task == task.bare and task.dw_dtype == task.dtype and not task.scaled
    if not (is_square and is_bare and task.channels_last and task.taps > 1):
        return False
    if task.direction == "backward_filter":
        small = _SMALL_FOR_A_STRIDED_DW if is_strided else _SMALL
        return (width == 32 and task.taps <= 9) or (width == 16 and task.y.size < small)
    if is_strided:
        return task.direction == "forward" and (width >= 16 or task.y.size < _SMALL)
    return (width == 4 and task.y.size < _SMALL) or (width == 32 and task.taps > 9 and task.direction != "forward")


def _cublas_keeps_up_with_a_head(task: Task) -> bool:
    """Returns whether cuBLAS is as fast. A contiguous sample of a pointwise head is one product, if it is aligned."""
    is_aligned = not task.channels_last and math.prod(task.x.shape[2:]) % CHUNK == 0
    # For volumes, cuDNN passes cuBLAS over.
    if not (is_aligned and matmul.applies(task) and task.y_channels < CHUNK and len(task.axes) < 3):
        return False
    if task.direction == "backward_filter":
        return task.dw_dtype == task.dtype and task.batch * task.x_channels >= _MANY_PLANES
    # A transposed layer's bias would take another pass over the wide side.
    return not task.scaled and (task.direction == "forward" or task == task.bare)


def wins(task: Task, limits: Limits) -> bool:
    # A patch's gradient has no overlap to add up, so a plain product is better.
    is_of_patches = task.direction == "backward_data" and patches.applies(task)
    if is_of_patches or not suits(task) or space.objection(task, limits):
        return False
    if _cudnn_keeps_up_with_groups(task) or _cublas_keeps_up_with_a_head(task):
        return False
    return any(space.has_tilings(product, limits) for product in space.products(task))


FAMILY = Family("grouped", propose, version=1, applies=may_apply, generic=_propose_generic)
