"""Sums deterministically in two stages: partial sums go into the workspace, and a second kernel folds them."""

import math
from collections.abc import Sequence
from struct import pack

from pycudnn._core.dtypes import ITEMSIZE, accumulator
from pycudnn._core.operands import Operand, Strided
from pycudnn._core.slices import Slice
from pycudnn._core.strides import ceil_div, even_share, packed_strides, power_of_two_below
from pycudnn._gpu.device import WARP, Device, Kernel, LaunchShape
from pycudnn._gpu.launch.copying import merged_axes
from pycudnn._gpu.launch.elementwise import THREADS, channel_geometry, divisor, index_type
from pycudnn._gpu.launch.program import ALPHA, BETA, Program
from pycudnn._gpu.launch.routines import KernelCall, SequenceKernelCall
from pycudnn._gpu.source import C_TYPES, Source
from pycudnn.errors import NotSupportedError

PARTIALS = "partial sums"

_FOLD_THREADS = 512
# Fewer loads than this do not repay a thread's share of a block-wide sum.
_LOADS_PER_THREAD = 8


def folded(first_stage: Program, results: Sequence[Operand], partitions: int, device: Device) -> Program:
    """Adds up the rows that a program leaves in PARTIALS, each with the elements of one or two results end to end."""
    first, last = results[0], results[-1]
    count = sum(result.size for result in results)
    sum_bytes = ITEMSIZE[accumulator(first.dtype)]
    # Threads share a sum only until the GPU is full: a block that is wider reads longer runs of memory.
    to_fill = ceil_div(device.limits.multiprocessors * device.limits.threads_per_multiprocessor, count)
    rows = power_of_two_below(min(ceil_div(2 * partitions, _LOADS_PER_THREAD), _FOLD_THREADS // 8, to_fill))
    width = max(THREADS // rows, 8)
    kernel = device.kernel(Source.of("fold", FIRST_T=C_TYPES[first.dtype], SECOND_T=C_TYPES[last.dtype]))
    shape = LaunchShape(ceil_div(count, width), rows * width, rows * width * sum_bytes)
    call = KernelCall(kernel, shape, pack("2q2i", first.size, count, partitions, width))
    program = first_stage + Program.of(call, PARTIALS, first.name, last.name, ALPHA, BETA)
    return program.allocating(**{PARTIALS: partitions * count * sum_bytes})


def channel_sum(source: Operand, result: Operand, alignment: int, device: Device) -> Program:
    """Sums over every axis but the channels, which gives the bias gradient."""
    channels, inner = channel_geometry(source)
    outer = source.size // (channels * inner)
    interleaved, widest = inner == 1, alignment // ITEMSIZE[source.dtype]
    vector = math.gcd(widest, channels if interleaved else inner)
    columns = channels // vector if interleaved else channels
    width = even_share(columns, WARP) if interleaved else 1
    rows = power_of_two_below(THREADS // width)
    column_blocks = ceil_div(columns, width)
    steps = outer if interleaved else outer * inner // vector
    partitions = min(
        ceil_div(8 * device.limits.multiprocessors, column_blocks), ceil_div(steps, rows * _LOADS_PER_THREAD)
    )

    def compiled(slice_axes: int = 0, piece: int = vector) -> Kernel:
        types = {"T": C_TYPES[source.dtype], "INDEX": index_type(source.size)}
        accesses = {"VECTOR": vector, "INTERLEAVED": interleaved, "SLICE_AXES": slice_axes, "PIECE": piece}
        return device.kernel(Source.of("channel_sum", **types, **accesses))

    def geometry(outer: int, inner: int) -> bytes:
        return pack("3q2i", outer, channels, inner, partitions, width)

    def of_sequences(batch: int, _x_length: int, length: int) -> bytes | None:
        if interleaved:
            return geometry(batch * length, 1)
        return geometry(batch, length) if math.gcd(widest, length) == vector else None

    def piece_for(_x_length: int, length: int) -> tuple[int, ...]:
        return (length,) if interleaved else ()

    def for_slices(slices: Sequence[Slice | None]) -> KernelCall:
        given = slices[0]
        assert given is not None
        axes = _position_axes(given, source.dtype)
        piece = math.gcd(vector, given.run, given.alignment // given.itemsize)
        constants = geometry(outer, inner) + pack("q", given.strides[1]) + b"".join(axes)
        return KernelCall(compiled(len(axes), piece), shape, constants)

    shape = LaunchShape(column_blocks * partitions, rows * width, rows * width * ITEMSIZE[accumulator(source.dtype)])
    launch = compiled(), shape, geometry(outer, inner)
    if len(source.shape) == 3:
        call: KernelCall = SequenceKernelCall(*launch, of_sequences, piece_for, widest, for_slices=for_slices)
    else:
        call = KernelCall(*launch, for_slices=for_slices)
    return folded(Program.of(call, source.name, PARTIALS), [result], partitions, device)


def _position_axes(given: Slice, dtype: str) -> list[bytes]:
    """Returns all axes but the channels, as channel_sum.cu takes them."""
    shape, strides = ((each[0], *each[2:]) for each in (given.shape, given.strides))
    if math.prod(shape) >= 2**31:
        raise NotSupportedError("it has too many positions")
    axes = merged_axes(Strided(shape, strides, dtype), Strided(shape, packed_strides(shape, False), dtype))
    return [pack("q3I0q", axis.source_stride, *divisor(axis.size)) for axis in axes]
