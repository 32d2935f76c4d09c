"""Launches depthwise_tiled.cu."""

from dataclasses import replace
from functools import partial

from pycudnn._conv import rewrites
from pycudnn._conv.families.compiling import without_spills
from pycudnn._conv.families.depthwise import cost, slices
from pycudnn._conv.families.depthwise.any_size import AnySizeTiling
from pycudnn._conv.families.depthwise.axis import is_anchored
from pycudnn._conv.families.depthwise.launch import program_of
from pycudnn._conv.families.depthwise.tiling import Tiling
from pycudnn._conv.task import Task
from pycudnn._gpu.device import Device, Kernel, LaunchShape
from pycudnn._gpu.launch.program import Program
from pycudnn._gpu.launch.reduction import channel_sum


def build(task: Task, tiling: Tiling, device: Device, partitions: int | None = None) -> Program:
    """Builds the program. `partitions` overrides the rule that sizes the grid, for tuning that rule."""
    if task.direction == "backward" and task.bias and not all(map(is_anchored, task.axes)):
        fused = build(replace(task, bias=False), tiling, device, partitions)
        return fused + channel_sum(task.operands["dy"], task.operands["db"], task.alignment, device)
    inner = task.altered(w_channels_last=False)
    kernel = without_spills(tiling, task.bias, device)
    partitions = partitions or usual_partitions(inner, tiling, kernel, device)
    shape = LaunchShape(partitions * tiling.group_blocks, tiling.threads, tiling.shared_bytes)
    # A fallback is there to be ready soon, and a copy compiles sooner than its variant for slices would.
    slice_kernel = None if isinstance(tiling, AnySizeTiling) else partial(slices.tiled, tiling, task.bias, device)
    program = program_of(inner, kernel, shape, partitions, tiling.run_time_sizes, device, slice_kernel)
    return rewrites.through_copies(program, task, inner, device)


def usual_partitions(task: Task, tiling: Tiling, kernel: Kernel, device: Device) -> int:
    """Sizes the grid. A kernel for any size takes one wave, since a prediction would slow each new size and gain 1%."""
    resident = device.limits.resident_blocks(tiling.threads, kernel.registers, tiling.shared_bytes)
    if isinstance(tiling, AnySizeTiling):
        return cost.partitions_for(max(resident, 1), tiling, tiling.items(task), device.limits)
    return cost.best_grid(tiling, task, device.limits, max(resident, 1))[1]
