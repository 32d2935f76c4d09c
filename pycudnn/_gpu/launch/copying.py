"""Copies arrays into other layouts."""

import math
from collections.abc import Mapping, Sequence
from struct import pack
from typing import NamedTuple

from pycudnn._core.dtypes import ITEMSIZE
from pycudnn._core.operands import Operands, Strided
from pycudnn._core.strides import byte_span, ceil_div
from pycudnn._gpu.device import SECTOR_BYTES, Device, LaunchShape
from pycudnn._gpu.launch.elementwise import THREADS, divisor, grid_for
from pycudnn._gpu.launch.program import Program
from pycudnn._gpu.launch.routines import KernelCall
from pycudnn._gpu.source import C_TYPES, Source

# copy.cu and transpose.cu have the same values.
_PER_THREAD = 4
_SIDE = 64
# Below this, a copy is over too soon for another kernel to be worth compiling.
_LEAST_TRANSPOSED = 2**16


class CopyAxis(NamedTuple):
    size: int = 1
    stride: int = 0
    source_size: int = 1
    source_stride: int = 0

    def packed(self) -> bytes:
        return pack("4q3I0q", *self, *divisor(min(self.size, 2**31)))


def copy(source: Strided, target: Strided, device: Device, alignment: int = 0) -> Program:
    """Copies the slot "source" to "target". Where the shapes differ, an axis is cut off or filled up with zeros.

    If both slots are known to have an `alignment`, elements that stay side by side move together.
    """
    itemsize, has_one_type = ITEMSIZE[source.dtype], source.dtype == target.dtype
    vector, axes = _in_vectors(merged_axes(source, target), alignment // itemsize if has_one_type else 0)
    count = math.prod(axis.size for axis in axes)
    small = all(max(map(abs, byte_span(*form[:2], 1))) < 2**31 for form in (source, target))
    may_transpose = small and has_one_type and source.shape == target.shape and count >= _LEAST_TRANSPOSED
    if may_transpose and (along := _ahead_of_the_sources_run(axes, vector * itemsize)):
        call = _transposing(along, axes[len(along) :], vector * itemsize, device)
    else:
        types = {"FROM": C_TYPES[source.dtype], "TO": C_TYPES[target.dtype]}
        kernel = device.kernel(Source.of("copy", **types, VECTOR=vector, RANK=len(axes), SMALL=small))
        constants = pack("q", count) + b"".join(axis.packed() for axis in axes)
        call = KernelCall(kernel, grid_for(ceil_div(count, _PER_THREAD), device), constants)
    return Program.of(call, "source", "target")


def through_workspace(
    program: Program,
    operands: Operands,
    changes: Mapping[str, tuple[Strided, Strided]],
    device: Device,
    alignment: int = 0,
) -> Program:
    """Gives a program copies of some operands. `changes` maps a name to the given form and the copy's."""
    copies = {name: f"copy of {name}" for name in changes}
    before, after = [], []
    for name, (given, wanted) in changes.items():
        if operands[name].is_read:
            before.append(copy(given, wanted, device, alignment).bound(source=name, target=copies[name]))
        if operands[name].is_written:
            after.append(copy(wanted, given, device, alignment).bound(source=copies[name], target=name))
    sizes = {copies[name]: wanted.span[1] for name, (_, wanted) in changes.items()}
    return Program.joined([*before, program.bound(**copies), *after]).allocating(**sizes)


def merged_axes(source: Strided, target: Strided) -> list[CopyAxis]:
    """Returns the axes in the target's memory order, and joins those that continue one another on both sides."""
    axes = map(CopyAxis, target.shape, target.strides, source.shape, source.strides)
    merged: list[CopyAxis] = []
    for axis in sorted((axis for axis in axes if axis.size > 1), key=lambda axis: abs(axis.stride)):
        last = merged[-1] if merged else CopyAxis()
        continues = (axis.stride, axis.source_stride) == (last.size * last.stride, last.size * last.source_stride)
        if merged and continues and last.size == last.source_size:
            merged[-1] = last._replace(size=last.size * axis.size, source_size=last.size * axis.source_size)
        else:
            merged.append(axis)
    return merged or [CopyAxis()]


def _in_vectors(axes: list[CopyAxis], most: int) -> tuple[int, list[CopyAxis]]:
    """Returns the elements of a vector, and the axes counted in those."""
    run, *others = axes
    if not most or (run.stride, run.source_stride) != (1, 1):
        return 1, axes
    strides = (stride for axis in others for stride in (axis.stride, axis.source_stride))
    vector = math.gcd(most, run.size, run.source_size, *strides)
    run = run._replace(size=run.size // vector, source_size=run.source_size // vector)
    others = [
        axis._replace(stride=axis.stride // vector, source_stride=axis.source_stride // vector) for axis in others
    ]
    return vector, others if others and run.size == run.source_size == 1 else [run, *others]


def _ahead_of_the_sources_run(axes: Sequence[CopyAxis], element_bytes: int) -> Sequence[CopyAxis]:
    """Returns the target's axes that are faster than the source's fastest, if they are worth transposing."""
    long = [index for index, axis in enumerate(axes) if axis.size >= 4 and axis.source_stride]
    fastest = min(long, key=lambda index: abs(axes[index].source_stride), default=0)
    step = abs(axes[fastest].source_stride)
    # The source's run may begin with short axes, such as the taps of a patch.
    run = [index for index, axis in enumerate(axes) if 0 < abs(axis.source_stride) <= step]
    ends = (index for index in run if math.prod(axis.size for axis in axes[:index]) >= _SIDE // 4)
    if (end := next(ends, len(axes))) > fastest or element_bytes > 8:
        return ()
    within_a_step = math.prod(axes[index].size for index in run if index >= end and index != fastest)
    return axes[:end] if step * element_bytes < SECTOR_BYTES * within_a_step else ()


def _transposing(
    along: Sequence[CopyAxis], across: Sequence[CopyAxis], element_bytes: int, device: Device
) -> KernelCall:
    across = sorted(across, key=lambda axis: abs(axis.source_stride) or math.inf)
    kernel = device.kernel(Source.of("transpose", BYTES=element_bytes, ALONG=len(along), ACROSS=len(across)))
    counts = [math.prod(axis.size for axis in side) for side in (along, across)]
    tiles = [ceil_div(count, _SIDE) for count in counts]
    axes = (pack("3I2i", *divisor(axis.size), axis.source_stride, axis.stride) for axis in (*along, *across))
    shape = LaunchShape(math.prod(tiles), THREADS, _SIDE * (16 + _SIDE * element_bytes + max(element_bytes, 4)))
    return KernelCall(kernel, shape, pack("5I", *counts, *divisor(tiles[0])) + b"".join(axes))
