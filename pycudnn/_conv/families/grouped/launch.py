"""Launches the grouped kernels."""

import math
from collections.abc import Sequence
from struct import pack

from pycudnn._conv.families.compiling import AXIS_MACROS, output_macros, without_spills
from pycudnn._conv.families.grouped import choice, cost
from pycudnn._conv.families.grouped.boxes import Boxing, Sizes
from pycudnn._conv.families.grouped.tiling import Tiling
from pycudnn._conv.task import Task
from pycudnn._core.cache import Cache
from pycudnn._gpu.device import Device, Kernel, LaunchShape
from pycudnn._gpu.launch.elementwise import divisors, grid_for
from pycudnn._gpu.launch.program import ALPHA, BETA, Program
from pycudnn._gpu.launch.reduction import PARTIALS, folded
from pycudnn._gpu.launch.routines import KernelCall
from pycudnn._gpu.source import Source
from pycudnn.errors import NotSupportedError

_LINES = "sums of the filter's lines"

# Every size of a layer has the same kernel, and writing out its source takes longer than laying out a box.
_kernels = Cache[Kernel](1024, "grouped kernels")


def build(task: Task, tiling: Tiling, device: Device) -> Program:
    kernel = _kernel(tiling, task.bias, device)
    _, boxing = choice.best_boxing(tiling, Sizes.of(task, tiling.product), kernel.registers, device.limits)
    return _in_one_wave(task, boxing, kernel, device)


def build_with_likely_box(task: Task, tiling: Tiling, device: Device) -> Program:
    kernel = _kernel(tiling, task.bias, device)
    boxing = choice.likely_boxing(tiling, Sizes.of(task, tiling.product), kernel.registers, device.limits)
    return _in_one_wave(task, boxing, kernel, device)


def _kernel(tiling: Tiling, bias: bool, device: Device) -> Kernel:
    return _kernels.get_or_build((tiling, bias, device), lambda: without_spills(tiling, bias, device))


def _in_one_wave(task: Task, boxing: Boxing | None, kernel: Kernel, device: Device) -> Program:
    if boxing is None:
        raise NotSupportedError("no box of it fits shared memory")
    resident = boxing.resident_blocks(kernel.registers, device.limits)
    return program_of(task, boxing, kernel, cost.partitions_for(boxing, device.limits, resident), device)


def program_of(task: Task, boxing: Boxing, kernel: Kernel, partitions: int, device: Device) -> Program:
    tiling, product = boxing.tiling, boxing.tiling.product
    shape = LaunchShape(partitions * tiling.channel_blocks, tiling.threads, boxing.shared_bytes)
    call = KernelCall(kernel, shape, _packed(boxing.fields(partitions)))
    window, grid = map(task.operand_for, "yx" if product.in_x else "xy")
    if product.reduces:
        return folded(Program.of(call, window, grid, PARTIALS), [task.result], partitions, device)
    residual, bias = ["residual"] * task.residual, "bias" if task.bias else 0
    if not product.has_lines:
        return Program.of(call, *residual, window, "w", bias, grid, 0, ALPHA, BETA)
    if (pixels := boxing.sizes.images * math.prod(boxing.sizes.in_grid_tensor)) >= 2**31:
        raise NotSupportedError("its sums have 2^31 pixels or more")
    program = Program.of(call, window, "w", 0, 0, _LINES, 1.0, 0.0)
    program += Program.of(_adding_lines(task, boxing, device), *residual, _LINES, bias, grid, ALPHA, BETA)
    return program.allocating(**{_LINES: 4 * product.grid.width * pixels})


def _adding_lines(task: Task, boxing: Boxing, device: Device) -> KernelCall:
    product, (batch, channels, *sizes) = boxing.tiling.product, task.result.shape
    axes = {macro: axis[:4] for macro, axis in zip(AXIS_MACROS[:2], product.filter_axes, strict=False)}
    layout = {"GRID_IN_X": product.in_x, "CHANNELS_LAST": task.channels_last, "CHANNELS": channels, "BIAS": task.bias}
    kernel = device.kernel(Source.of("grouped_lines", **output_macros(task), **layout, **axes))
    source_sizes = [1, *task.operands[task.operand_for("y" if product.in_x else "x")].shape[2:]][-3:-1]
    fields = *divisors([1, *sizes][:-4:-1]), batch, *source_sizes
    return KernelCall(kernel, grid_for(batch * math.prod(sizes), device), _packed(fields))


def _packed(fields: Sequence[int]) -> bytes:
    return pack(f"{len(fields)}I", *fields)
