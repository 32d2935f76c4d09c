"""Makes candidates that compute another task in this one's place. A suffix in the name says which."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice

from pycudnn._conv import rewrites
from pycudnn._conv.task import Axis, Task
from pycudnn._core.dtypes import ITEMSIZE
from pycudnn._core.operands import MAX_ALIGNMENT, Operand, Strided
from pycudnn._core.strides import layouts_coincide, packed_strides, round_up
from pycudnn._engine import family
from pycudnn._engine.candidate import Candidate
from pycudnn._gpu.device import Device
from pycudnn._gpu.launch.copying import copy
from pycudnn._gpu.launch.program import Program, Slot

Proposer = family.Proposer[Task]

# Past this, the fixed-function API refuses some tensors and the graph API has been wrong about others.
_CUDNN_LIMIT_BYTES = 2**31
# Copies of x and y that take this much together nearly fill the default workspace.
LARGE_BYTES = 7 * 2**27
# Small enough that widened copies and cuDNN's own layout conversions fit the default workspace.
_SLICE_BYTES = 2**27
# Space-to-depth adds two launches and a pass over x. To repay them it must spare the tensor cores this share of
# their products, and this many.
_LEAST_SHARE_SPARED = 0.25
_LEAST_PRODUCTS_SPARED = 2**29


def with_suffix(
    candidates: Iterable[Candidate], suffix: str, wrap: Callable[[Program], Program]
) -> Iterator[Candidate]:
    return (replace(each.wrapped(wrap), name=f"{each.name},{suffix}") for each in candidates)


def first_usable(candidates: Iterable[Candidate], count: int) -> Iterator[Candidate]:
    """Yields the first few usable candidates, so that a rewrite does not multiply the number to be timed."""
    return islice((each for each in candidates if not each.objection), count)


def is_huge(task: Task) -> bool:
    return max(task.x.nbytes, task.y.nbytes) >= _CUDNN_LIMIT_BYTES


def is_large(task: Task) -> bool:
    return is_huge(task) or task.x.nbytes + task.y.nbytes >= LARGE_BYTES


def has_a_16_bit_dw(task: Task) -> bool:
    return task.direction == "backward_filter" and ITEMSIZE[task.dw_dtype] == 2


def with_a_wide_dw(task: Task) -> Task:
    """Returns the task in which the filter gradients of several parts can be added up."""
    return replace(task, dw_dtype="float32") if has_a_16_bit_dw(task) else task


def in_batch_slices(propose: Proposer, task: Task, device: Device, most: int = 0) -> Iterator[Candidate]:
    """Computes equal slices of the batch in turn, for tensors that strain cuDNN's limits or the workspace.

    A slice has at most `most` samples, or by default few enough for any algorithm.
    """
    if task.batch == 1 or not is_large(task):
        return
    sample_bytes = max(task.x.nbytes, task.y.nbytes) // task.batch
    most = most or max(_SLICE_BYTES // sample_bytes, 1)
    size = next((n for n in range(most, most // 16, -1) if task.batch % n == 0), None)
    if size is None:
        return  # The batch has no divisor that makes slices worth a launch.
    sums = task.direction == "backward_filter"
    whole = with_a_wide_dw(task)
    part = replace(whole, batch=size, accumulate=task.accumulate or sums)
    steps = {name: operand.nbytes for name, operand in part.operands.items() if operand.batch_axis == 0}
    part = replace(part, alignment=math.gcd(task.alignment, *steps.values()))

    def wrap(first: Program) -> Program:
        later = first.bound(beta=1.0) if sums else first
        rest = (
            later.bound(**{name: Slot(name, index * step) for name, step in steps.items()})
            for index in range(1, task.batch // size)
        )
        return rewrites.through_copies(Program.joined([first, *rest]), task, whole, device)

    yield from with_suffix(propose(part, device), f"batch={size}", wrap)


def in_other_layout(propose: Proposer, task: Task, device: Device) -> Iterator[Candidate]:
    if layouts_coincide(task.x.shape) and layouts_coincide(task.y.shape):
        return
    other = replace(task, channels_last=not task.channels_last, w_channels_last=not task.channels_last)
    wrap = partial(rewrites.through_copies, outer=task, inner=other, device=device)
    yield from with_suffix(
        first_usable(propose(other, device), 2), "channels_last" if other.channels_last else "contiguous", wrap
    )


def space_to_depth_if_it_pays(propose: Proposer, task: Task, device: Device) -> Iterator[Candidate]:
    # For one or two contiguous channels, cuDNN has direct kernels that pad nothing.
    if (task.channels_last or task.x_channels > 2) and (inner := _with_phases_as_channels(task)):
        at_once = MAX_ALIGNMENT // ITEMSIZE[task.dtype]
        before, after = (task.y.size * each.taps * round_up(each.x_channels, at_once) for each in (task, inner))
        pays = before - after >= max(_LEAST_SHARE_SPARED * before, _LEAST_PRODUCTS_SPARED)
        if pays and not any(each.is_for_stems for each in first_usable(propose(task, device), 1)):
            yield from space_to_depth(propose, task, device)


def space_to_depth(propose: Proposer, task: Task, device: Device) -> Iterator[Candidate]:
    """Computes a strided convolution over few channels as an unstrided one, whose channels are the stride's phases.

    Tensor cores take 16 bytes of channels at a time, so three channels leave most of them idle.
    """
    if not (inner := _with_phases_as_channels(task)):
        return
    strides = [axis.stride for axis in task.axes]

    def wrap(convolve: Program) -> Program:
        program = (
            _fold_phases(task.w, inner.w, strides, device).bound(target="deep_w")
            + _fold_phases(task.x, inner.x, strides, device).bound(target="deep_x")
            + convolve.bound(x="deep_x", w="deep_w")
        )
        return program.allocating(deep_x=inner.x.nbytes, deep_w=inner.w.nbytes)

    yield from with_suffix(first_usable(propose(inner, device), 8), "space_to_depth", wrap)


def _with_phases_as_channels(task: Task) -> Task | None:
    phases = math.prod(axis.stride for axis in task.axes)
    itemsize = ITEMSIZE[task.dtype]
    # Zeros that filled the filter up to whole strides would carry a NaN or an infinity of x beyond its reach.
    suits = all(a.dilation == 1 and math.gcd(a.x_size, a.taps, a.before) % a.stride == 0 for a in task.axes)
    is_stem = task.direction == "forward" and task.groups == 1 and task.x_channels <= 4 and phases > 1
    if not (suits and is_stem and itemsize == 2):
        return None
    depth = round_up(task.x_channels, MAX_ALIGNMENT // itemsize // math.gcd(phases, MAX_ALIGNMENT // itemsize))
    axes = tuple(
        Axis(a.x_size // a.stride, a.y_size, a.taps // a.stride, before=a.before // a.stride) for a in task.axes
    )
    return replace(task, x_channels=phases * depth, axes=axes, w_channels_last=task.channels_last)


def _fold_phases(source: Operand, target: Operand, strides: Sequence[int], device: Device) -> Program:
    """Copies (N, C, *sizes) to (N, (*strides, depth), *sizes / strides), with zeros for the channels past C."""
    (batch, channels, *_), (batch_step, channel_step, *steps) = source.shape, source.strides
    (_, deep, *sizes), (target_batch_step, deep_step, *target_steps) = target.shape, target.strides
    phases = (*strides, deep // math.prod(strides))
    whole_strides = (step * stride for step, stride in zip(steps, strides, strict=True))
    phase_steps = (deep_step * step for step in packed_strides(phases, False))
    seen = Strided(
        (batch, *sizes, *strides, channels), (batch_step, *whole_strides, *steps, channel_step), source.dtype
    )
    wanted = Strided((batch, *sizes, *phases), (target_batch_step, *target_steps, *phase_steps), source.dtype)
    return copy(seen, wanted, device).bound(source=source.name)
