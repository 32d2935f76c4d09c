"""Rewrites layers whose stride equals their filter as pointwise ones: a patch's elements are a pixel's channels."""

import math
from collections.abc import Iterator
from dataclasses import replace

from pycudnn._conv import rewrites
from pycudnn._conv.rewrites.reshaped import Proposer, with_suffix
from pycudnn._conv.task import Axis, Task
from pycudnn._core.dtypes import ITEMSIZE
from pycudnn._core.operands import MAX_ALIGNMENT, Strided
from pycudnn._core.strides import Shape, packed_strides, round_up
from pycudnn._engine.candidate import Candidate
from pycudnn._gpu.device import Device
from pycudnn._gpu.launch.copying import through_workspace
from pycudnn._gpu.launch.elementwise import scaled_zero
from pycudnn._gpu.launch.program import Program

# Up to these, a float32 forward pass is bound by memory, and cuDNN's kernels for contiguous operands suit it.
_FEW_TAPS, _FEW_FILTERS = 16, 128
# Below this many elements, the launches of the copies take longer than cuDNN's one kernel.
_SMALL_INPUT = 2**18


def applies(task: Task) -> bool:
    tile = all(a.stride == a.taps and a.before == 0 >= a.after and (a.dilation == 1 or a.taps == 1) for a in task.axes)
    return tile and task.taps > 1 and task.groups == 1 and task.dtype != "float64"


def as_pointwise_if_it_pays(propose: Proposer, task: Task, device: Device) -> Iterator[Candidate]:
    """Leaves out the layers where cuDNN reads x in place, and so does as well or better."""
    if task.channels_last:
        is_in_place = task.x_channels * ITEMSIZE[task.dtype] % MAX_ALIGNMENT == 0
    else:
        # A bias is added in the product, which makes up for the copy sooner.
        has_few_filters = task.y_channels <= (_FEW_FILTERS // 2 if task.bias else _FEW_FILTERS)
        is_light = task.taps <= _FEW_TAPS and (has_few_filters or task.x.size < _SMALL_INPUT)
        is_in_place = is_light and task.dtype == "float32" and task.direction == "forward"
    if not is_in_place:
        yield from as_pointwise(propose, task, device)


def as_pointwise(propose: Proposer, task: Task, device: Device) -> Iterator[Candidate]:
    if not applies(task):
        return
    aligned = rewrites.for_library(task)
    # A bias on dx is one for each channel, and not for each element of a patch.
    in_x = task.direction == "backward_data"
    multiplied = replace(aligned.bare, scaled=False) if in_x else aligned
    views = {multiplied.operand_for(role): view for role, view in _views(aligned).items()}
    patch = _padded(views[multiplied.operand_for("w")].shape[1:], aligned.dtype)
    axes = tuple(Axis(axis.y_size, axis.y_size) for axis in task.axes)
    inner = replace(multiplied, x_channels=math.prod(patch), axes=axes, channels_last=True, w_channels_last=True)

    changes = {}
    for name, view in views.items():
        shape = (*view.shape[: -len(patch)], *patch)
        if shape != view.shape or not view.is_packed(False):
            changes[name] = view, Strided(shape, packed_strides(shape, False), view.dtype)
    if not (y := multiplied.operands[multiplied.operand_for("y")]).strided.is_packed(True):
        changes[y.name] = y.strided, inner.y.strided

    def wrap(product: Program) -> Program:
        program = through_workspace(product, multiplied.operands, changes, device, MAX_ALIGNMENT)
        if in_x:
            # No patch covers the end of x.
            cleared = scaled_zero(multiplied.result, device) if any(axis.after for axis in task.axes) else Program()
            program = rewrites.with_scales((cleared + program).bound(alpha=1.0, beta=0.0), aligned, device)
        return rewrites.through_copies(program, task, aligned, device)

    yield from with_suffix(propose(inner, device), "patches", wrap)


def _views(task: Task) -> dict[str, Strided]:
    """Returns x and w with the axes of a patch last, in memory order. Channels-last, a patch's row is one axis."""
    taps, views = [axis.taps for axis in task.axes], {}
    patch = (*taps[:-1], taps[-1] * task.x_channels) if task.channels_last else (task.x_channels, *taps)
    for operand in (task.x, task.w):
        first, channel, *steps = operand.strides
        shape, strides = [operand.shape[0]], [first]
        if operand.batch_axis is not None:
            shape += (axis.y_size for axis in task.axes)
            strides += (step * count for step, count in zip(steps, taps, strict=True))
        strides += (*steps[:-1], 1) if task.channels_last else (channel, *steps)
        views[operand.name] = Strided((*shape, *patch), tuple(strides), task.dtype)
    return views


def _padded(patch: Shape, dtype: str) -> Shape:
    """Pads a patch so that each begins at an aligned address, as cuBLASLt's fast kernels need."""
    at_once = MAX_ALIGNMENT // ITEMSIZE[dtype]
    return *patch[:-1], round_up(patch[-1], at_once // math.gcd(at_once, math.prod(patch[:-1])))
