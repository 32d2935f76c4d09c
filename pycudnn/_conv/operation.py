"""`Convolution`: a `Problem` as an operation. Its candidates are its task's, or those of its parts combined."""

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from itertools import islice
from typing import Any

from pycudnn import reference
from pycudnn._conv import sampling
from pycudnn._conv.families import depthwise, grouped, matmul, propose, stand_ins, unlisted
from pycudnn._conv.families.cudnn import errata_file
from pycudnn._conv.families.depthwise import AnySize
from pycudnn._conv.task import TRANSPOSED_NAMES, Task, lower, problem_operands
from pycudnn._core.activations import activated
from pycudnn._core.operands import MAX_ALIGNMENT, Operands, Strided
from pycudnn._core.slices import Slice
from pycudnn._engine.candidate import Candidate, Choice, Objection, Reason
from pycudnn._engine.operation import (
    MINIATURE_BYTES,
    Choose,
    Operation,
    Readable,
    Sample,
    Specialization,
    Values,
    together,
)
from pycudnn._gpu.device import Device, Limits
from pycudnn._gpu.launch.elementwise import scaled_zero
from pycudnn._gpu.launch.program import Program
from pycudnn._gpu.launch.reduction import channel_sum
from pycudnn.errors import NotSupportedError
from pycudnn.options import Options, pin_for
from pycudnn.problem import LAYOUTS, PASSES, Problem, arguments_of, variant_of

# Those whose pins bear on direction="backward".
JOINT_DIRECTIONS = (*PASSES[1:], "backward")
_MOST_TAPS_HALVING = 25


@dataclass(frozen=True)
class Convolution(Operation):
    problem: Problem

    def __str__(self) -> str:
        return str(self.problem)

    @cached_property
    def operands(self) -> Operands:
        return problem_operands(self.problem)

    @cached_property
    def task(self) -> Task:
        return lower(self.problem)

    @property
    def alignment(self) -> int:
        return min(self.problem.alignment, MAX_ALIGNMENT)

    @property
    def layer(self) -> Hashable:
        return tuple(value for name, value in vars(self.problem).items() if name not in ("x_shape", "y_shape"))

    @property
    def has_parts(self) -> bool:
        return self.problem.direction == "backward"

    @property
    def naming(self) -> str:
        if self.has_parts:
            return "for direction='backward', a name is a fused kernel's, or one for each gradient joined by '+'"
        return super().naming

    def pin(self, options: Options) -> str | None:
        return pin_for(options, self.problem.direction)

    def candidates(self, options: Options, device: Device, choose: Choose) -> Iterator[Candidate]:
        pin = self.pin(options)
        if self.problem.x_shape[0] == 0:
            yield Candidate(f"{(pin or 'depthwise').partition(':')[0]}:empty", partial(self._zeros, device))
        elif self.has_parts:
            yield from self._backward_candidates(options, device, choose)
        else:
            yield from self._pinned(pin, options, device)

    def likely_next(self, options: Options, device: Device) -> Iterator[Candidate]:
        """The first kernel of the pass that follows a depthwise one.

        After a data gradient, that is the filter gradient. After a forward pass it is only asked for in training.
        """
        problem = self.problem
        if problem.direction == "backward_data" and pin_for(options, "backward_filter") in (None, "depthwise"):
            yield from islice(self._part("backward_filter")._pinned("depthwise", options, device), 1)
        elif problem.direction == "forward" and options._provisional and not self.task.has_epilogue:
            yield from self._backward_kernels(options, device)
            # A network with small unstrided filters nearly always halves its images with the same ones.
            if problem.stride == (1, 1) and self.task.taps <= _MOST_TAPS_HALVING and not problem.transposed:
                halving = Convolution(replace(problem, stride=(2, 2)))
                yield from islice(halving._pinned("depthwise", options, device), 1)
                yield from halving._backward_kernels(options, device)

    def _backward_kernels(self, options: Options, device: Device) -> Iterator[Candidate]:
        problem = self.problem
        backward = Convolution(replace(problem, direction="backward", need=(True, True, problem.bias), bias=False))
        kernels = [] if problem.transposed else list(islice(backward._pinned("depthwise", options, device), 1))
        parts = (backward._part(each)._pinned("depthwise", options, device) for each in PASSES[1:])
        yield from kernels or (each for part in parts for each in islice(part, 1))

    def reference(self, output: str, inputs: Mapping[str, Values]) -> Values:
        p = self.problem
        geometry: dict[str, Any] = {name: getattr(p, name) for name in ("stride", "padding", "dilation", "groups")}
        if output == "y" and p.transposed:
            return reference.conv_transpose(inputs["x"], inputs["w"], inputs.get("bias"), p.output_padding, **geometry)
        if output == "y":
            return reference.conv(inputs["x"], inputs["w"], inputs.get("bias"), **geometry)
        geometry |= {"transposed": p.transposed, "output_padding": p.output_padding}
        if output == "dx":
            return reference.conv_backward_data(inputs["dy"], inputs["w"], p.x_shape, **geometry)
        if output == "dw":
            return reference.conv_backward_filter(inputs["x"], inputs["dy"], p.w_shape, **geometry)
        return reference.conv_backward_bias(inputs["dy"])

    def results(self, inputs: Mapping[str, Values], alpha: float) -> Mapping[str, Values]:
        activation, residual = (self.problem.activation, self.problem.negative_slope), inputs.get("residual", 0.0)
        scaled = {name: alpha * self.reference(name, inputs) for name in self.operands.outputs}
        return {name: activated(values + residual, *activation) for name, values in scaled.items()}

    def samples(self, inputs: Mapping[str, Readable], is_brief: bool) -> Iterator[Sample]:
        return sampling.samples(self.problem, self.operands, inputs, is_brief)

    def miniature(self, options: Options, limits: Limits) -> Operation:
        batch, *rest = self.problem.x_shape
        if batch < 2 or self.operands.nbytes <= MINIATURE_BYTES:
            return self
        half = Convolution(replace(self.problem, x_shape=(batch // 2, *rest)))
        is_alike = half.specialization(options, limits) == self.specialization(options, limits)
        return half.miniature(options, limits) if is_alike else self

    def specialization(self, options: Options, limits: Limits) -> Specialization | None:
        problem, pins = self.problem, set(self._pins(options)) - {None}
        if not self.has_rivals(options):
            return None
        if pins <= {"depthwise"} and (kernels := depthwise.specialization(self.task)):
            parts = self.has_parts and (*problem.need, problem.transposed)
            return Specialization("depthwise", (kernels, parts, options.allow_banded))
        if not (pins <= {"grouped"} and grouped.suits(self.task)):
            return None
        if self.has_parts:
            return together([self._part(each).specialization(options, limits) for each in self._needed_passes])
        product = grouped.specialization(self.task, limits)
        return Specialization("grouped", (product, options.allow_banded), serves_every_size=True) if product else None

    def slices(self, forms: Mapping[str, Strided]) -> dict[str, Slice]:
        if not (forms and (self._is_only_bias or depthwise.specialization(self.task))):
            return {}
        batched = (name for name, operand in self.operands.inputs.items() if operand.batch_axis is not None)
        slices = {name: Slice.of(forms[name], self.task.channels_last) for name in batched if name in forms}
        return {name: each for name, each in slices.items() if each.is_dense}

    def plans_slowly(self, options: Options) -> bool:
        return self.has_rivals(options) and not any(self._pins(options)) and matmul.can_stand_in(self.task)

    def has_rivals(self, options: Options) -> bool:
        return not (self.problem.x_shape[0] == 0 or self._is_only_bias or ":" in (self.pin(options) or ""))

    def store_key(self, options: Options) -> dict[str, Any]:
        problem, task = self.problem, self.task
        # The unfused candidates all end in the same pass for it, and an entry itself sees to the fused ones.
        task = task.bare if task.has_epilogue and not task.is_depthwise else task
        # Our kernels are tiled in another way for one axis, and to sum db.
        axes = task.axes if task.is_depthwise else task.padded_axes(2)
        if self.has_parts:
            bias = task.bias and task.is_depthwise
        else:
            # Elsewhere a bias costs every unfused candidate alike, or adds to the lead of our kernels.
            bias = task.direction == "forward" and matmul.fuses_bias(task)
        task = replace(task, axes=axes, bias=bias, w_channels_last=task.channels_last, db_dtype=task.dtype)
        rules = [rule[1:4] for direction in self._passes for rule in errata_file.rules_in_force(direction)]
        return {
            # The slope bears on no candidate's time.
            "task": {name: value for name, value in asdict(task).items() if name != "negative_slope"},
            # The parts of a transposed convolution come in the other order, and are never fused.
            "parts": [*problem.need[:2], problem.transposed] if self.has_parts else None,
            "algorithm": self._pins(options),
            "allow_tf32": options.allow_tf32 and problem.dtype == "float32",
            "allow_banded": options.allow_banded or not task.is_depthwise,
            "errata": rules,
            **({"specialize": "never"} if options.specialize == "never" and task.is_depthwise else {}),
        }

    def description(self, options: Options) -> dict[str, Any]:
        problem = self.problem
        # Fields that a direction ignores are levelled, so that the functions and hand-made problems meet.
        described = arguments_of(problem) | {
            "w_layout": LAYOUTS[(problem.w_layout or problem.layout) == "channels_last" and w_layout_matters(problem)],
            "need": problem.need if self.has_parts else None,
            "bias": problem.bias and problem.direction == "forward",
            "alignment": self.alignment,
        }
        return {"problem": described, "algorithm": self._pins(options)}

    @property
    def _is_only_bias(self) -> bool:
        return self.has_parts and not any(self.problem.need[:2])

    @property
    def _passes(self) -> tuple[str, ...]:
        """As cuDNN knows them."""
        if not self.has_parts:
            return (self.task.direction,)
        return ("forward" if self.problem.transposed else "backward_data", "backward_filter")

    @property
    def _needed_passes(self) -> list[str]:
        """Of direction="backward"."""
        return [direction for direction, needed in zip(PASSES[1:], self.problem.need, strict=False) if needed]

    def _pins(self, options: Options) -> list[str | None]:
        directions = JOINT_DIRECTIONS if self.has_parts else (self.problem.direction,)
        return [pin_for(options, direction) for direction in directions]

    def _pinned(self, pin: str | None, options: Options, device: Device) -> Iterator[Candidate]:
        family, _, details = (pin or "").partition(":")
        task = self.task
        if options._provisional and not pin and not depthwise.specialization(task):
            candidates = stand_ins(task, device)
        else:
            candidates = propose(task, device, family or None, _place_of_any_size(pin, options))
        for candidate in candidates:
            if not details or candidate.name in (pin, f"{family}:none"):
                yield (candidate if details else _unpinned(candidate, task)).wrapped(self._with_own_names)
            if candidate.name == pin:
                return
        if pin:
            yield from (candidate.wrapped(self._with_own_names) for candidate in unlisted(pin, task, device))

    def _with_own_names(self, program: Program) -> Program:
        return program.bound(**TRANSPOSED_NAMES) if self.problem.transposed else program

    def _zeros(self, device: Device) -> Program:
        return Program.joined(scaled_zero(operand, device) for operand in self.operands.outputs.values())

    def _backward_candidates(self, options: Options, device: Device, choose: Choose) -> Iterator[Candidate]:
        """Kernels that make dx and dw together, then the best of each pass, one after the other."""
        directions, joint = self._needed_passes, self.pin(options)
        pins = {direction: joint or pin_for(options, direction) for direction in directions}
        if joint and "+" in joint and len(names := joint.split("+")) == len(directions):
            pins = dict(zip(directions, names, strict=True))
        elif len(directions) == 2:
            # Without a stored result for the whole, search="stored" falls back on the stored parts.
            may_fuse = not self.problem.transposed and options.search != "stored"
            if may_fuse and set(pins.values()) <= {None, "depthwise", joint}:
                yield from (each for each in self._pinned(joint or "depthwise", options, device) if not each.objection)
            if joint and ":" in joint:
                return

        algorithm = {direction: pin for direction, pin in pins.items() if pin} or None
        pinned = options if algorithm == options.algorithm else replace(options, algorithm=algorithm)
        try:
            parts = [choose(self._part(direction), pinned) for direction in pins]
        except NotSupportedError as error:
            yield Candidate.refused(f"{(joint or 'graph').partition(':')[0]}:none", str(error))
            return
        yield Candidate(
            "+".join(part.name for part in parts) or "depthwise:channel_sum",
            partial(self._one_after_another, parts, device),
            is_joined=True,
            is_stand_in=any(part.is_stand_in for part in parts),
            deterministic=all(part.deterministic for part in parts),
            needs_tf32="a part rounds to TF32" if any(part.is_coarse for part in parts) else None,
        )

    def _part(self, direction: str) -> "Convolution":
        """As the pass's own function would ask for it, so that the two share one choice."""
        dw_dtype = self.problem.dw_dtype if direction == "backward_filter" else None
        alone: dict[str, Any] = {"need": (True, True, True), "bias": False, "dw_dtype": dw_dtype, "db_dtype": None}
        return Convolution(variant_of(self.problem, direction=direction, **alone))

    def _one_after_another(self, parts: list[Choice], device: Device) -> Program:
        programs = [part.program for part in parts]
        if db := self.operands.get("db"):
            programs.append(channel_sum(self.operands["dy"], db, self.alignment, device))
        return Program.joined(programs)


def _place_of_any_size(pin: str | None, options: Options) -> AnySize:
    if pin and ":" in pin:
        return AnySize.ALONE if pin == depthwise.ANY_SIZE else AnySize.LAST
    return AnySize.ALONE if options.specialize == "never" else AnySize.FIRST if options._provisional else AnySize.LAST


def _unpinned(candidate: Candidate, task: Task) -> Candidate:
    """allow_tf32 is about float32, and must not change what is chosen for 16-bit data that is widened to it."""
    if candidate.objection or not candidate.needs_tf32 or task.dtype == "float32":
        return candidate
    detail = f"{candidate.needs_tf32}; for {task.dtype} it runs only if pinned, with allow_tf32=True"
    return replace(candidate, objection=Objection(Reason.PRECISION, detail))


def w_layout_matters(problem: Problem) -> bool:
    return problem.w_shape[1] > 1 and max(problem.w_shape[2:]) > 1
