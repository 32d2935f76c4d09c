"""A `Task` is a `Problem` lowered to the one form that algorithms implement.

A task is never transposed. A transposed convolution is the ordinary one with x and y exchanged, so its
forward pass becomes a data gradient and the other way round. Only the padding before each axis is kept:
the sizes of x and y imply the rest, which may be negative.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from pycudnn._core.activations import NEGATIVE_SLOPE
from pycudnn._core.operands import MAX_ALIGNMENT, Access, Operand, Operands
from pycudnn._core.strides import layouts_coincide
from pycudnn.problem import Problem

# The operands of each direction, in the order in which they are passed.
INPUTS = {
    "forward": ("x", "w"),
    "backward_data": ("dy", "w"),
    "backward_filter": ("x", "dy"),
    "backward": ("dy", "x", "w"),
}
OUTPUTS = {"forward": ("y",), "backward_data": ("dx",), "backward_filter": ("dw",), "backward": ("dx", "dw", "db")}
_MIRRORED = {"forward": "backward_data", "backward_data": "forward"}
# This maps the names of a task's operands to those of a transposed problem.
TRANSPOSED_NAMES = {"x": "dy", "dy": "x", "y": "dx", "dx": "y"}


class Axis(NamedTuple):
    """Describes one spatial axis: y[o] takes x[o * stride + k * dilation - before] for k below `taps`."""

    x_size: int = 1
    y_size: int = 1
    taps: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0

    @property
    def after(self) -> int:
        """Returns how far the last output reaches past the end of x, which is negative if it stops short."""
        return (self.y_size - 1) * self.stride + (self.taps - 1) * self.dilation + 1 - self.before - self.x_size


@dataclass(frozen=True)
class Task:
    direction: str
    batch: int
    x_channels: int
    y_channels: int
    groups: int
    axes: tuple[Axis, ...]
    dtype: str
    dw_dtype: str
    db_dtype: str
    channels_last: bool
    w_channels_last: bool
    # Forward and backward_data add a bias to their output; "backward" also produces db.
    bias: bool
    accumulate: bool
    scaled: bool
    alignment: int
    activation: str | None = None
    residual: bool = False
    # None is `dtype`.
    bias_dtype: str | None = None
    negative_slope: float = NEGATIVE_SLOPE

    def altered(self, **changes: Any) -> "Task":
        """Returns the task with these changes. If there are none it returns itself, which keeps its cached operands."""
        return self if changes.items() <= vars(self).items() else replace(self, **changes)

    @property
    def has_epilogue(self) -> bool:
        """Returns whether it asks for more than alpha, beta and a bias of its dtype, which every family provides."""
        return bool(self.activation or self.residual or self.bias_dtype)

    @property
    def bare(self) -> "Task":
        """Returns the convolution alone, which overwrites its result."""
        epilogue = {"activation": None, "negative_slope": NEGATIVE_SLOPE, "residual": False, "bias_dtype": None}
        return self.altered(bias=False, accumulate=False, **epilogue)

    @cached_property
    def operands(self) -> Operands:
        bias_channels = self.x_channels if self.direction == "backward_data" else self.y_channels
        is_joint = self.direction == "backward"
        inputs = INPUTS[self.direction] + ("bias",) * (self.bias and not is_joint) + ("residual",) * self.residual
        outputs = OUTPUTS[self.direction][: 2 + self.bias]
        return Operands.of(_operands(inputs, outputs, (self.x, self.w, self.y), bias_channels, self))

    @property
    def result(self) -> Operand:
        """Returns the first output, which is the only one of a single pass."""
        return self.operands[OUTPUTS[self.direction][0]]

    @cached_property
    def x(self) -> Operand:
        shape = (self.batch, self.x_channels, *(axis.x_size for axis in self.axes))
        return Operand("x", shape, self.dtype, self.channels_last, batch_axis=0)

    @cached_property
    def y(self) -> Operand:
        shape = (self.batch, self.y_channels, *(axis.y_size for axis in self.axes))
        return Operand("y", shape, self.dtype, self.channels_last, batch_axis=0)

    @property
    def w(self) -> Operand:
        shape = (self.y_channels, self.x_channels // self.groups, *(axis.taps for axis in self.axes))
        return Operand("w", shape, self.dtype, self.w_channels_last)

    @cached_property
    def taps(self) -> int:
        return math.prod(axis.taps for axis in self.axes)

    @property
    def is_depthwise(self) -> bool:
        """Returns whether a group has one channel in x or in y. A transposed depthwise layer lowers to the latter."""
        return self.groups in (self.x_channels, self.y_channels)

    def operand_for(self, role: str) -> str:
        """Returns the operand in the place of "x", "w" or "y": that tensor, or its gradient."""
        return role if role in self.operands else "d" + role

    def padded_axes(self, rank: int) -> tuple[Axis, ...]:
        """Returns the axes, preceded by as many of size 1 as make up `rank`."""
        return (Axis(),) * (rank - len(self.axes)) + self.axes


def lower(problem: Problem) -> Task:
    """Returns the problem's task. There, "backward" means dx and dw together, with db if it is needed."""
    direction = problem.direction
    x, y = (problem.y_shape, problem.x_shape) if problem.transposed else (problem.x_shape, problem.y_shape)
    befores = (before for before, _ in problem.padding)
    channels_last = problem.layout == "channels_last" and not (layouts_coincide(x) and layouts_coincide(y))
    return Task(
        direction=_MIRRORED.get(direction, direction) if problem.transposed else direction,
        batch=x[0],
        x_channels=x[1],
        y_channels=y[1],
        groups=problem.groups,
        axes=tuple(map(Axis, x[2:], y[2:], problem.w_shape[2:], problem.stride, problem.dilation, befores)),
        dtype=problem.dtype,
        dw_dtype=problem.dtype if direction in _MIRRORED else problem.dw_dtype or problem.dtype,
        db_dtype=problem.db_dtype or problem.dtype,
        channels_last=channels_last,
        w_channels_last=channels_last if layouts_coincide(problem.w_shape) else problem._w_channels_last,
        bias={"forward": problem.bias, "backward": problem.need[2]}.get(direction, False),
        accumulate=problem.accumulate,
        scaled=problem.scaled,
        alignment=min(problem.alignment, MAX_ALIGNMENT),
        activation=problem.activation,
        negative_slope=problem.negative_slope,
        residual=problem.residual,
        bias_dtype=problem.bias_dtype if problem.bias and problem.direction == "forward" else None,
    )


def problem_operands(problem: Problem) -> Operands:
    channels_last = problem.layout == "channels_last"
    x = Operand("x", problem.x_shape, problem.dtype, channels_last, batch_axis=0)
    y = x._replace(name="y", shape=problem.y_shape)
    w = Operand("w", problem.w_shape, problem.dtype, problem._w_channels_last)
    inputs = INPUTS[problem.direction] + ("bias",) * (problem.bias and problem.direction == "forward")
    inputs += ("residual",) * problem.residual
    outputs, unread = OUTPUTS[problem.direction], []
    if problem.direction == "backward":
        outputs = tuple(name for name, needed in zip(outputs, problem.need, strict=True) if needed)
        unread = [name for name, reader in (("w", "dx"), ("x", "dw")) if reader not in outputs]
    operands = _operands(inputs, outputs, (x, w, y), y.shape[1], problem)
    return Operands.of(each._replace(access=Access.NONE) if each.name in unread else each for each in operands)


def _operands(
    inputs: Sequence[str], outputs: Sequence[str], tensors: Sequence[Operand], bias_channels: int, of: Task | Problem
) -> Iterator[Operand]:
    x, w, y = tensors
    bias = Operand("bias", (bias_channels,), of.bias_dtype or of.dtype, aligned=False)
    dw, db = w._replace(dtype=of.dw_dtype or of.dtype), bias._replace(dtype=of.db_dtype or of.dtype)
    like = {"x": x, "dx": x, "y": y, "dy": y, "w": w, "dw": dw, "bias": bias, "db": db}
    like["residual"] = like[outputs[0]]
    written = Access.UPDATE if of.accumulate else Access.WRITE
    yield from (like[name]._replace(name=name) for name in inputs)
    yield from (like[name]._replace(name=name, access=written) for name in outputs)
