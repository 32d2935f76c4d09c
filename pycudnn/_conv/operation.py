"""`Convolution` is a `Problem` as an operation. Its candidates are its task's, or those of its parts combined."""

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from typing import Any, Self

from pycudnn import reference
from pycudnn._conv import families, sampling
from pycudnn._conv.families import depthwise, matmul
from pycudnn._conv.families.cudnn import errata_file
from pycudnn._conv.families.depthwise.space import size_class
from pycudnn._conv.rewrites.unfused import FUSED
from pycudnn._conv.task import TRANSPOSED_NAMES, Task, lower, problem_operands
from pycudnn._core.activations import activated
from pycudnn._core.operands import MAX_ALIGNMENT, Operands, Strided
from pycudnn._core.slices import Slice
from pycudnn._engine.candidate import Candidate, Choice, Objection, Reason, Tier
from pycudnn._engine.operation import MINIATURE_BYTES, Choose, Operation, Readable, Sample, Tunable, Values
from pycudnn._gpu.device import Device, Limits
from pycudnn._gpu.launch.elementwise import scaled_zero
from pycudnn._gpu.launch.program import Program
from pycudnn._gpu.launch.reduction import channel_sum
from pycudnn.errors import NotSupportedError
from pycudnn.options import DEFAULT_OPTIONS, Options, pin_for
from pycudnn.problem import LAYOUTS, PASSES, Problem, arguments_of, variant_of

_EPILOGUE = ("bias", "bias_dtype", "residual", "activation")


@dataclass(frozen=True)
class Convolution(Tunable):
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
        return self.fallbacks(Tier.BEST, options, device, choose)

    def fallbacks(self, tier: Tier, options: Options, device: Device, choose: Choose) -> Iterator[Candidate]:
        pin = self.pin(options)
        if self.problem.x_shape[0] == 0:
            yield Candidate(f"{(pin or 'depthwise').partition(':')[0]}:empty", partial(self._zeros, device))
        elif self.has_parts:
            yield from self._backward_candidates(tier, options, device, choose)
        else:
            yield from self._proposed(pin, tier, options, device)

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
        # Only the depthwise kernels depend on the batch.
        is_alike = not depthwise.can_specialize(self.task) or size_class(half.task) == size_class(self.task)
        return half.miniature(options, limits) if is_alike else self

    def slices(self, forms: Mapping[str, Strided]) -> dict[str, Slice]:
        if not (forms and (self._is_only_bias or depthwise.can_specialize(self.task))):
            return {}
        batched = (name for name, operand in self.operands.inputs.items() if operand.batch_axis is not None)
        slices = {name: Slice.of(forms[name], self.task.channels_last) for name in batched if name in forms}
        return {name: each for name, each in slices.items() if each.is_dense}

    def has_alternatives(self, options: Options) -> bool:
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
        # Fields that a direction ignores get one value, so that the functions and hand-made problems meet.
        described = arguments_of(problem) | {
            "w_layout": LAYOUTS[(problem.w_layout or problem.layout) == "channels_last" and w_layout_matters(problem)],
            "need": problem.need if self.has_parts else None,
            "bias": problem.bias and problem.direction == "forward",
            "alignment": self.alignment,
        }
        return {"problem": described, "algorithm": self._pins(options)}

    @classmethod
    def from_description(cls, description: dict[str, Any]) -> tuple[Self, Options]:
        operation = cls(described_problem(description))
        pins = zip(operation._directions, description["algorithm"], strict=True)
        algorithm = {direction: pin for direction, pin in pins if pin}
        allowed = {"allow_tf32": description["allow_tf32"], "allow_banded": description.get("allow_banded", True)}
        return operation, Options(algorithm=algorithm, **allowed)

    def can_share(self, name: str, description: dict[str, Any]) -> bool:
        """Layers that differ in what follows the convolution share an entry, but not its fused results."""
        return FUSED not in name or _epilogue_of(description) == _epilogue_of(self.description(DEFAULT_OPTIONS))

    @property
    def _is_only_bias(self) -> bool:
        return self.has_parts and not any(self.problem.need[:2])

    @property
    def _passes(self) -> tuple[str, ...]:
        """Returns its passes as cuDNN knows them."""
        if not self.has_parts:
            return (self.task.direction,)
        return ("forward" if self.problem.transposed else "backward_data", "backward_filter")

    @property
    def _needed_passes(self) -> list[str]:
        """Returns the passes that direction="backward" needs."""
        return [direction for direction, needed in zip(PASSES[1:], self.problem.need, strict=False) if needed]

    @property
    def _directions(self) -> tuple[str, ...]:
        """Returns those whose pins bear on it."""
        return (*PASSES[1:], "backward") if self.has_parts else (self.problem.direction,)

    def _pins(self, options: Options) -> list[str | None]:
        return [pin_for(options, direction) for direction in self._directions]

    def _proposed(self, pin: str | None, tier: Tier, options: Options, device: Device) -> Iterator[Candidate]:
        is_named = ":" in (pin or "")
        may_specialize = pin != depthwise.ANY_SIZE if is_named else options.specialize != "never"
        for candidate in families.propose(self.task, device, pin, Tier.BEST if is_named else tier, may_specialize):
            yield (candidate if is_named else _unpinned(candidate, self.task)).wrapped(self._with_own_names)

    def _with_own_names(self, program: Program) -> Program:
        return program.bound(**TRANSPOSED_NAMES) if self.problem.transposed else program

    def _zeros(self, device: Device) -> Program:
        return Program.joined(scaled_zero(operand, device) for operand in self.operands.outputs.values())

    def _backward_candidates(self, tier: Tier, options: Options, device: Device, choose: Choose) -> Iterator[Candidate]:
        """Yields the kernels that make dx and dw together, and then the best of each pass, one after the other."""
        directions, joint = self._needed_passes, self.pin(options)
        pins = {direction: joint or pin_for(options, direction) for direction in directions}
        if joint and "+" in joint and len(names := joint.split("+")) == len(directions):
            pins = dict(zip(directions, names, strict=True))
        elif len(directions) == 2:
            # Without a stored result for the whole, search="stored" falls back on the stored parts.
            may_fuse = not self.problem.transposed and options.search != "stored"
            if may_fuse and set(pins.values()) <= {None, "depthwise", joint}:
                fused = self._proposed(joint or "depthwise", tier, options, device)
                yield from (each for each in fused if not each.objection)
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
            deterministic=all(part.deterministic for part in parts),
            needs_tf32="a part rounds to TF32" if any(part.is_coarse for part in parts) else None,
        )

    def _part(self, direction: str) -> "Convolution":
        """Returns a pass as its own function would ask for it, so that the two share one choice."""
        dw_dtype = self.problem.dw_dtype if direction == "backward_filter" else None
        alone: dict[str, Any] = {"need": (True, True, True), "bias": False, "dw_dtype": dw_dtype, "db_dtype": None}
        return Convolution(variant_of(self.problem, direction=direction, **alone))

    def _one_after_another(self, parts: list[Choice], device: Device) -> Program:
        programs = [part.program for part in parts]
        if db := self.operands.get("db"):
            programs.append(channel_sum(self.operands["dy"], db, self.alignment, device))
        return Program.joined(programs)


def described_problem(description: dict[str, Any]) -> Problem:
    """Returns the problem of a store's description, which has None for the fields that its direction ignores."""
    return Problem(**{name: value for name, value in description["problem"].items() if value is not None})


def _epilogue_of(description: dict[str, Any]) -> list[Any]:
    problem = description.get("problem")
    return [problem.get(name) for name in _EPILOGUE] if isinstance(problem, dict) else []


def _unpinned(candidate: Candidate, task: Task) -> Candidate:
    """Rules out TF32 for 16-bit data that is widened to float32, since allow_tf32 is only about float32 data."""
    if candidate.objection or not candidate.needs_tf32 or task.dtype == "float32":
        return candidate
    detail = f"{candidate.needs_tf32}; for {task.dtype} it runs only if pinned, with allow_tf32=True"
    return replace(candidate, objection=Objection(Reason.PRECISION, detail))


def w_layout_matters(problem: Problem) -> bool:
    return problem.w_shape[1] > 1 and max(problem.w_shape[2:]) > 1
