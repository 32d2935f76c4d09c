"""Checks a candidate's values, the memory around them, and that it repeats."""

import math
from dataclasses import replace

import numpy as np

from pycudnn._activations import activated, steepest_slope
from pycudnn._dtypes import ROUNDING, accumulator
from pycudnn._families.candidate import Reason
from pycudnn._launch.program import Program
from pycudnn._launch.replay import Replay, is_plain
from pycudnn._operands import MAX_ALIGNMENT
from pycudnn._ops.operation import Expectation, Operation, Sample
from pycudnn._search.probe import NAN_BYTE, Guarded, Probe
from pycudnn._search.result import Trial
from pycudnn._search.testbed import Testbed

# Each of the two factors may be truncated to TF32's ten bits.
_TF32_ERROR = 2.0**-9


class _Fault(Exception):
    pass


class Verifier:
    def __init__(self, operation: Operation, testbed: Testbed) -> None:
        self._operation, self._testbed = operation, testbed
        self._inputs, self._outputs = tuple(operation.operands.inputs), tuple(operation.operands.outputs)
        self._allocate()
        self._randomize()
        self._samples = list(operation.samples(self._probes))

    def verified(self, trial: Trial) -> Trial:
        assert trial.program is not None
        try:
            error = max(self._verify(trial, trial.program, sample) for sample in self._samples)
        except _Fault as fault:
            self._allocate()  # It may have spoiled the guard bands.
            return trial.rejected(Reason.WRONG, str(fault))
        return trial._replace(result=replace(trial.result, error=error))

    def _allocate(self) -> None:
        misalignment = self._operation.alignment % MAX_ALIGNMENT
        operands = self._operation.operands
        self._probes = {name: Probe(operand, self._testbed, misalignment) for name, operand in operands.items()}

    def _randomize(self) -> None:
        for seed, name in enumerate(self._inputs):
            self._probes[name].randomize(seed)

    def _verify(self, trial: Trial, program: Program, sample: Sample) -> float:
        self._randomize()
        for name, positions in sample.sparse.items():
            rows = self._probes[name].read(positions)
            self._probes[name].fill(0)
            self._probes[name].write(positions, rows)
        inputs = self._digests(self._inputs)
        first = self._run(program, beta=0.0)
        if self._digests(self._inputs) != inputs:
            raise _Fault("it changed an input")
        error = max(self._compare(expectation, 1, trial.is_coarse) for expectation in sample.expectations)
        if self._run(program, beta=0.0) != first and trial.result.deterministic:
            raise _Fault("two runs gave different bits, although it claims to be deterministic")
        if self._operation.operands.accumulates:
            self._run(program, beta=1.0)
            for expectation in sample.expectations:
                self._compare(expectation, 2, trial.is_coarse)
        return error

    def _run(self, program: Program, beta: float) -> list[tuple[int, int]]:
        gpu, stream, _ = self._testbed
        workspace = Guarded(program.workspace_bytes, self._testbed)
        for name in self._outputs if beta == 0 else ():
            self._probes[name].fill(NAN_BYTE)
        addresses = {name: probe.address for name, probe in self._probes.items()}
        replay = Replay(program, tuple(addresses), gpu, is_plain(self._operation.operands, addresses, 1.0, beta))
        replay(tuple(addresses.values()), workspace.address, stream, 1.0, beta, False)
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

    def _compare(self, expectation: Expectation, times: int, coarse: bool) -> float:
        """Returns the largest error as a share of the largest value."""
        output, positions, sums, magnitudes, terms, addend, activation, negative_slope = expectation
        probe, dtype = self._probes[output], self._probes[self._inputs[0]].operand.dtype
        actual = probe.read_all() if positions is None else probe.read(positions)
        once, slope = activated(sums + addend, activation, negative_slope), steepest_slope(activation, negative_slope)
        expected = times * once
        # The sum may be rounded on its own, after beta and after the bias. FFT and Winograd spread the error
        # of summing evenly, so every element is allowed that of the largest.
        roundings = (2 * times - 1) * (slope * np.abs(sums) + np.abs(expected)) + (times - 1) * np.abs(once)
        summing = _TF32_ERROR if coarse else ROUNDING[accumulator(dtype)] * (8 + 2 * math.sqrt(terms))
        bound = ROUNDING[probe.operand.dtype] * roundings + times * slope * summing * (magnitudes.max() + 1)
        errors = np.abs(actual - expected)
        if (wrong := ~(errors <= bound)).any():
            at = np.unravel_index(np.argmax(errors / bound), wrong.shape)
            raise _Fault(
                f"{wrong.sum()} of {wrong.size} checked elements of {output} are wrong; "
                f"one is {actual[at]:.6g} instead of {expected[at]:.6g}"
            )
        return float(errors.max() / (np.abs(expected).max() or 1.0))
