"""Describes the causal convolution as operations: its passes, its decode step, and the states of packed sequences.

An operand is named like the argument that gives it. Each operation is made for the very strides of its arrays.
"""

from abc import abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

from pycudnn._causal import programs, reference, sampling
from pycudnn._core.dtypes import FLOATS, INTEGERS, dtype_name
from pycudnn._core.operands import Access, Operand, Operands, Strided
from pycudnn._core.strides import Shape, is_channels_last
from pycudnn._engine.candidate import Candidate
from pycudnn._engine.operation import Choose, Operation, Readable, Sample, Values
from pycudnn._gpu.device import Device, Limits
from pycudnn._gpu.launch.program import Program
from pycudnn.errors import ArgumentError, ArgumentTypeError
from pycudnn.options import Options

INDICES = ("seq_idx", "cu_seqlens", "cache_seqlens", "conv_state_indices")
MOST_WIDTH, MOST_DILATION = 32, 1 << 16
# The kernels count tokens and channels in 32 bits, with room for a halo. Offsets have 64.
_MOST_COUNT = 2**31 - 2**24
# Which of (batch, channel, token) the axes of an operand are, where it has fewer than three.
_AXES = {"weight": (1, 2), "bias": (1,), "seq_idx": (0, 2), "x": (0, 1), "out": (0, 1)}


@dataclass(frozen=True)
class _Causal(Operation):
    """Holds what the four operations share. Making one raises an error for arrays that do not go together."""

    # The arrays that are given.
    forms: tuple[tuple[str, Strided], ...]
    # False for an array library whose results are always row-major.
    may_be_channels_last: bool = True
    silu: bool = False
    dilation: int = 1
    # False where it only checks the arrays for other code, which takes any width and mixes float64 with the rest.
    has_limits: bool = field(default=True, kw_only=True)

    def __post_init__(self) -> None:
        self._check_x()
        self._check_filter()
        for name, form in self.forms:
            operand = self.operands[name]
            dtype_name(f"{name}.dtype", form.dtype, INTEGERS if name in INDICES else FLOATS)
            if form.shape != operand.shape:
                raise ArgumentError(f"{name}.shape={form.shape} must be {operand.shape}, for x.shape={self._x.shape}")
            if form.dtype != operand.dtype:
                raise ArgumentTypeError(f"{name}.dtype={form.dtype!r} must be {operand.dtype!r}")
            if max(form.shape) > _MOST_COUNT:
                raise ArgumentError(f"{name}.shape={form.shape} has an axis past the limit of {_MOST_COUNT:,}")

    def __str__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={form.shape}' for name, form in self.forms)})"

    @cached_property
    def operands(self) -> Operands:
        inputs = (each for each in self._inputs() if each.name in self._given)
        return Operands.of((*inputs, *self._outputs()))

    def candidates(self, options: Options, device: Device, choose: Choose) -> Iterator[Candidate]:
        forms = {name: _with_three_axes(name, self.form_of(name)) for name in self.operands}
        task = programs.CausalTask(forms, self.silu, self.dilation)
        yield Candidate("causal:kernels", partial(self._build, task, device), verifiable=False, is_own_kernel=True)

    def form_of(self, name: str) -> Strided:
        operand = self.operands[name]
        return self._given.get(name, operand.strided) if operand.in_place else operand.strided

    def samples(self, inputs: Mapping[str, Readable], is_brief: bool) -> Iterator[Sample]:
        yield sampling.sample(self, replace(self, silu=False), inputs)

    def miniature(self, options: Options, limits: Limits) -> Operation:
        """Shrinks every operand. The results get forms too, since their strides may be compiled in."""
        names = (name for name, operand in self.operands.items() if operand.in_place)
        forms = tuple((name, sampling.shrunk(name, self.form_of(name), self._reach)) for name in names)
        return replace(self, forms=forms)

    @abstractmethod
    def _outputs(self) -> Iterator[Operand]: ...

    @abstractmethod
    def _build(self, task: programs.CausalTask, device: Device) -> Program: ...

    def _inputs(self) -> Iterator[Operand]:
        """Yields all the inputs that it can take."""
        batch, channels, *length = self._x.shape
        yield self._like_x("x")
        yield self._own_type("weight", (channels, self._width))
        yield self._own_type("bias", (channels,))
        yield self._own_type("seq_idx", (batch, *length))
        yield self._own_type("cu_seqlens", (self._sequences + 1,))
        yield self._states("initial_states")

    @cached_property
    def _given(self) -> Mapping[str, Strided]:
        return dict(self.forms)

    @property
    def _x(self) -> Strided:
        return self._given["x"]

    @property
    def _width(self) -> int:
        return self._given["weight"].shape[1] if "weight" in self._given else 1

    @property
    def _reach(self) -> int:
        return (self._width - 1) * self.dilation

    @property
    def _sequences(self) -> int:
        return self._given["cu_seqlens"].shape[0] - 1 if "cu_seqlens" in self._given else self._x.shape[0]

    def _like_x(self, name: str, access: Access = Access.READ) -> Operand:
        is_last = len(self._x.shape) == 3 and self.may_be_channels_last and is_channels_last(*self._x[:2])
        return Operand(name, self._x.shape, self._x.dtype, is_last, access, 0, aligned=False, in_place=True)

    def _states(self, name: str, access: Access = Access.READ) -> Operand:
        shape = self._sequences, self._x.shape[1], self._reach
        return Operand(name, shape, self._x.dtype, self.may_be_channels_last, access, aligned=False, in_place=True)

    def _own_type(self, name: str, shape: Shape) -> Operand:
        return Operand(name, shape, self._given.get(name, self._x).dtype, aligned=False, in_place=True)

    def _check_x(self) -> None:
        shape, given = self._x.shape, self._given
        if len(shape) != 3 or not shape[1]:
            raise ArgumentError(f"x.shape={shape} must be (batch, channels, length), with at least one channel")
        if shape[0] * shape[2] > _MOST_COUNT:
            raise ArgumentError(f"x.shape={shape} has more tokens than the limit of {_MOST_COUNT:,}")
        if "cu_seqlens" not in given:
            return
        if "seq_idx" in given:
            raise ArgumentError("seq_idx and cu_seqlens both say how sequences are packed; give only one")
        if len(bounds := given["cu_seqlens"].shape) != 1 or not bounds[0]:
            raise ArgumentError(f"cu_seqlens.shape={bounds} must be (sequences + 1,)")
        if shape[0] != 1:
            raise ArgumentError(f"with cu_seqlens, x.shape={shape} must have a batch of 1")

    def _check_filter(self) -> None:
        if weight := self._given.get("weight"):
            if len(weight.shape) != 2 or not self._width:
                raise ArgumentError(f"weight.shape={weight.shape} must be (channels, width), with at least one tap")
            if self.has_limits and self._width > MOST_WIDTH:
                raise ArgumentError(f"weight.shape={weight.shape} must have a width of 1 to {MOST_WIDTH}")
        for name in ("weight", "bias", "conv_state"):
            dtype = self._given.get(name, self._x).dtype
            if self.has_limits and (dtype == "float64") != (self._x.dtype == "float64"):
                raise ArgumentTypeError(f"{name}.dtype={dtype!r} and x.dtype={self._x.dtype!r}: float64 does not mix")


@dataclass(frozen=True)
class CausalForward(_Causal):
    with_final_states: bool = False

    def _outputs(self) -> Iterator[Operand]:
        yield self._like_x("out", Access.WRITE)
        if self.with_final_states:
            yield self._states("final_states_out", Access.WRITE)

    def _build(self, task: programs.CausalTask, device: Device) -> Program:
        return programs.forward(task, device)

    def results(self, inputs: Mapping[str, Values], alpha: float) -> Mapping[str, Values]:
        states = {"final_states_out": reference.final_states(inputs, self._reach)} if self.with_final_states else {}
        return {"out": reference.output(inputs, self.silu, self.dilation), **states}


class CausalBackward(_Causal):
    def _inputs(self) -> Iterator[Operand]:
        yield from (*super()._inputs(), self._like_x("dy"), self._states("dfinal_states"))

    def _outputs(self) -> Iterator[Operand]:
        yield self._like_x("dx", Access.WRITE)
        if "initial_states" in self._given:
            yield self._states("dinitial_states", Access.WRITE)
        for name in filter(self._given.__contains__, ("weight", "bias")):
            yield Operand(
                f"d{name}", self._given[name].shape, self._given[name].dtype, False, Access.WRITE, aligned=False
            )

    def _build(self, task: programs.CausalTask, device: Device) -> Program:
        return programs.backward(task, [each for each in self.operands.outputs.values() if not each.in_place], device)

    def results(self, inputs: Mapping[str, Values], alpha: float) -> Mapping[str, Values]:
        return reference.gradients(inputs, self.silu, self.dilation)


class CausalUpdate(_Causal):
    def _inputs(self) -> Iterator[Operand]:
        yield from super()._inputs()
        yield from (self._own_type(name, self._x.shape[:1]) for name in ("cache_seqlens", "conv_state_indices"))

    def _outputs(self) -> Iterator[Operand]:
        shape, dtype = self._given["conv_state"].shape, self._given["conv_state"].dtype
        if len(shape) != 3 or shape[2] < self._reach:
            raise ArgumentError(f"conv_state.shape={shape} must be (slots, channels, at least {self._reach})")
        slots = shape[0] if "conv_state_indices" in self._given else self._x.shape[0]
        yield self._states("conv_state", Access.UPDATE)._replace(shape=(slots, self._x.shape[1], shape[2]), dtype=dtype)
        yield self._like_x("out", Access.WRITE)

    def _check_x(self) -> None:
        if len(self._x.shape) not in (2, 3) or not self._x.shape[1]:
            raise ArgumentError(f"x.shape={self._x.shape} must be (batch, channels) or (batch, channels, length)")

    def _build(self, task: programs.CausalTask, device: Device) -> Program:
        return programs.update(task, device)

    def results(self, inputs: Mapping[str, Values], alpha: float) -> Mapping[str, Values]:
        return reference.update(inputs, self.silu)


@dataclass(frozen=True)
class CausalStates(_Causal):
    """Takes the last `length` tokens of each packed sequence."""

    length: int = 0

    @property
    def _reach(self) -> int:
        return self.length

    def _outputs(self) -> Iterator[Operand]:
        yield self._states("final_states_out", Access.WRITE)

    def _build(self, task: programs.CausalTask, device: Device) -> Program:
        return programs.final_states(task, device)

    def results(self, inputs: Mapping[str, Values], alpha: float) -> Mapping[str, Values]:
        return {"final_states_out": reference.final_states(inputs, self.length)}


def _with_three_axes(name: str, form: Strided) -> Strided:
    """Returns the form as (batch, channel, token). An axis of size 1 gets the stride 0, which suits any alignment."""
    axes = range(3) if len(form.shape) == 3 else _AXES.get(name.removeprefix("d"), (2,))
    sizes, strides = (dict(zip(axes, each, strict=True)) for each in form[:2])
    shape = tuple(sizes.get(axis, 1) for axis in range(3))
    return form._replace(shape=shape, strides=tuple(strides[axis] if shape[axis] > 1 else 0 for axis in range(3)))
