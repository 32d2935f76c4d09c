"""Launches depthwise_general.cu."""

from struct import pack

from pycudnn._conv.families.compiling import output_macros
from pycudnn._conv.task import INPUTS, Task
from pycudnn._core.dtypes import ITEMSIZE, accumulator
from pycudnn._core.strides import ceil_div
from pycudnn._gpu.device import Device, LaunchShape
from pycudnn._gpu.launch.elementwise import THREADS, grid_for
from pycudnn._gpu.launch.program import ALPHA, BETA, Program
from pycudnn._gpu.launch.reduction import PARTIALS, folded
from pycudnn._gpu.launch.routines import KernelCall
from pycudnn._gpu.source import Source


def build(task: Task, device: Device) -> Program:
    kernel = device.kernel(Source.of("depthwise_general", **output_macros(task), **{task.direction.upper(): 1}))
    factors, result = INPUTS[task.direction], task.result

    if task.direction != "backward_filter":
        call = KernelCall(kernel, grid_for(result.size, device), _geometry(task, 1))
        bias = "bias" if task.bias else 0
        return Program.of(call, *["residual"] * task.residual, *factors, bias, result.name, ALPHA, BETA)

    positions = task.y.size // task.y_channels
    partitions = min(ceil_div(16 * device.limits.multiprocessors, result.size), ceil_div(positions, 4 * THREADS))
    blocks = grid_for(result.size * partitions * THREADS, device).blocks
    shape = LaunchShape(blocks, THREADS, THREADS * ITEMSIZE[accumulator(task.dtype)])
    call = KernelCall(kernel, shape, _geometry(task, partitions))
    return folded(Program.of(call, *factors, 0, PARTIALS, 1.0, 0.0), [result], partitions, device)


def _geometry(task: Task, partitions: int) -> bytes:
    channels = (task.groups, task.x_channels // task.groups, task.y_channels // task.groups)
    axes = (value for axis in task.padded_axes(3) for value in axis)
    return pack("25q", task.batch, *channels, task.channels_last, task.w_channels_last, partitions, *axes)
