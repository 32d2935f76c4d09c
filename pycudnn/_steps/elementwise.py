"""Copies, and the scaling and bias that follow a convolution."""

import math
from collections.abc import Mapping, Sequence
from struct import pack
from typing import NamedTuple

from pycudnn._dtypes import ITEMSIZE
from pycudnn._runtime.device import Device, Launcher, LaunchShape
from pycudnn._runtime.source import C_TYPES, Source
from pycudnn._steps.executable import Executable, Program
from pycudnn._strides import Shape, byte_span, ceil_div
from pycudnn._task import MAX_ALIGNMENT, Tensor

THREADS = 256


class Strided(NamedTuple):
    shape: Shape
    strides: Shape
    dtype: str

    @classmethod
    def of(cls, tensor: Tensor) -> "Strided":
        return cls(tensor.shape, tensor.strides, tensor.dtype)


class _CopyAxis(NamedTuple):
    size: int = 1
    stride: int = 0
    source_size: int = 1
    source_stride: int = 0

    def packed(self) -> bytes:
        shift = 31 + (self.size - 1).bit_length()
        return pack("4q2I", *self, ceil_div(1 << shift, self.size), shift)


def grid_for(work_items: int, device: Device) -> LaunchShape:
    """A grid whose threads loop over the items; beyond some waves, more blocks gain nothing."""
    return LaunchShape(max(1, min(ceil_div(work_items, THREADS), 64 * device.limits.multiprocessors)), THREADS)


def index_type(count: int) -> str:
    """64-bit division costs several times as much, so it is kept for the tensors that need it."""
    return "unsigned" if count < 2**31 else "Offset"


def copy(source: Strided, target: Strided, device: Device) -> Executable:
    """Takes (source, target). Where the shapes differ, the end of an axis is cut off or filled with zeros."""
    count = math.prod(target.shape)
    axes = _merged_axes(source, target) or [_CopyAxis()]
    small = all(max(map(abs, byte_span(*form[:2], 1))) < 2**31 for form in (source, target))
    types = {"FROM": C_TYPES[source.dtype], "TO": C_TYPES[target.dtype]}
    kernel = device.kernel(Source.of("copy", **types, RANK=len(axes), SMALL=small))
    launch = kernel.launcher(grid_for(count, device), "2P", pack("q", count) + b"".join(axis.packed() for axis in axes))

    def run(pointers: Sequence[int], _workspace: int, stream: int, _alpha: float, _beta: float) -> None:
        launch(stream, pointers)

    return Executable(run)


def through_workspace(
    executable: Executable,
    inputs: int,
    outputs: int,
    changes: Mapping[int, tuple[Strided, Strided]],
    accumulate: bool,
    device: Device,
) -> Executable:
    """Gives an executable copies of some operands. `changes` has, by position, their form and the copy's."""
    program = Program(inputs + outputs)
    slots = list(range(inputs + outputs))
    for slot, (given, wanted) in changes.items():
        slots[slot] = program.temporary(byte_span(wanted.shape, wanted.strides, ITEMSIZE[wanted.dtype])[1])
        if slot < inputs or accumulate:
            program.add(copy(given, wanted, device), slot, slots[slot])
    program.add(executable, *slots, scaled=True)
    for slot, (given, wanted) in changes.items():
        if slot >= inputs:
            program.add(copy(wanted, given, device), slots[slot], slot)
    return program.finish()


def _merged_axes(source: Strided, target: Strided) -> list[_CopyAxis]:
    """In the target's memory order, with axes that continue one another on both sides joined."""
    axes = map(_CopyAxis, target.shape, target.strides, source.shape, source.strides)
    merged: list[_CopyAxis] = []
    for axis in sorted((axis for axis in axes if axis.size > 1), key=lambda axis: abs(axis.stride)):
        last = merged[-1] if merged else _CopyAxis()
        continues = (axis.stride, axis.source_stride) == (last.size * last.stride, last.size * last.source_stride)
        if merged and continues and last.size == last.source_size:
            merged[-1] = last._replace(size=last.size * axis.size, source_size=last.size * axis.source_size)
        else:
            merged.append(axis)
    return merged


def epilogue(tensor: Tensor, alignment: int, device: Device) -> Launcher:
    """Its launcher takes source, bias, target, scale, bias_scale and beta; see epilogue.cu."""
    vector = min(alignment, MAX_ALIGNMENT) // ITEMSIZE[tensor.dtype] or 1
    kernel = device.kernel(Source.of("epilogue", T=C_TYPES[tensor.dtype], VECTOR=vector, INDEX=index_type(tensor.size)))
    geometry = pack("3q", tensor.size, *channel_geometry(tensor))
    return kernel.launcher(grid_for(ceil_div(tensor.size, vector), device), "3P3d", geometry)


def scaled_zero(tensor: Tensor, device: Device) -> Executable:
    """Takes (output) and treats the result as zero: what a sum over an empty batch gives."""
    finish = epilogue(tensor, ITEMSIZE[tensor.dtype], device)

    def run(pointers: Sequence[int], _workspace: int, stream: int, _alpha: float, beta: float) -> None:
        finish(stream, (0, 0, pointers[0], 0.0, 0.0, beta))

    return Executable(run)


def channel_geometry(tensor: Tensor) -> tuple[int, int]:
    """The number of channels, and how many elements of one channel lie side by side."""
    if len(tensor.shape) == 1:
        return tensor.size, 1
    return tensor.shape[1], 1 if tensor.channels_last else math.prod(tensor.shape[2:])


def fill_random(address: int, count: int, dtype: str, seed: int, device: Device, stream: int) -> None:
    kernel = device.kernel(Source.of("fill_random", T=C_TYPES[dtype]))
    kernel.launcher(grid_for(count, device), "P", pack("2q", count, seed))(stream, [address])
