"""The `matmul` family computes a pointwise convolution as a matrix product, by cuBLASLt.

cuDNN hands such layers to cuBLASLt too, but lets it add the parts of a split sum in 16 bits, and cannot have it add
the bias or a residual.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import NamedTuple

from pycudnn._conv import rewrites
from pycudnn._conv.rewrites import patches, reshaped, unfused
from pycudnn._conv.rewrites.unfused import FUSED
from pycudnn._conv.task import Axis, Task
from pycudnn._core.dtypes import ITEMSIZE
from pycudnn._core.operands import MAX_ALIGNMENT
from pycudnn._engine.candidate import Candidate, Objection, Reason
from pycudnn._engine.family import Family
from pycudnn._gpu import cublas
from pycudnn._gpu.cublas import Matrix, Product
from pycudnn._gpu.device import Device
from pycudnn._gpu.launch.program import WORKSPACE, Program
from pycudnn._gpu.launch.reduction import PARTIALS, folded
from pycudnn._gpu.launch.routines import MatmulCall
from pycudnn.errors import NotSupportedError

FAULTY_ARCH, _FIXED_IN = 120, (13, 6, 1)
FAULT = "cuBLASLt before 13.6.1 makes illegal memory accesses on sm_120 (pytorch#191701)"

_RANKED = 2
# Such a product lasts no longer than a launch. Given a workspace, cuBLASLt picks slower kernels for it in float32.
_SHORT_SUM, _FEW_PRODUCTS = 128, 2**20


class _Factors(NamedTuple):
    """Describes result = left @ right, for each of a batch. `slots` are where the three lie."""

    left: Matrix
    right: Matrix
    result: Matrix
    slots: tuple[str, str, str]
    batch: int = 1


def propose(task: Task, device: Device, splits: Sequence[bool] = (True, False)) -> Iterator[Candidate]:
    """Yields the best few algorithms of each of cuBLASLt's rankings.

    `splits` says whether cuBLASLt may split a sum over several blocks, for each ranking that is wanted.

    A task with an epilogue must come through `propose_fused`.
    """
    if not applies(task):
        raise NotSupportedError("it takes only pointwise layers: one group, one tap, no stride or padding; no float64")
    inner = rewrites.for_library(task)
    if _has_large_partial_sums(inner):
        inner = inner.altered(channels_last=True, w_channels_last=True)
    # What a plain call computes in one launch.
    fused = inner if inner.has_epilogue or fuses_bias(inner) else inner.bare
    has_tf32 = inner.dtype == "float32" and device.limits.arch >= 80
    for tf32 in (True, False) if has_tf32 else (False,):
        for may_split in splits:
            calls = cache(partial(_ranked_calls, device, tf32, may_split))
            for rank, call in enumerate(calls(fused)):
                yield Candidate(
                    f"matmul{FUSED if inner.has_epilogue else ':'}rank{rank}{',split' * may_split}{',tf32' * tf32}",
                    partial(_build, call, calls, task, inner, device),
                    # 16-bit values that were widened fit TF32 exactly.
                    needs_tf32="rounds to TF32" if tf32 and task.dtype == "float32" else None,
                    objection=_objection(device.limits.arch),
                )


def propose_fused(task: Task, device: Device) -> Iterator[Candidate]:
    """Yields candidates where cuBLASLt's kernel does all that follows the product.

    An untimed choice should take them.
    """
    has_them = task.activation in (None, "relu") and task.bias_dtype is None
    can_fuse = has_them and suits(task) and not unfused.may_lose_nan(task, device)
    if unfused.can_gain(task) and can_fuse and not reshaped.is_huge(task):
        is_tiny = task.x_channels <= _SHORT_SUM and task.y.size * task.x_channels < _FEW_PRODUCTS
        yield from propose(task, device, splits=(not is_tiny, is_tiny))


def propose_generic(task: Task, device: Device) -> Iterator[Candidate]:
    """Yields a single library call that runs about as cuDNN's choice would. cuBLASLt plans faster than cuDNN."""
    if applies(task) and not (task.has_epilogue or reshaped.is_huge(task)):
        yield from propose(task, device, splits=[True])


def applies(task: Task) -> bool:
    is_pointwise = all(axis == Axis(axis.x_size, axis.x_size, dilation=axis.dilation) for axis in task.axes)
    return is_pointwise and task.groups == 1 and task.dtype != "float64" and max(task.x.size, task.y.size) < 2**31


def suits(task: Task) -> bool:
    """Returns whether it is one product whose columns begin at aligned addresses, as cuBLASLt's fast kernels need."""
    are_aligned = math.gcd(task.x_channels, task.y_channels) * ITEMSIZE[task.dtype] % MAX_ALIGNMENT == 0
    return are_aligned and applies(task) and _has_channels_innermost(task)


def fuses_bias(task: Task) -> bool:
    """Returns whether cuBLASLt can add the bias, which it does only along the axis that is innermost in memory."""
    return task.bias and applies(task) and _has_channels_innermost(task)


def _objection(arch: int) -> Objection | None:
    return Objection(Reason.BLOCKED, FAULT) if arch == FAULTY_ARCH and cublas.version() < _FIXED_IN else None


def _has_channels_innermost(task: Task) -> bool:
    return task.channels_last or task.x.size == task.batch * task.x_channels


def _has_large_partial_sums(task: Task) -> bool:
    """Returns whether a float32 dw for each sample is larger than the copies of x and dy that make it one product."""
    is_per_sample = task.direction == "backward_filter" and task.batch > 1 and not _has_channels_innermost(task)
    return is_per_sample and task.batch * task.w.size * ITEMSIZE["float32"] > task.x.nbytes + task.y.nbytes


def _factors(task: Task) -> _Factors:
    c, k, positions, dtype = task.x_channels, task.y_channels, math.prod(task.x.shape[2:]), task.dtype
    w = Matrix(c, k, dtype)
    if _has_channels_innermost(task):
        x, y = (Matrix(channels, task.batch * positions, dtype) for channels in (c, k))
        return {
            "forward": _Factors(_transposed(w), x, y, ("w", "x", "y")),
            "backward_data": _Factors(w, y, x, ("w", "dy", "dx")),
            "backward_filter": _Factors(x, _transposed(y), w, ("x", "dy", "dw")),
        }[task.direction]
    x, y = (Matrix(positions, channels, dtype, step=positions * channels) for channels in (c, k))
    dw, dw_slot = (w, "dw") if task.batch == 1 else (Matrix(c, k, "float32", step=c * k), PARTIALS)
    return {
        "forward": _Factors(x, w, y, ("x", "w", "y"), task.batch),
        "backward_data": _Factors(y, _transposed(w), x, ("dy", "w", "dx"), task.batch),
        "backward_filter": _Factors(_transposed(x), y, dw, ("x", "dy", dw_slot), task.batch),
    }[task.direction]


def _transposed(matrix: Matrix) -> Matrix:
    return matrix._replace(transposed=True)


def _ranked_calls(device: Device, tf32: bool, may_split: bool, task: Task) -> list[MatmulCall]:
    handle, factors = device.handles.cublas, _factors(task)
    product = Product(*factors[:3], factors.batch, bias=task.bias, relu=task.activation == "relu", tf32=tf32)
    return [MatmulCall(handle, product, each) for each in product.algorithms(handle, MAX_ALIGNMENT, may_split, _RANKED)]


def _build(
    call: MatmulCall, ranked_calls: Callable[[Task], list[MatmulCall]], outer: Task, inner: Task, device: Device
) -> Program:
    slots = _factors(inner).slots

    def launching(call: MatmulCall, bias: bool = False, residual: bool = False) -> Program:
        added = "bias" if bias else 0, "residual" if residual else 0
        return Program.of(call, *slots, *added, WORKSPACE, workspace_bytes=call.workspace_bytes)

    if PARTIALS in slots:
        complete = folded(launching(call), [inner.result], inner.batch, device)
    elif not (inner.has_epilogue or fuses_bias(inner)):
        complete = rewrites.with_scales(launching(call), inner, device)
    elif bare := ranked_calls(inner.bare):
        # cuBLASLt neither scales the bias nor takes one that is misaligned, so only a plain call can fuse it.
        if inner.has_epilogue:
            general = unfused.completed(rewrites.with_scales(launching(bare[0]), inner.bare, device), inner, device)
        else:
            general = rewrites.with_scales(launching(bare[0]), inner, device)
        complete = general.with_fast_path(launching(call, inner.bias, inner.residual))
    else:
        raise NotSupportedError("cuBLASLt has no algorithm for the product alone")
    return rewrites.through_copies(complete, outer, inner, device)


FAMILY = Family[Task](
    "matmul", propose, applies=lambda task, _: applies(task) or patches.applies(task), generic=propose_generic
)
