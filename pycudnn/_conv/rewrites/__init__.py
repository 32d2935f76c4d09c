"""Turns a task into one that an algorithm can take, and its program back into one for the original."""

from dataclasses import replace

from pycudnn._conv.task import Axis, Task
from pycudnn._core.dtypes import ITEMSIZE, accumulator
from pycudnn._core.operands import MAX_ALIGNMENT, Operand
from pycudnn._core.strides import layouts_coincide
from pycudnn._gpu.device import Device
from pycudnn._gpu.launch.copying import copy, through_workspace
from pycudnn._gpu.launch.elementwise import epilogue, scaled_zero
from pycudnn._gpu.launch.program import Program, Slot
from pycudnn.cudnn import version


def for_library(task: Task) -> Task:
    """Returns the nearest task that NVIDIA's libraries compute well: aligned, in one layout and in one dtype."""
    # Told of a lesser alignment, cuDNN offers only slow engines, and some of those fault all the same.
    nearest = task.altered(w_channels_last=task.channels_last, alignment=MAX_ALIGNMENT)
    # They may round a sum before it is scaled, and then float16 overflows where the result would not.
    may_overflow = task.dtype == "float16" and task.scaled
    return widened(nearest) if may_overflow or task.dw_dtype != task.dtype else nearest


def for_cudnn(task: Task, *, symmetric: bool) -> Task:
    """Returns the same as `for_library`, with padding that cuDNN can express and a dtype that it has."""
    axes = tuple(_expressible(axis, symmetric, task.direction) for axis in task.axes)
    nearest = for_library(task).altered(axes=axes)
    return widened(nearest) if task.dtype == "bfloat16" and version() < (8, 1) else nearest


def widened(task: Task) -> Task:
    dtype = accumulator(task.dtype)
    return replace(task, dtype=dtype, dw_dtype=dtype)


def _expressible(axis: Axis, symmetric: bool, direction: str) -> Axis:
    """Returns an axis that cuDNN can express. It derives y's size from the padding, so x or y may have to grow."""
    if axis.after > axis.before:
        return axis._replace(x_size=axis.x_size + axis.after - axis.before) if symmetric else axis
    spare = (axis.before if symmetric else 0) - axis.after
    if spare >= axis.stride and direction == "backward_filter":
        # Zeros after dy would carry a NaN or an infinity of x to taps that never meet it. So x takes in the padding.
        padding = max(axis.after, 0)
        return axis._replace(x_size=axis.before + axis.x_size + axis.after - 2 * padding, before=padding)
    return axis._replace(y_size=axis.y_size + max(spare, 0) // axis.stride)


def padding_after(axis: Axis) -> int:
    """Returns the padding after the axis. It is symmetric where that gives the same y, since that has more engines."""
    return axis.before if 0 <= axis.before - axis.after < axis.stride else max(axis.after, 0)


def through_copies(program: Program, outer: Task, inner: Task, device: Device) -> Program:
    """Runs `inner` in place of `outer`. Operands whose form or alignment differs pass through the workspace."""
    if inner is outer:
        return program
    changes = {
        name: (given.strided, inner.operands[name].strided)
        for name, given in outer.operands.items()
        if not _same_memory(given, inner.operands[name]) or (given.aligned and outer.alignment < inner.alignment)
    }
    if any(given.before != wanted.before for given, wanted in zip(outer.axes, inner.axes, strict=True)):
        changes.pop("x", None)
        program = _with_x_padded(program, outer, inner, device)
    return through_workspace(program, outer.operands, changes, device)


def _with_x_padded(program: Program, outer: Task, inner: Task, device: Device) -> Program:
    """Gives the program a copy of x that begins with the padding that `inner` has less than `outer`."""
    given, padded = outer.x, inner.x._replace(name="padded x")
    leads = [0, 0, *(whole.before - rest.before for whole, rest in zip(outer.axes, inner.axes, strict=True))]
    shape = tuple(min(size, room - lead) for size, room, lead in zip(given.shape, padded.shape, leads, strict=True))
    filling = scaled_zero(padded, device).bound(beta=0.0)
    if min(shape) > 0:
        start = sum(lead * stride for lead, stride in zip(leads, padded.strides, strict=True)) * ITEMSIZE[padded.dtype]
        source, target = (each.strided._replace(shape=shape) for each in (given, padded))
        filling += copy(source, target, device).bound(source="x", target=Slot(padded.name, start))
    return (filling + program.bound(x=padded.name)).allocating(**{padded.name: padded.nbytes})


def _same_memory(a: Operand, b: Operand) -> bool:
    return (a.shape, a.dtype) == (b.shape, b.dtype) and (
        a.channels_last == b.channels_last or layouts_coincide(a.shape)
    )


def with_bias(scaling: Program, task: Task, device: Device) -> Program:
    """Completes a convolution that takes alpha and beta but no bias."""
    if not task.bias:
        return scaling
    return scaling + epilogue(task.result, task.alignment, device, task.result.name, "bias", scale=1.0, beta=0.0)


def with_scales(overwriting: Program, task: Task, device: Device) -> Program:
    """Completes a convolution that takes no bias and only ever overwrites its result."""
    result, bias = task.result, "bias" if task.bias else None
    in_place = epilogue(result, task.alignment, device, result.name, bias, beta=0.0)
    general = overwriting + in_place
    if task.accumulate:
        finish = epilogue(result, task.alignment, device, "unscaled", bias)
        general = (overwriting.bound(**{result.name: "unscaled"}) + finish).allocating(unscaled=result.nbytes)
    return general.with_fast_path(overwriting + in_place if bias else overwriting)


def with_two_axes(task: Task) -> Task:
    """Gives a 1-D task a leading axis of size 1, since cuDNN's engines are written for two and three axes."""
    return replace(task, axes=task.padded_axes(2))
