"""Launches the elementwise kernels: the epilogue that follows a convolution, and the one for random operands."""

import math
from collections.abc import Iterable
from struct import pack

from pycudnn._core.activations import NEGATIVE_SLOPE
from pycudnn._core.dtypes import ITEMSIZE
from pycudnn._core.operands import MAX_ALIGNMENT, Operand
from pycudnn._core.strides import ceil_div
from pycudnn._gpu.device import Device, LaunchShape
from pycudnn._gpu.launch.program import ALPHA, BETA, Argument, Program
from pycudnn._gpu.launch.routines import KernelCall
from pycudnn._gpu.source import C_TYPES, Constant, Source

THREADS = 256


def divisor(value: int) -> tuple[int, int, int]:
    """Returns the fields of numeric.cuh's Divisor."""
    shift = 31 + (value - 1).bit_length()
    return value, ceil_div(1 << shift, value), shift


def divisors(values: Iterable[int]) -> list[int]:
    """Returns the fields of several divisors, one after another."""
    return [field for value in values for field in divisor(value)]


def grid_for(work_items: int, device: Device) -> LaunchShape:
    """Returns a grid whose threads loop over the items. Beyond some waves, more blocks gain nothing."""
    return LaunchShape(max(1, min(ceil_div(work_items, THREADS), 64 * device.limits.multiprocessors)), THREADS)


def index_type(count: int) -> str:
    """Returns the C type for indices. 64-bit division is slow, so only the tensors that need it get it."""
    return "unsigned" if count < 2**31 else "Offset"


def epilogue(
    target: Operand,
    alignment: int,
    device: Device,
    source: str | None = None,
    bias: str | None = None,
    scale: Argument = ALPHA,
    bias_scale: Argument = ALPHA,
    beta: Argument = BETA,
    *,
    residual: str | None = None,
    activation: str | None = None,
    negative_slope: float = NEGATIVE_SLOPE,
    bias_dtype: str | None = None,
) -> Program:
    """Computes target = activation(scale * source + bias_scale * bias + residual) + beta * target. None is zero."""
    vector = min(alignment, MAX_ALIGNMENT) // ITEMSIZE[target.dtype] or 1
    macros = epilogue_macros(target.dtype, activation, negative_slope, residual is not None, bias_dtype)
    kernel = device.kernel(Source.of("epilogue", VECTOR=vector, INDEX=index_type(target.size), **macros))
    geometry = pack("3q", target.size, *channel_geometry(target))
    call = KernelCall(kernel, grid_for(ceil_div(target.size, vector), device), geometry)
    # An infinite alpha must not turn a missing term into NaN.
    scales = scale if source else 0.0, bias_scale if bias else 0.0
    return Program.of(call, *filter(None, [residual]), source or 0, bias or 0, target.name, *scales, beta)


def epilogue_macros(
    dtype: str, activation: str | None, negative_slope: float, residual: bool, bias_dtype: str | None
) -> dict[str, Constant]:
    """Returns the macros of epilogue.cuh. With a residual, the kernel's launch takes that as its first argument."""
    types = {"T": C_TYPES[dtype], "BIAS_T": C_TYPES[bias_dtype or dtype]}
    slope = {"NEGATIVE_SLOPE": repr(negative_slope)} if activation == "leaky_relu" else {}
    return {**types, "ACTIVATION": activation or "identity", **slope, "RESIDUAL": residual}


def scaled_zero(target: Operand, device: Device) -> Program:
    """Computes target = beta * target, which is what a sum over an empty batch gives."""
    return epilogue(target, ITEMSIZE[target.dtype], device) if target.size else Program()


def channel_geometry(operand: Operand) -> tuple[int, int]:
    """Returns the number of channels, and how many elements of one channel lie side by side."""
    if len(operand.shape) == 1:
        return operand.size, 1
    return operand.shape[1], 1 if operand.channels_last else math.prod(operand.shape[2:])


def fill_random(count: int, dtype: str, seed: int, device: Device) -> Program:
    """Fills the slot "target"."""
    kernel = device.kernel(Source.of("fill_random", T=C_TYPES[dtype]))
    return Program.of(KernelCall(kernel, grid_for(count, device), pack("2q", count, seed)), "target")
