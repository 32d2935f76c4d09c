"""A `TaskGraph` is a task in the terms of cuDNN's graph API, whose engines build into programs."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from pycudnn import cudnn
from pycudnn._conv import rewrites
from pycudnn._conv.task import Task
from pycudnn._core.dtypes import accumulator
from pycudnn._core.operands import Operand
from pycudnn._gpu.device import Device
from pycudnn._gpu.launch.program import WORKSPACE, Program
from pycudnn._gpu.launch.routines import GraphCall
from pycudnn.errors import NotSupportedError


class Step(NamedTuple):
    """Describes a pointwise operation on the result so far. `operand` is its second input, if it takes one."""

    mode: str
    operand: Operand | None = None
    parameters: Mapping[str, float] = {}


def inner_task(task: Task) -> Task:
    """Returns the task that cuDNN computes in this one's place."""
    if cudnn.version() < (8,):
        raise NotSupportedError(f"the graph API came with cuDNN 8; this is {'.'.join(map(str, cudnn.version()))}")
    # Several gradient engines accept asymmetric padding and then compute something else (cuDNN 9.19: data
    # gradient 50; filter gradient 1, 18 and 20). So no gradient is given any.
    inner = rewrites.for_cudnn(task, symmetric=task.direction != "forward")
    if max(math.prod(inner.x.shape[2:]), math.prod(inner.y.shape[2:])) >= 2**31:
        raise NotSupportedError("cuDNN accepts images of 2^31 positions or more, but has faulted on one")
    return inner


class TaskGraph:
    """Holds the convolution of an `inner_task`, without its bias or epilogue. `steps` may follow a forward pass."""

    def __init__(self, task: Task, device: Device, steps: Sequence[Step] = ()) -> None:
        self.task, self.device = task, device
        self._slots: dict[cudnn.Tensor, str] = {}
        self._graph = cudnn.Graph(self._operations(steps))
        self._programs: dict[cudnn.Engine, Program] = {}

    def engines(self, fallbacks: bool = True) -> Iterator[cudnn.Engine]:
        return self._graph.iter_engines(self.device.planning_target(), fallbacks=fallbacks)

    def engine(self, index: int, knobs: Mapping[int, int]) -> cudnn.Engine:
        return self._graph.engine(self.device.planning_target(), index, knobs)

    def program(self, engine: cudnn.Engine) -> Program:
        """Builds an engine, only once. Its program overwrites the result, and takes neither alpha nor beta."""
        if engine not in self._programs:
            plan = self._plan(engine)
            slots = map(self._slots.__getitem__, plan.tensors)
            program = Program.of(GraphCall(plan), *slots, WORKSPACE, workspace_bytes=plan.workspace_bytes)
            self._programs[engine] = program
        return self._programs[engine]

    def _plan(self, engine: cudnn.Engine) -> cudnn.Plan:
        if "runtime_compilation" not in engine.notes:
            return cudnn.Plan(engine)
        # An engine is tied to a handle, so it is made again for one that no other thread waits for.
        with self.device.compiling_target() as target:
            return cudnn.Plan(self._graph.engine(target, engine.index, engine.knobs))

    def _operations(self, steps: Sequence[Step]) -> list[cudnn.Convolution | cudnn.Pointwise]:
        task = self.task
        axes = task.padded_axes(2)
        x, w, y = (getattr(task, role)._replace(name=task.operand_for(role)) for role in "xwy")
        so_far = self._tensor(y, virtual=bool(steps))
        operations: list[cudnn.Convolution | cudnn.Pointwise] = [
            cudnn.Convolution(
                task.direction,
                self._tensor(x),
                self._tensor(w),
                so_far,
                stride=[axis.stride for axis in axes],
                padding=[(axis.before, rewrites.padding_after(axis)) for axis in axes],
                dilation=[axis.dilation for axis in axes],
            )
        ]
        for number, (mode, operand, parameters) in enumerate(steps, 1):
            inputs = [so_far] if operand is None else [so_far, self._tensor(operand)]
            so_far = self._tensor(y, virtual=number < len(steps))
            operations.append(cudnn.Pointwise(mode, inputs, so_far, **parameters))
        return operations

    def _tensor(self, operand: Operand, virtual: bool = False) -> cudnn.Tensor:
        # cuDNN's engines are written for two and three spatial axes. A leading axis of size 1 moves no data.
        if len(operand.shape) == 3:
            operand = operand._replace(shape=(*operand.shape[:2], 1, operand.shape[2]))
        dtype = accumulator(operand.dtype) if virtual else operand.dtype
        tensor = cudnn.Tensor(
            operand.shape, operand.strides, dtype, operand.channels_last, virtual=virtual, alignment=self.task.alignment
        )
        self._slots[tensor] = operand.name
        return tensor
