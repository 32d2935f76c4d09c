"""Rewrites tasks so large that cuDNN's best engine may need more than the workspace, or cannot be trusted with them.

Its other engines are several times slower. So the best one is offered again, for ever smaller parts of the task.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from pycudnn._conv import rewrites
from pycudnn._conv.rewrites import reshaped
from pycudnn._conv.rewrites.reshaped import Proposer
from pycudnn._conv.task import Axis, Task
from pycudnn._core.dtypes import ITEMSIZE
from pycudnn._core.operands import MAX_ALIGNMENT, Operand
from pycudnn._core.strides import ceil_div
from pycudnn._engine.candidate import Candidate
from pycudnn._gpu.device import Device
from pycudnn._gpu.launch.copying import copy
from pycudnn._gpu.launch.elementwise import scaled_zero
from pycudnn._gpu.launch.program import Program, Slot


def whole(propose: Proposer, task: Task, device: Device) -> Iterator[Candidate]:
    """Yields the best candidate for the task as it is, unless slices of the batch are safer and just as fast."""
    if not reshaped.is_large(task):
        return
    if task.batch == 1 or not reshaped.is_huge(task):
        yield from _best(propose, task, device)
    elif reshaped.has_a_16_bit_dw(task) and max(task.x.size, task.y.size) < 2**31:
        # Slices would be widened to float32, which more than doubles their time.
        yield from (replace(each, suspect=True) for each in _best(propose, task, device))


def without_widening(propose_own: Proposer, task: Task, device: Device) -> Iterator[Candidate]:
    """Yields our best kernel for a large 16-bit dw. It sums slices in float32, where a library must widen them."""
    if reshaped.is_large(task) and reshaped.has_a_16_bit_dw(task):
        best = partial(_best, propose_own)
        yield from (reshaped.in_batch_slices(best, task, device) if reshaped.is_huge(task) else best(task, device))


def in_parts(propose: Proposer, task: Task, device: Device) -> Iterator[Candidate]:
    """Yields the best candidate for a few slices of the batch and for many, and then a few for slabs of each sample."""
    if not reshaped.is_large(task):
        return
    for most in (max(task.batch * reshaped.LARGE_BYTES // (_copied_bytes(task) + 1), 1), 0):
        yield from reshaped.in_batch_slices(partial(_best, propose), task, device, most)
    # Some engines copy even a channels-last slab, and then do not fit.
    slabs = partial(in_slabs, partial(_best, propose, count=3))
    yield from (slabs(task, device) if task.batch == 1 else reshaped.in_batch_slices(slabs, task, device))


def _copied_bytes(task: Task) -> int:
    """Returns the memory that copies of x and y take. Widened ones take twice their size more."""
    is_widened = reshaped.with_a_wide_dw(task).dw_dtype != task.dtype
    return (task.x.nbytes + task.y.nbytes) * (3 if is_widened else 1)


def _best(propose: Proposer, task: Task, device: Device, count: int = 1) -> Iterator[Candidate]:
    return reshaped.first_usable(propose(task, device), count)


def in_slabs(propose: Proposer, task: Task, device: Device) -> Iterator[Candidate]:
    """Computes one sample in equal slabs along its first axis, each of which is copied to channels-last.

    A slab is padded like the whole image, so the rows near a cut come out wrong. Slabs overlap to leave those out.
    """
    summing, (axis, *others) = reshaped.with_a_wide_dw(task), task.axes
    count, margin = ceil_div(_copied_bytes(task), reshaped.LARGE_BYTES), _margin(axis)
    step = ceil_div(axis.y_size - 2 * margin, count)
    if task.batch > 1 or count == 1 or step <= 2 * margin:
        return
    last = axis.y_size - step - 2 * margin
    starts = [*range(0, last, step), last]
    cuts = [0, *(start + margin for start in starts[1:]), axis.y_size]
    sums = task.direction == "backward_filter"
    outer = replace(summing, w_channels_last=True, alignment=MAX_ALIGNMENT)
    short = axis._replace(x_size=axis.x_size - last * axis.stride, y_size=axis.y_size - last)
    slab = replace(outer, axes=(short, *others), channels_last=True, accumulate=task.accumulate or sums)

    def wrap(first: Program) -> Program:
        later = first.bound(beta=1.0) if sums else first
        parts = (
            _on_a_slab(later if start else first, outer, slab, start, range(*own), device)
            for start, *own in zip(starts, cuts, cuts[1:], strict=False)
        )
        program = Program.joined(parts).allocating(x_slab=slab.x.nbytes, y_slab=slab.y.nbytes)
        return rewrites.through_copies(program, task, outer, device)

    yield from reshaped.with_suffix(propose(slab, device), f"slabs={len(starts)}", wrap)


def _margin(axis: Axis) -> int:
    """Returns how many rows of y beside a cut are enough to cover all the rows of x and y that it spoils."""
    reach, after = (axis.taps - 1) * axis.dilation, max(axis.after, 0)
    spoiled = max(axis.before, after, reach - axis.before, axis.before + after + axis.stride - 1 - reach)
    return ceil_div(spoiled, axis.stride)


def _on_a_slab(program: Program, whole: Task, slab: Task, start: int, own: range, device: Device) -> Program:
    """Runs on the slab that begins at row `start` of y. It answers for the rows `own` of y, and x's under them."""
    before: list[Program] = []
    axis, after, places = whole.axes[0], [], {}
    x_end = axis.x_size if own.stop == axis.y_size else own.stop * axis.stride
    sides = ("x", start * axis.stride, range(own.start * axis.stride, x_end)), ("y", start, own)
    for role, first, rows in sides:
        operand = whole.operands[whole.operand_for(role)]
        part = slab.operands[operand.name]._replace(name=f"{role}_slab")
        places[operand.name] = part.name
        if role == "y" and whole.direction == "backward_filter":
            # Each row of dy must count once.
            others = range(rows.start - first), range(rows.stop - first, part.shape[2])
            before += (_cleared(part, each, device) for each in others)
        elif not operand.is_written:
            rows = range(first, first + part.shape[2])
        shape = (*operand.shape[:2], len(rows), *operand.shape[3:])
        outside, inside = (each.strided._replace(shape=shape) for each in (operand, part))
        there, here = _row(operand, rows.start), _row(part, rows.start - first)
        if operand.is_read:
            before.append(copy(outside, inside, device).bound(source=there, target=here))
        if operand.is_written:
            after.append(copy(inside, outside, device).bound(source=here, target=there))
    return Program.joined([*before, program.bound(**places), *after])


def _row(operand: Operand, index: int) -> Slot:
    return Slot(operand.name, index * operand.strides[2] * ITEMSIZE[operand.dtype])


def _cleared(slab: Operand, rows: range, device: Device) -> Program:
    zeros = Operand("zeros", (len(rows) * slab.size // slab.shape[2],), slab.dtype)
    return scaled_zero(zeros, device).bound(beta=0.0, zeros=_row(slab, rows.start))
