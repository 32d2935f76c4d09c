"""Checks a candidate's values, the memory around them, and that it repeats."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pycudnn._dtypes import ROUNDING, accumulator
from pycudnn._search import sampling
from pycudnn._search.bench import Bench
from pycudnn._search.probe import NAN_BYTE, Guarded, Probe
from pycudnn._search.result import Trial
from pycudnn._steps.executable import Executable
from pycudnn._task import MAX_ALIGNMENT, problem_operands
from pycudnn.problem import Problem

# Each of the two factors may be truncated to TF32's ten bits.
_TF32_ERROR = 2.0**-9


class _Fault(Exception):
    pass


class _Check(NamedTuple):
    output: str
    # None is the whole tensor.
    positions: sampling.Positions | None
    expected: sampling.Expectation
    bias: sampling.Values | float = 0.0


class Verifier:
    """y and dx are compared at sampled positions. dw and db are compared whole, for a dy that is zero elsewhere:
    that keeps the reference cheap, and a fault at one border is not drowned in a sum over millions of terms.
    """

    def __init__(self, problem: Problem, bench: Bench) -> None:
        self._problem, self._bench = problem, bench
        inputs, outputs = problem_operands(problem)
        misalignment = problem.alignment % MAX_ALIGNMENT
        self._probes = {name: Probe(tensor, bench, misalignment) for name, tensor in (inputs | outputs).items()}
        self._inputs, self._outputs = tuple(inputs), tuple(outputs)
        self._checks: dict[bool, list[_Check]] = {}
        self._sparse_dy: tuple[sampling.Positions, sampling.Values] | None = None

    def verified(self, trial: Trial) -> Trial:
        assert trial.executable is not None
        try:
            kinds = dict.fromkeys(name in ("dw", "db") for name in self._outputs)
            error = max(self._verify(trial, trial.executable, sparse) for sparse in kinds)
        except _Fault as fault:
            # It may have spoiled the guard bands.
            vars(self).update(vars(Verifier(self._problem, self._bench)))
            return trial.rejected("wrong", str(fault))
        return trial._replace(result=replace(trial.result, error=error))

    def _verify(self, trial: Trial, executable: Executable, sparse: bool) -> float:
        checks = self._prepare(sparse)
        inputs = self._digests(self._inputs)
        first = self._run(executable, beta=0.0)
        if self._digests(self._inputs) != inputs:
            raise _Fault("it changed an input")
        error = max(self._compare(check, 1, trial.is_coarse) for check in checks)
        if self._run(executable, beta=0.0) != first and trial.result.deterministic:
            raise _Fault("two runs gave different bits, although it claims to be deterministic")
        if self._problem.accumulate:
            self._run(executable, beta=1.0)
            for check in checks:
                self._compare(check, 2, trial.is_coarse)
        return error

    def _prepare(self, sparse: bool) -> list[_Check]:
        for seed, name in enumerate(self._inputs):
            self._probes[name].randomize(seed)
        if sparse:
            dy = self._probes["dy"]
            if self._sparse_dy is None:
                positions = sampling.sample_positions(dy.tensor.shape, self._problem)
                self._sparse_dy = positions, dy.read(positions)
            dy.fill(0)
            dy.write(*self._sparse_dy)
        if sparse not in self._checks:
            self._checks[sparse] = list(self._sum_checks() if sparse else self._activation_checks())
        return self._checks[sparse]

    def _activation_checks(self) -> Iterator[_Check]:
        probes, name = self._probes, self._outputs[0]
        positions = sampling.sample_positions(probes[name].tensor.shape, self._problem)
        expected = sampling.activation(
            self._problem, name, positions, probes[self._inputs[0]].read, probes["w"].read_all()
        )
        yield _Check(name, positions, expected, probes["bias"].read_all() if "bias" in probes else 0.0)

    def _sum_checks(self) -> Iterator[_Check]:
        assert self._sparse_dy is not None
        positions, dy = self._sparse_dy
        if "dw" in self._outputs:
            yield _Check("dw", None, sampling.filter_gradient(self._problem, positions, dy, self._probes["x"].read))
        if "db" in self._outputs:
            yield _Check("db", None, sampling.Expectation(dy.sum(0), np.abs(dy).sum(0), len(dy)))

    def _run(self, executable: Executable, beta: float) -> list[tuple[int, int]]:
        workspace = Guarded(executable.workspace_bytes, self._bench)
        for name in self._outputs if beta == 0 else ():
            self._probes[name].fill(NAN_BYTE)
        addresses = [probe.address for probe in self._probes.values()]
        executable.run(addresses, workspace.address, self._bench.stream, 1.0, beta)
        for name, memory in (*self._probes.items(), ("its workspace", workspace)):
            if not memory.guards_are_intact():
                raise _Fault(f"it wrote outside {name}")
        digests = self._digests(self._outputs)
        for name, (_, not_finite) in zip(self._outputs, digests, strict=True):
            if not_finite:
                raise _Fault(f"{not_finite} elements of {name} were left unwritten or are not finite")
        return digests

    def _digests(self, names: tuple[str, ...]) -> list[tuple[int, int]]:
        return [self._probes[name].digest() for name in names]

    def _compare(self, check: _Check, times: int, coarse: bool) -> float:
        """Returns the largest error as a share of the largest value."""
        probe = self._probes[check.output]
        actual = probe.read_all() if check.positions is None else probe.read(check.positions)
        sums, magnitudes, terms = check.expected
        expected = times * (sums + check.bias)
        # The sum may be rounded on its own, after beta and after the bias. FFT and Winograd spread the error
        # of summing evenly, so every element is allowed that of the largest.
        roundings = (2 * times - 1) * (np.abs(sums) + np.abs(expected)) + (times - 1) * np.abs(sums + check.bias)
        summing = _TF32_ERROR if coarse else ROUNDING[accumulator(self._problem.dtype)] * (8 + 2 * math.sqrt(terms))
        bound = ROUNDING[probe.tensor.dtype] * roundings + times * summing * (magnitudes.max() + 1)
        errors = np.abs(actual - expected)
        if (wrong := ~(errors <= bound)).any():
            at = np.unravel_index(np.argmax(errors / bound), wrong.shape)
            raise _Fault(
                f"{wrong.sum()} of {wrong.size} checked elements of {check.output} are wrong; "
                f"one is {actual[at]:.6g} instead of {expected[at]:.6g}"
            )
        return float(errors.max() / (np.abs(expected).max() or 1.0))
