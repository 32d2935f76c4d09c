"""A `NormProblem` is one pass of one norm, with the forms of its arrays."""

import math
from dataclasses import dataclass
from functools import cached_property

from pycudnn._core.activations import NEGATIVE_SLOPE
from pycudnn._core.dtypes import ITEMSIZE
from pycudnn._core.operands import MAX_ALIGNMENT, Access, Operand, Operands
from pycudnn._core.strides import Shape

# The operands that have the shape of x.
LIKE_X = ("x", "residual", "y", "dy", "second_dy", "dx", "dresidual")
PARAMETERS = ("weight", "bias", "dweight", "dbias")
RUNNING = ("running_mean", "running_var")
# With these among its operands, a forward pass writes there and leaves the running statistics as they are.
NEW_RUNNING = ("new_mean", "new_var")
# This maps each of those to the running statistic that it replaces.
OLD_NAMES = dict(zip(NEW_RUNNING, RUNNING, strict=True))
STATISTICS = ("mean", "inv_std")
GRADIENTS = ("dx", "dweight", "dbias", "dresidual")


@dataclass(frozen=True)
class NormProblem:
    """A set is the elements that share a mean and a variance: one channel of the batch, or one group of one sample.

    The backward pass gets its statistics as `STATISTICS`, or as `RUNNING` if they are fixed. It may get y in the
    place of the residual, if y tells the activation's slope. Its dy may come as two addends, dy and second_dy.
    """

    # The operands that it has.
    names: tuple[str, ...]
    shape: Shape
    dtype: str
    parameter_dtype: str
    running_dtype: str
    statistic_dtype: str
    channels_last: bool = False
    # None is a batch norm.
    groups: int | None = None
    # Whether the statistics are those of x. If not, they are fixed.
    training: bool = True
    eps: float = 1e-5
    activation: str | None = None
    negative_slope: float = NEGATIVE_SLOPE
    # The operands like x are aligned to so many bytes.
    alignment: int = MAX_ALIGNMENT

    def __str__(self) -> str:
        kind = "batch norm" if self.groups is None else f"group norm with {self.groups} groups"
        traits = self.dtype, "channels-last" * self.channels_last, "evaluation" * (not self.training), self.activation
        listed = ", ".join(filter(None, ("x".join(map(str, self.shape)), *traits)))
        return f"the {'backward' if self.is_backward else 'forward'} pass of a {kind} ({listed})"

    @property
    def is_backward(self) -> bool:
        return "dy" in self.names

    @property
    def channels(self) -> int:
        return self.shape[1]

    @property
    def plane_size(self) -> int:
        return math.prod(self.shape[2:])

    @property
    def samples(self) -> int:
        """Returns how many samples have statistics of their own. A batch norm's whole batch counts as one."""
        return 1 if self.groups is None else self.shape[0]

    @property
    def group_size(self) -> int:
        return 1 if self.groups is None else self.channels // self.groups

    @property
    def set_size(self) -> int:
        return self.plane_size * (self.shape[0] if self.groups is None else self.group_size)

    @property
    def statistics_shape(self) -> Shape:
        return (self.channels,) if self.groups is None else (self.shape[0], self.groups)

    @property
    def nbytes(self) -> int:
        """Returns the size of x."""
        return math.prod(self.shape) * ITEMSIZE[self.dtype]

    @cached_property
    def operands(self) -> Operands:
        operands = [self._operand(name) for name in self.names]
        return Operands.of(sorted(operands, key=lambda each: each.is_written))

    def _operand(self, name: str) -> Operand:
        is_result = name in (GRADIENTS if self.is_backward else ("y", *STATISTICS, *NEW_RUNNING))
        access = Access.WRITE if is_result else Access.READ
        if name in LIKE_X:
            return Operand(name, self.shape, self.dtype, self.channels_last, access, batch_axis=0)
        if name in STATISTICS:
            return Operand(name, self.statistics_shape, self.statistic_dtype, access=access, aligned=False)
        if name in (*RUNNING, *NEW_RUNNING):
            access = Access.UPDATE if self.training and "new_mean" not in self.names else access
            return Operand(name, (self.channels,), self.running_dtype, access=access, aligned=False)
        return Operand(name, (self.channels,), self.parameter_dtype, access=access, aligned=False)
