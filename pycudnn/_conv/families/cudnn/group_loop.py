"""Runs a task as several cuDNN calls, each on an equal share of the groups."""

from typing import NamedTuple

from pycudnn._conv.task import Task
from pycudnn._core.dtypes import ITEMSIZE
from pycudnn._core.operands import MAX_ALIGNMENT, Operand, Strided
from pycudnn._core.strides import Shape, round_up
from pycudnn._gpu.device import Device
from pycudnn._gpu.launch.copying import through_workspace
from pycudnn._gpu.launch.program import Program, Slot


class Share(NamedTuple):
    """Describes one call's part of a tensor. The next call's lies `step` elements further."""

    shape: Shape
    strides: Shape
    step: int


class GroupLoop:
    """A share is described with its own channels and the whole tensor's strides, and only the pointers move.

    Where cuDNN cannot take that, the tensor is first copied so that each share is packed and aligned: it
    refuses gaps between channels-last pixels, and some of its kernels fault on misaligned addresses.
    """

    def __init__(self, task: Task, count: int) -> None:
        self._task, self._count = task, count
        self._in_place = {role: _share(getattr(task, role), 0 if role == "w" else 1, count) for role in "xwy"}
        self.shares = {role: self._usable(role, share) for role, share in self._in_place.items()}

    def _usable(self, role: str, share: Share) -> Share:
        unit = MAX_ALIGNMENT // ITEMSIZE[self._task.dtype]
        has_gaps = role != "w" and self._task.channels_last
        if self._count == 1 or not (has_gaps or share.step % unit):
            return share
        packed = Operand(role, share.shape, self._task.dtype, self._task.channels_last)
        return Share(share.shape, packed.strides, round_up(packed.size, unit))

    def program(self, first_share: Program, device: Device) -> Program:
        task = self._task
        steps = {task.operand_for(role): share.step * ITEMSIZE[task.dtype] for role, share in self.shares.items()}
        looped = Program.joined(
            first_share.bound(**{name: Slot(name, index * step) for name, step in steps.items()})
            for index in range(self._count)
        )
        changes = {
            task.operand_for(role): (self._all(self._in_place[role]), self._all(share))
            for role, share in self.shares.items()
            if share != self._in_place[role]
        }
        return through_workspace(looped, task.operands, changes, device)

    def _all(self, share: Share) -> Strided:
        return Strided((self._count, *share.shape), (share.step, *share.strides), self._task.dtype)


def _share(tensor: Operand, axis: int, count: int) -> Share:
    size = tensor.shape[axis] // count
    return Share((*tensor.shape[:axis], size, *tensor.shape[axis + 1 :]), tensor.strides, size * tensor.strides[axis])
