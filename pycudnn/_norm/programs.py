"""Builds the launches of a norm: one kernel that has whole sets resident, or three that split them."""

import math
from dataclasses import replace
from struct import pack

from pycudnn._core.dtypes import accumulator
from pycudnn._gpu.device import Device, Kernel
from pycudnn._gpu.launch.copying import copy
from pycudnn._gpu.launch.elementwise import divisors, epilogue_macros, scaled_zero
from pycudnn._gpu.launch.program import ALPHA, Program
from pycudnn._gpu.launch.routines import KernelCall
from pycudnn._gpu.source import C_TYPES, Constant, Source
from pycudnn._norm.problem import NEW_RUNNING, OLD_NAMES, RUNNING, STATISTICS, NormProblem
from pycudnn._norm.tiling import (
    THREADS,
    Tiling,
    Walk,
    channel_width,
    exchange_bytes,
    loads_in_flight,
    merge_tiling,
    pair_bytes,
    partitioned,
    split_tiling,
    totals_bytes,
)

_MERGING = Walk(across_columns=True, vector=1)


def empty(problem: NormProblem, device: Device) -> Program:
    """Builds the program for an empty x. The running statistics stay as they are, and all else is zero."""
    written = (each for each in problem.operands.outputs.values() if each.size and not each.is_read)
    return Program.joined(
        copy(each.strided, each.strided, device).bound(source=OLD_NAMES[each.name], target=each.name)
        if each.name in OLD_NAMES
        else scaled_zero(each, device)
        for each in written
    )


def resident(problem: NormProblem, walk: Walk, tiling: Tiling, device: Device) -> Program:
    kernel = _kernel("norm_resident", problem, walk, device)
    program = _launch(kernel, problem, tiling, channel_width(problem, walk)).bound(pairs=0)
    if problem.groups is None or not _has_parameter_gradients(problem):
        return program.bound(partials=0)
    program += _parameter_gradients(problem, problem.samples, device)
    return program.allocating(partials=problem.samples * problem.channels * totals_bytes(problem))


def split(problem: NormProblem, walk: Walk, device: Device) -> Program:
    if not problem.training and not _has_parameter_gradients(problem):
        return _sweep("norm_apply", problem, walk, device)[0].bound(partials=0, pairs=0)
    program, tiling = _sweep("norm_reduce", problem, walk, device)
    width = channel_width(problem, walk)
    rows = tiling.partitions * tiling.columns // (problem.channels * width)
    applies = problem.training and ("y" in problem.operands.outputs or "dx" in problem.names)
    if applies or problem.groups is None:
        program += _merge(problem, rows, width, device)
    if applies:
        program += _sweep("norm_apply", problem, walk, device)[0]
    if problem.groups is not None and _has_parameter_gradients(problem):
        program += _parameter_gradients(problem, problem.samples * rows, device)
    partials = problem.samples * tiling.partitions * tiling.columns * totals_bytes(problem)
    return program.allocating(partials=partials, pairs=math.prod(problem.statistics_shape) * pair_bytes(problem))


def _has_parameter_gradients(problem: NormProblem) -> bool:
    return "dweight" in problem.names or "dbias" in problem.names


def _sweep(name: str, problem: NormProblem, walk: Walk, device: Device) -> tuple[Program, Tiling]:
    kernel, tiling, limits = _kernel(name, problem, walk, device), split_tiling(problem, walk), device.limits
    tiling = tiling._replace(shared_bytes=exchange_bytes(problem, walk, tiling, merges=name == "norm_reduce"))
    blocks = limits.resident_blocks(tiling.launch_shape.threads, kernel.registers, tiling.shared_bytes)
    tiling = partitioned(tiling, limits.multiprocessors * blocks)
    return _launch(kernel, problem, tiling, channel_width(problem, walk)), tiling


def _merge(problem: NormProblem, rows: int, width: int, device: Device) -> Program:
    """Adds up the partial totals. Each sample has so many `rows` of them, and each channel `width` columns."""
    # One kernel serves whatever the sweeps do.
    names = ("dy",) * problem.is_backward
    plain = replace(problem, names=names, dtype=accumulator(problem.dtype), training=True, activation=None)
    tiling = merge_tiling(problem, problem.statistics_shape[-1], rows * problem.group_size * width)
    return _launch(_kernel("norm_merge", plain, _MERGING, device), problem, tiling, width)


def _parameter_gradients(problem: NormProblem, rows: int, device: Device) -> Program:
    """Sums a group norm's dweight and dbias over each channel of the batch, as for a batch norm."""
    return _merge(replace(problem, groups=None), rows, 1, device).bound(pairs=0)


def _kernel(name: str, problem: NormProblem, walk: Walk, device: Device) -> Kernel:
    names = problem.names
    macros: dict[str, Constant] = {"BACKWARD": problem.is_backward, "TRAINING": problem.training}
    if problem.is_backward:
        is_fixed = "running_var" in names
        macros |= {"FROM_OUTPUT": "y" in names, "SECOND_DY": "second_dy" in names, "WRITES_DZ": "dresidual" in names}
        macros |= {"FROM_VARIANCE": is_fixed}
        macros["STATISTIC_T"] = C_TYPES[problem.running_dtype if is_fixed else problem.statistic_dtype]
    else:
        macros |= {"RUNNING_T": C_TYPES[problem.running_dtype], "STATISTIC_T": C_TYPES[problem.statistic_dtype]}
    # Without an activation, the backward pass has no use for the residual's values.
    has_residual = "residual" in names and not (problem.is_backward and problem.activation is None)
    macros |= epilogue_macros(problem.dtype, problem.activation, problem.negative_slope, has_residual, None)
    macros |= {"PARAMETER_T": C_TYPES[problem.parameter_dtype], "ACROSS_COLUMNS": walk.across_columns}
    macros |= {"VECTOR": walk.vector, "RAGGED": walk.is_ragged, "INDEX": walk.index_type}
    # With two blocks of the split kernels on a multiprocessor, a thread may take 128 registers.
    threads, blocks = (walk.most_resident_threads, 1) if name == "norm_resident" else (THREADS, 2)
    macros |= {"LOADS": loads_in_flight(problem, walk), "THREADS": threads, "BLOCKS": blocks}
    return device.kernel(Source.of(name, **macros))


def _launch(kernel: Kernel, problem: NormProblem, tiling: Tiling, width: int) -> Program:
    names = problem.names
    if problem.is_backward:
        statistics = RUNNING if "running_var" in names else STATISTICS
        inputs = "x", "dy", "second_dy", "y" if "y" in names else "residual", "weight", "bias", *statistics
        fields: tuple[str, ...] = *inputs, "dx", "dresidual", "dweight", "dbias"
    else:
        updated = NEW_RUNNING if "new_mean" in names else RUNNING
        fields = "x", "residual", "weight", "bias", *RUNNING, "y", *STATISTICS, *updated
    widths = divisors(width * channels for channels in (problem.channels, problem.group_size, 1))
    sets = problem.statistics_shape[-1], problem.groups is not None
    layer = pack("2d11I0d", problem.set_size, problem.eps, *widths, *sets)
    call = KernelCall(kernel, tiling.launch_shape, layer + tiling.packed())
    # A call brings the momentum as its alpha, so that a new one needs no new program.
    momentum = [] if problem.is_backward else [ALPHA]
    return Program.of(call, *(name if name in names else 0 for name in fields), "partials", "pairs", *momentum)
