"""Checks a candidate's values, the memory around them, and that it repeats."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property

import numpy as np

from pycudnn._core.operands import Strided
from pycudnn._engine.candidate import Reason
from pycudnn._engine.operation import Expectation, Operation, Sample
from pycudnn._engine.search.probe import NAN_BYTE, Guarded, Probe
from pycudnn._engine.search.result import Trial
from pycudnn._engine.search.testbed import Testbed
from pycudnn._gpu.launch.program import Program
from pycudnn._gpu.launch.replay import Replay, is_plain


class Fault(Exception):
    """Says what a program did wrong."""


class Verifier:
    """Runs programs on random operands. `forms` are for operands that lie otherwise than the operation says."""

    def __init__(
        self, operation: Operation, testbed: Testbed, is_brief: bool = False, forms: Mapping[str, Strided] = {}
    ) -> None:
        self._operation, self._testbed, self._is_brief = operation, testbed, is_brief
        self._inputs, self._outputs = tuple(operation.operands.inputs), tuple(operation.operands.outputs)
        self._forms = {name: forms.get(name) or operation.form_of(name) for name in operation.operands}

    def verified(self, trial: Trial) -> Trial:
        assert trial.program is not None
        try:
            error = self.check(trial.program, trial.is_coarse, trial.result.deterministic)
        except Fault as fault:
            del self._probes  # It may have spoiled the guard bands.
            return trial.rejected(Reason.WRONG, str(fault))
        return trial._replace(result=replace(trial.result, error=error))

    def check(self, program: Program, is_coarse: bool = False, is_deterministic: bool = True) -> float:
        """Raises a `Fault`, or returns the largest error as a share of the largest value."""
        return max(
            self._verify(each, sample, is_coarse, is_deterministic)
            for each in _ways_to_run(program)
            for sample in self._samples
        )

    def check_same_bits(self, program: Program, trusted: Program) -> None:
        """Raises a `Fault` unless the two give the same outputs."""
        self._randomize(self._inputs)
        for pair in zip(_ways_to_run(program), _ways_to_run(trusted), strict=True):
            for beta in (0.0, 1.0) if self._operation.operands.accumulates else (0.0,):
                if len({self._run_afresh(each, beta) for each in pair}) > 1:
                    raise Fault("it gave other bits than the kernel for packed operands")

    def _run_afresh(self, program: Program, beta: float) -> tuple[tuple[int, int], ...]:
        self._randomize(self._outputs)
        return self._run(program, beta, Sample([]))

    @cached_property
    def _probes(self) -> dict[str, Probe]:
        return {name: Probe(form, self._testbed) for name, form in self._forms.items()}

    @cached_property
    def _samples(self) -> list[Sample]:
        self._randomize(tuple(self._forms))
        return list(self._operation.samples(self._probes, self._is_brief))

    def _randomize(self, names: tuple[str, ...]) -> None:
        for seed, name in enumerate(self._forms):
            if name in names:
                self._probes[name].randomize(seed)

    def _verify(self, program: Program, sample: Sample, is_coarse: bool, is_deterministic: bool) -> float:
        self._randomize(self._inputs)
        for name, positions in sample.sparse.items():
            rows = self._probes[name].read(positions)
            self._probes[name].fill(0)
            self._probes[name].write(positions, rows)
        for name in sample.given.keys() & self._inputs:
            self._probes[name].write_all(sample.given[name])
        inputs = self._digests(self._inputs)
        first = self._run(program, 0.0, sample)
        if self._digests(self._inputs) != inputs:
            raise Fault("it changed an input")
        error = max((self._compare(expectation, is_coarse) for expectation in sample.expectations), default=0.0)
        if self._run(program, 0.0, sample) != first and is_deterministic:
            raise Fault("two runs gave different bits, although it claims to be deterministic")
        if sample.accumulated:
            self._run(program, 1.0, sample)
            for expectation in sample.accumulated:
                self._compare(expectation, is_coarse)
        return error

    def _run(self, program: Program, beta: float, sample: Sample) -> tuple[tuple[int, int], ...]:
        """Returns the digests of the outputs."""
        gpu, stream, _ = self._testbed
        workspace = Guarded(program.workspace_bytes, self._testbed)
        for name in self._outputs if beta == 0 else ():
            self._probes[name].fill(NAN_BYTE)
            if name in sample.given:
                self._probes[name].write_all(sample.given[name])
        addresses = {name: probe.address for name, probe in self._probes.items()}
        replay = Replay(program, tuple(addresses), gpu, is_plain(self._operation.operands, addresses, 1.0, beta))
        replay(tuple(addresses.values()), workspace.start, stream, 1.0, beta, False)
        for name, memory in (*self._probes.items(), ("its workspace", workspace)):
            if not memory.guards_are_intact():
                raise Fault(f"it wrote outside {name}")
        digests = self._digests(self._outputs)
        for name, (_, not_finite) in zip(self._outputs, digests, strict=True):
            if (unwritten := not_finite - self._probes[name].gaps) < 0:
                raise Fault(f"it wrote between the elements of {name}")
            if unwritten:
                raise Fault(f"{unwritten} elements of {name} were left unwritten or are not finite")
        return digests

    def _digests(self, names: tuple[str, ...]) -> tuple[tuple[int, int], ...]:
        return tuple(self._probes[name].digest() for name in names)

    def _compare(self, expectation: Expectation, is_coarse: bool) -> float:
        """Returns the largest error as a share of the largest value."""
        output, positions, values, bound, tf32_allowance = expectation
        probe = self._probes[output]
        actual = probe.read_all() if positions is None else probe.read(positions)
        expected = np.broadcast_to(values, actual.shape)
        errors, bound = np.abs(actual - expected), bound + is_coarse * tf32_allowance
        if (wrong := ~(errors <= bound)).any():
            at = np.unravel_index(np.argmax(errors - bound), wrong.shape)
            raise Fault(
                f"{wrong.sum()} of {wrong.size} checked elements of {output} are wrong; "
                f"one is {actual[at]:.6g} instead of {expected[at]:.6g}"
            )
        return float(errors.max(initial=0.0) / (np.abs(expected).max(initial=0.0) or 1.0))


def _ways_to_run(program: Program) -> list[Program]:
    """Returns the program with its fast path and without, since only a plain call takes that."""
    return [program] if program.fast_path is None else [program, replace(program, fast_path=None)]
