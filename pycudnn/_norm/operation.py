"""`Norm` is one pass of a norm as an operation of the engine."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial

from pycudnn._core.operands import Operands
from pycudnn._engine.candidate import Candidate
from pycudnn._engine.operation import Choose, Operation, Readable, Sample, Values
from pycudnn._gpu.device import Device, Limits
from pycudnn._norm import cost, programs, reference, sampling
from pycudnn._norm.problem import NormProblem
from pycudnn._norm.tiling import Tiling, Walk, resident_tilings, walk_for
from pycudnn.options import Options


@dataclass(frozen=True)
class Norm(Operation):
    """Computes one pass of a norm. A call's alpha is the momentum."""

    problem: NormProblem
    # The problem whose kernels it is to run, if that is another.
    like: NormProblem | None = None

    def __str__(self) -> str:
        return str(self.problem)

    @property
    def operands(self) -> Operands:
        return self.problem.operands

    @property
    def alignment(self) -> int:
        return self.problem.alignment

    def candidates(self, options: Options, device: Device, choose: Choose) -> Iterator[Candidate]:
        problem, like = self.problem, self.like or self.problem
        candidate = partial(Candidate, verifiable=False, is_own_kernel=True)
        if not problem.nbytes:
            yield candidate("norm:empty", partial(programs.empty, problem, device))
            return
        if _is_faster_resident(like, device.limits):
            walk = walk_for(like, is_resident=True)
            if tiling := _best_resident(problem, walk, device.limits):
                yield candidate("norm:resident", partial(programs.resident, problem, walk, tiling, device))
        yield candidate("norm:split", partial(programs.split, problem, walk_for(like, is_resident=False), device))

    def results(self, inputs: Mapping[str, Values], alpha: float) -> Mapping[str, Values]:
        return reference.results(self.problem, inputs, alpha)

    def samples(self, inputs: Mapping[str, Readable], is_brief: bool) -> Iterator[Sample]:
        yield sampling.sample(self.problem, {name: each.read_all() for name, each in inputs.items()})

    def miniature(self, options: Options, limits: Limits) -> Operation:
        if not self.problem.nbytes:
            return self
        walk = walk_for(self.problem, is_resident=False)
        small = replace(self.problem, shape=(4, 48, 200 + 3 * walk.is_ragged), channels_last=walk.across_columns)
        return Norm(replace(small, groups=self.problem.groups and 4), self.problem)


def _is_faster_resident(problem: NormProblem, limits: Limits) -> bool:
    walk = walk_for(problem, is_resident=True)
    # With fixed statistics there is only one sweep.
    if not problem.training or (tiling := _best_resident(problem, walk, limits)) is None:
        return False
    split_us = cost.split_us(problem, walk_for(problem, is_resident=False), limits)
    return cost.resident_us(problem, walk, tiling, limits) < split_us


def _best_resident(problem: NormProblem, walk: Walk, limits: Limits) -> Tiling | None:
    tilings = resident_tilings(problem, walk, limits)
    return min(tilings, key=lambda each: cost.resident_us(problem, walk, each, limits), default=None)
