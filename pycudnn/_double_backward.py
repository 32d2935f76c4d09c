"""`conv_double_backward`: the derivative of `conv_backward`, as ordinary passes run in one call.

A convolution is linear in x and in w, so each term is a pass with ddx in the place of x or ddw in that of w.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from pycudnn import _checks
from pycudnn._calls import host
from pycudnn._calls.binding import Binding
from pycudnn._calls.call import Call
from pycudnn._calls.dispatch import Site, invoke, signature
from pycudnn._calls.posing import Request, ResultLayouts, checked_problem, laid_out
from pycudnn._calls.preparing import CALLS, Choose, prepare
from pycudnn._runtime.device import Device
from pycudnn._steps.elementwise import epilogue, scaled_zero
from pycudnn._steps.executable import Executable, Program
from pycudnn._task import Tensor, problem_operands, unused_inputs
from pycudnn.options import Options, checked_options
from pycudnn.plan import triple_of_outputs
from pycudnn.problem import Padding, PerAxis, Problem

_INPUTS = ("dy", "x", "w", "ddx", "ddw", "ddb")
_OUTPUTS = ("ddy", "dx", "dw")
# The inputs of which a result needs at least one to have a term.
_SOURCES = {"ddy": ("ddx", "ddw", "ddb"), "dx": ("ddw",), "dw": ("ddx",)}


class DoubleGradients(NamedTuple):
    """None where a gradient was not needed, or no term contributes to it."""

    ddy: Any
    dx: Any
    dw: Any


def conv_double_backward(
    dy: Any,
    x: Any,
    w: Any,
    ddx: Any = None,
    ddw: Any = None,
    ddb: Any = None,
    need: Sequence[bool] = (True, True, True),
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    transposed: bool = False,
    output_padding: PerAxis = 0,
    out: Sequence[Any] | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    stream: Any = None,
    options: Options | None = None,
) -> DoubleGradients:
    """The gradients with respect to the dy, x and w of `conv_backward`, given those with respect to its results.

        ddy = conv(ddx, w) + conv(x, ddw) + ddb
        dx = conv_backward_data(dy, ddw)
        dw = conv_backward_filter(ddx, dy)

    None stands for zeros, in arguments and results. `out` is a triple, with None for any to be allocated; one
    to which no term contributes becomes beta * out. The other keywords are those of `conv_backward`.
    """
    need = _checks.triple_of_flags("need", need)
    request = ("double_backward", stride, padding, dilation, groups, transposed, output_padding, need)
    arrays = [dy, x, w, ddx, ddw, ddb, *triple_of_outputs(out, need)]
    ddy, dx, dw = invoke(_SIGNATURE, request, arrays, alpha, beta, stream, checked_options(options))[-3:]
    return DoubleGradients(
        None if ddx is None and ddw is None and ddb is None else ddy,
        None if ddw is None else dx,
        None if ddx is None else dw,
    )


class _Pass(NamedTuple):
    problem: Problem
    # For each operand that the problem uses, by its name there, the call's array that stands in its place.
    operands: dict[str, str]


def _passes(forward: Problem, given: Mapping[str, Any], outputs: Sequence[str]) -> list[_Pass]:
    passes: list[_Pass] = []
    for x, w in (("ddx", "w"), ("x", "ddw")):
        if "ddy" in outputs and x in given and w in given:
            bias = {"bias": "ddb"} if "ddb" in given and not passes else {}
            problem = replace(forward, bias=bool(bias), accumulate=forward.accumulate or bool(passes), dw_dtype=None)
            passes.append(_Pass(problem, {"x": x, "w": w, **bias, "y": "ddy"}))
    need = ("dx" in outputs and "ddw" in given, "dw" in outputs and "ddx" in given, False)
    if any(need):
        problem = replace(forward, direction="backward", need=need)
        inputs = {"dy": "dy", "x": "ddx", "w": "ddw"}
        used = {name: array for name, array in inputs.items() if name not in unused_inputs(problem)}
        passes.append(_Pass(problem, used | {name: name for name in problem_operands(problem)[1]}))
    return passes


@dataclass(frozen=True)
class _DoubleBinding(Binding):
    """Its problem is the forward pass, whose layouts all the passes share."""

    outputs: tuple[str, ...]

    @property
    def passes(self) -> list[_Pass]:
        return _passes(self.problem, self.arguments, self.outputs)

    @property
    def operands(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        forms = _forms(self.problem)
        inputs = {name: forms[name] for name in _INPUTS if name in self.arguments}
        return inputs, {name: forms[name] for name in self.outputs}

    @property
    def unused(self) -> set[str]:
        return _unused(self.passes, self.outputs)


def _forms(forward: Problem) -> dict[str, Tensor]:
    inputs, outputs = problem_operands(replace(forward, direction="backward"))
    dy, x, w = inputs.values()
    ddb = outputs["db"]._replace(dtype=forward.dtype)
    return inputs | {"ddx": x, "ddw": w, "ddb": ddb, "ddy": dy, "dx": x, "dw": outputs["dw"]}


def _unused(passes: Sequence[_Pass], outputs: Sequence[str]) -> set[str]:
    used = {array for each in passes for array in each.operands.values()}
    return set(_INPUTS) - used - ({"ddb"} if "ddy" in outputs else set())


def _bind(request: Any, site: Site) -> Call:
    given, request = site.arguments, Request(*request)
    outputs = tuple(
        name
        for name, needed in zip(_OUTPUTS, request.extra, strict=True)
        if needed and (name in given or given.keys() & _SOURCES[name])
    )
    forward, layouts = checked_problem(request._replace(direction="forward"), site), ResultLayouts.following(site)
    forward = laid_out(forward, site, _unused(_passes(forward, given, outputs), outputs), layouts)
    forms = _forms(forward)
    binding = _DoubleBinding(forward, given, layouts.applied_to({name: forms[name] for name in outputs}), outputs)
    return prepare(binding, site, partial(_evaluate, binding.passes, forms), partial(_assemble, binding))


def _evaluate(
    passes: Sequence[_Pass], forms: Mapping[str, Tensor], output: str, inputs: Mapping[str, host.Values]
) -> host.Values:
    total = np.zeros(forms[output].shape)
    if output == "ddy" and "ddb" in inputs:
        total += inputs["ddb"].reshape(-1, *[1] * (total.ndim - 2))
    for problem, operands in passes:
        factors = {name: inputs[array] for name, array in operands.items() if array in inputs and name != "bias"}
        for name, array in operands.items():
            if array == output:
                total += host.evaluate(problem, name, factors)
    return total


def _assemble(binding: _DoubleBinding, choose: Choose, device: Device) -> Executable:
    inputs, outputs = binding.operands
    slots = [*inputs, *outputs]
    program, unwritten = Program(len(slots)), dict(outputs)
    for problem, operands in binding.passes:
        pass_inputs, pass_outputs = problem_operands(problem)
        step = choose(problem)
        if not all(unwritten.pop(operands[name], None) for name in pass_outputs):
            step = _adding(step)
        # An input that the pass does not read still has a place, which dy fills.
        arrays = (operands.get(name, "dy") for name in (*pass_inputs, *pass_outputs))
        program.add(step, *map(slots.index, arrays), scaled=True)
    for name, tensor in unwritten.items():
        if not tensor.size:
            continue
        if name == "ddy" and "ddb" in inputs:
            step = _broadcast_bias(tensor, binding.problem.alignment, device)
            program.add(step, slots.index("ddb"), slots.index(name), scaled=True)
        else:
            program.add(scaled_zero(tensor, device), slots.index(name), scaled=True)
    return program.finish()


def _adding(step: Executable) -> Executable:
    """For a second term: the first has applied the caller's beta."""

    def run(pointers: Sequence[int], workspace: int, stream: int, alpha: float, _beta: float) -> None:
        step.run(pointers, workspace, stream, alpha, 1.0)

    return Executable(run, step.workspace_bytes)


def _broadcast_bias(tensor: Tensor, alignment: int, device: Device) -> Executable:
    """Takes (bias, output)."""
    finish = epilogue(tensor, alignment, device)

    def run(pointers: Sequence[int], _workspace: int, stream: int, alpha: float, beta: float) -> None:
        finish(stream, (0, pointers[0], pointers[1], 0.0, alpha, beta))

    return Executable(run)


_SIGNATURE = signature(_INPUTS, _OUTPUTS, _bind, CALLS)
