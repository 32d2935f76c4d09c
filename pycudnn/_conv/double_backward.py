"""`DoubleBackward` is the derivative of `conv_backward`, as ordinary passes in one program.

A convolution is linear in x and in w, so each term is a pass with ddx in the place of x or ddw in that of w.
"""

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from pycudnn._conv.operation import Convolution
from pycudnn._conv.task import problem_operands
from pycudnn._core.operands import Access, Operands
from pycudnn._engine.candidate import Candidate, Choice, Tier
from pycudnn._engine.operation import Choose, Expectation, Operation, Readable, Sample, Values
from pycudnn._engine.positions import sample_positions
from pycudnn._gpu.device import Device
from pycudnn._gpu.launch.elementwise import epilogue, scaled_zero
from pycudnn._gpu.launch.program import Program
from pycudnn.options import Options
from pycudnn.problem import Problem

INPUTS = ("dy", "x", "w", "ddx", "ddw", "ddb")
OUTPUTS = ("ddy", "dx", "dw")
# The operand of `conv_backward` whose form each has.
_LIKE = {"ddx": "x", "ddw": "w", "ddb": "db", "ddy": "dy"}


class _Pass(NamedTuple):
    convolution: Convolution
    # For each operand that the pass uses, by its name there, the one that stands in its place.
    names: dict[str, str]


@dataclass(frozen=True)
class DoubleBackward(Operation):
    # All the passes share its geometry and layouts.
    problem: Problem
    # The inputs that are given and the outputs that are wanted.
    names: frozenset[str]

    def __str__(self) -> str:
        return f"the double backward of {self.problem}"

    @property
    def alignment(self) -> int:
        return Convolution(self.problem).alignment

    @property
    def layer(self) -> Hashable:
        return Convolution(self.problem).layer, self.names

    @cached_property
    def operands(self) -> Operands:
        backward = problem_operands(replace(self.problem, direction="backward"))
        read = {name for each in self._passes for name in each.names.values()}
        read |= {"ddb"} if "ddy" in self.names else set()
        accesses = {name: Access.READ if name in read else Access.NONE for name in INPUTS}
        accesses |= dict.fromkeys(OUTPUTS, backward["dx"].access)
        return Operands.of(
            backward[_LIKE.get(name, name)]._replace(name=name, access=access)
            for name, access in accesses.items()
            if name in self.names
        )

    def candidates(self, options: Options, device: Device, choose: Choose) -> Iterator[Candidate]:
        parts = [choose(each.convolution, options) for each in self._passes]
        name = "+".join(part.name for part in parts) or "depthwise:empty"
        build, deterministic = partial(self._one_after_another, parts, device), all(p.deterministic for p in parts)
        yield Candidate(name, build, deterministic, is_joined=True, verifiable=False)

    def fallbacks(self, tier: Tier, options: Options, device: Device, choose: Choose) -> Iterator[Candidate]:
        """Yields the same candidate, since `choose` picks its passes from the tier."""
        return self.candidates(options, device, choose)

    def results(self, inputs: Mapping[str, Values], alpha: float) -> Mapping[str, Values]:
        return {name: alpha * self._reference(name, inputs) for name in self.operands.outputs}

    def _reference(self, output: str, inputs: Mapping[str, Values]) -> Values:
        total = np.zeros(self.operands[output].shape)
        if output == "ddy" and "ddb" in inputs:
            total += inputs["ddb"].reshape(-1, *[1] * (total.ndim - 2))
        for convolution, names in self._passes:
            factors = {theirs: inputs[ours] for theirs, ours in names.items() if ours in inputs and ours != "ddb"}
            for theirs, ours in names.items():
                if ours == output:
                    total += convolution.reference(theirs, factors)
        return total

    def samples(self, inputs: Mapping[str, Readable], is_brief: bool) -> Iterator[Sample]:
        """Covers only the outputs that no pass writes, since the passes are verified on their own."""
        expectations, written = [], {name for each in self._passes for name in each.names.values()}
        for name, operand in self.operands.outputs.items():
            if name not in written and operand.size:
                values = inputs["ddb"].read_all() if name == "ddy" and "ddb" in self.names else 0.0
                expectations.append(Expectation(name, sample_positions(operand.shape, 1, is_brief), values))
        yield Sample(expectations)

    @cached_property
    def _passes(self) -> list[_Pass]:
        problem, passes = self.problem, list[_Pass]()
        for x, w in (("ddx", "w"), ("x", "ddw")):
            if {"ddy", x, w} <= self.names:
                bias = {"bias": "ddb"} if "ddb" in self.names and not passes else {}
                term = replace(problem, bias=bool(bias), accumulate=problem.accumulate or bool(passes), dw_dtype=None)
                passes.append(_Pass(Convolution(term), {"x": x, "w": w, **bias, "y": "ddy"}))
        need = ({"dx", "ddw"} <= self.names, {"dw", "ddx"} <= self.names, False)
        if any(need):
            backward = Convolution(replace(problem, direction="backward", need=need))
            used = (name for name, operand in backward.operands.items() if operand.access)
            passes.append(_Pass(backward, {name: {"x": "ddx", "w": "ddw"}.get(name, name) for name in used}))
        return passes

    def _one_after_another(self, parts: list[Choice], device: Device) -> Program:
        programs, unwritten = [], self.operands.outputs
        for (convolution, names), part in zip(self._passes, parts, strict=True):
            is_first = all(unwritten.pop(names[name], None) for name in convolution.operands.outputs)
            # The first term has applied the caller's beta.
            programs.append((part.program if is_first else part.program.bound(beta=1.0)).bound(**names))
        for name, operand in unwritten.items():
            if name == "ddy" and "ddb" in self.names and operand.size:
                programs.append(epilogue(operand, self.alignment, device, bias="ddb"))
            else:
                programs.append(scaled_zero(operand, device))
        return Program.joined(programs)
