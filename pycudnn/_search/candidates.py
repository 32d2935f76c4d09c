"""The candidates for a `Problem`: those of its task, or for several gradients, those of its parts combined."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice

from pycudnn._families import Candidate, propose, unlisted
from pycudnn._runtime.device import Device
from pycudnn._search.result import Choice
from pycudnn._steps.elementwise import scaled_zero
from pycudnn._steps.executable import Executable, Program
from pycudnn._steps.reduction import channel_sum
from pycudnn._task import MAX_ALIGNMENT, lower, problem_operands
from pycudnn.errors import NotSupportedError
from pycudnn.options import Options
from pycudnn.problem import PASSES, Problem

ChoosePart = Callable[[Problem, Options], Choice]


def candidates(problem: Problem, options: Options, device: Device, choose_part: ChoosePart) -> Iterator[Candidate]:
    """In the heuristic order, and only those that the pin allows."""
    pin = options._pin(problem.direction)
    if problem.x_shape[0] == 0:
        yield Candidate(f"{(pin or 'depthwise').partition(':')[0]}:empty", partial(_empty, problem, device))
    elif problem.direction == "backward":
        yield from _backward_candidates(problem, options, device, choose_part)
    else:
        exchanged = problem.transposed and problem.direction == "backward_filter"
        for candidate in _pinned(problem, pin, device):
            yield candidate.wrapped(_exchange_inputs) if exchanged else candidate


def leaves_a_choice(problem: Problem, options: Options) -> bool:
    """False where there is one candidate at most, so that there is nothing to time or to store."""
    only_bias = problem.direction == "backward" and not any(problem.need[:2])
    return problem.x_shape[0] > 0 and not only_bias and ":" not in (options._pin(problem.direction) or "")


def likely_next(problem: Problem, options: Options, device: Device) -> Iterator[Candidate]:
    """After a depthwise data gradient, the first kernel for the filter gradient. Nothing follows a forward pass."""
    if problem.direction == "backward_data" and options._pin("backward_filter") in (None, "depthwise"):
        yield from islice(_pinned(_part(problem, "backward_filter"), "depthwise", device), 1)


def _pinned(problem: Problem, pin: str | None, device: Device) -> Iterator[Candidate]:
    family, _, details = (pin or "").partition(":")
    task = lower(problem)
    for candidate in propose(task, device, family or None):
        if not details or candidate.name in (pin, f"{family}:none"):
            yield candidate
        if candidate.name == pin:
            return
    if pin and task.direction != "backward":
        yield from unlisted(pin, task, device)


def _exchange_inputs(executable: Executable) -> Executable:
    """The x and dy of a transposed problem are its task's dy and x."""
    program = Program(3)
    program.add(executable, 1, 0, 2, scaled=True)
    return program.finish()


def _empty(problem: Problem, device: Device) -> Executable:
    inputs, outputs = problem_operands(problem)
    program = Program(len(inputs) + len(outputs))
    for slot, tensor in enumerate(outputs.values(), len(inputs)):
        if tensor.size:
            program.add(scaled_zero(tensor, device), slot, scaled=True)
    return program.finish()


def _backward_candidates(
    problem: Problem, options: Options, device: Device, choose_part: ChoosePart
) -> Iterator[Candidate]:
    """Kernels that make dx and dw together, then the best of each pass, one after the other."""
    directions = [direction for direction, needed in zip(PASSES[1:], problem.need, strict=False) if needed]
    joint = options._pin("backward")
    pins = {direction: joint or options._pin(direction) for direction in directions}
    if joint and "+" in joint and len(names := joint.split("+")) == len(directions):
        pins = dict(zip(directions, names, strict=True))
    elif len(directions) == 2:
        # Without a stored result for the whole, search="stored" falls back on the stored parts.
        may_fuse = not problem.transposed and options.search != "stored"
        if may_fuse and set(pins.values()) <= {None, "depthwise", joint}:
            yield from (each for each in _pinned(problem, joint or "depthwise", device) if not each.objection)
        if joint and ":" in joint:
            return

    pinned = replace(options, algorithm={direction: pin for direction, pin in pins.items() if pin} or None)
    try:
        parts = {direction: choose_part(_part(problem, direction), pinned) for direction in pins}
    except NotSupportedError as error:
        yield Candidate.refused(f"{(joint or 'graph').partition(':')[0]}:none", str(error))
        return
    yield Candidate(
        "+".join(part.result.name for part in parts.values()) or "depthwise:channel_sum",
        partial(_one_after_another, problem, parts, device),
        deterministic=all(part.result.deterministic for part in parts.values()),
        needs_tf32="a part rounds to TF32" if any(part.is_coarse for part in parts.values()) else None,
    )


def _part(problem: Problem, direction: str) -> Problem:
    """The problem that the pass's own function would pose, so that the two share one choice."""
    dw_dtype = problem.dw_dtype if direction == "backward_filter" else None
    return replace(problem, direction=direction, need=(True, True, True), bias=False, dw_dtype=dw_dtype, db_dtype=None)


def _one_after_another(problem: Problem, parts: dict[str, Choice], device: Device) -> Executable:
    inputs, outputs = problem_operands(problem)
    slots = [*inputs, *outputs]
    program = Program(len(slots))
    for direction, part in parts.items():
        part_inputs, part_outputs = problem_operands(_part(problem, direction))
        program.add(part.executable, *map(slots.index, [*part_inputs, *part_outputs]), scaled=True)
    if "db" in outputs:
        bias_gradient = channel_sum(inputs["dy"], outputs["db"], min(problem.alignment, MAX_ALIGNMENT), device)
        program.add(bias_gradient, slots.index("dy"), slots.index("db"), scaled=True)
    return program.finish()
