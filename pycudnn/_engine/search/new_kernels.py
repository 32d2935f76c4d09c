"""Verifies each binary once, before its first use, where our tests have not run on its compiler and card."""

import logging
from collections.abc import Callable, Mapping
from typing import cast

from pycudnn._core.operands import Operands, Strided
from pycudnn._engine.candidate import Reason
from pycudnn._engine.operation import Operation
from pycudnn._engine.repacking import Repacking
from pycudnn._engine.search.result import Trial, attempt, known_fault, tried
from pycudnn._engine.search.testbed import Testbed
from pycudnn._engine.search.verification import Fault, Verifier
from pycudnn._gpu import verdicts
from pycudnn._gpu.device import Device
from pycudnn._gpu.gpu import Gpu
from pycudnn._gpu.launch.copying import through_workspace
from pycudnn._gpu.launch.program import Program
from pycudnn._gpu.launch.routines import KernelCall
from pycudnn.errors import Error, NotSupportedError, OutOfMemoryError
from pycudnn.options import DEFAULT_OPTIONS, Options

# This maps an operand's name to its given form and the form of its copy.
Changes = Mapping[str, tuple[Strided, Strided]]


def verified(
    trial: Trial,
    operation: Operation,
    options: Options,
    device: Device,
    testbed: Testbed | None,
    rebuild: Callable[[Operation], Trial | None],
) -> Trial:
    """Rejects the trial if a new kernel of its fails. `rebuild` builds the same candidate for another operation."""

    def run(trial: Trial, program: Program) -> Trial:
        wants_all = options.verify and testbed is not None and not trial.candidate.verifiable
        if not (wants_all or _unverified(program)):
            return trial
        due = {each for each in program.kernels if wants_all or each.verdict_key in _unverified(program)}
        subject = operation.miniature(options, device.limits)
        small = None if subject is operation else rebuild(subject)
        if small and small.program and due <= small.program.kernels:
            program = small.program
        else:
            subject, small = operation, trial
        traits = small.is_coarse, small.result.deterministic
        fault = _fault_in(program, device, testbed, lambda at: Verifier(subject, at, True).check(program, *traits))
        if fault is not None:
            return trial.rejected(Reason.WRONG, fault)
        # An empty batch reaches too little of a kernel to vouch for it.
        if all(each.size for each in subject.operands.values() if each.batch_axis is not None):
            _record_passes(program)
        return trial

    return tried(trial, run)


def verify_copies(operands: Operands, changes: Changes, testbed: Testbed) -> None:
    """Raises if a kernel that repacks an operand fails, since nothing can take its place."""

    def built(operation: Operation) -> Trial:
        assert isinstance(operation, Repacking)
        return attempt(operation.candidate(testbed.gpu), DEFAULT_OPTIONS, testbed.gpu)

    for name, (given, wanted) in changes.items():
        operand = operands[name]
        for copy in [Repacking(given, wanted)] * operand.is_read + [Repacking(wanted, given)] * operand.is_written:
            trial = verified(built(copy), copy, DEFAULT_OPTIONS, testbed.gpu, testbed, built)
            if trial.program is None:
                kind = OutOfMemoryError if trial.reason is Reason.OUT_OF_MEMORY else NotSupportedError
                raise kind(f"{name} needs {copy}, whose kernel did not pass verification: {trial.result.reason}")


def may_read_in_place(
    in_place: Program, packed: Program, operation: Operation, changes: Changes, testbed: Testbed
) -> bool:
    """Returns whether a program that reads some operands in place gives the bits of the one that copies them."""

    def check(at: Testbed) -> None:
        trusted = through_workspace(packed, operation.operands, changes, at.gpu)
        forms = {name: given for name, (given, _) in changes.items()}
        Verifier(operation, at, forms=forms).check_same_bits(in_place, trusted)

    if not (fault := known_fault(in_place)) and _unverified(in_place):
        try:
            verify_copies(operation.operands, changes, testbed)
            if not (fault := _fault_in(in_place, testbed.gpu, testbed, check)):
                _record_passes(in_place)
        except Error as error:
            fault = str(error)
    if fault:
        names = " and ".join(changes)
        logging.getLogger("pycudnn").warning("%s cannot be read in place for %s: %s", names, operation, fault)
    return not fault


def _unverified(program: Program) -> list[str]:
    return [key for key in program.verdict_keys if not verdicts.has_passed(key)]


def _record_passes(program: Program) -> None:
    for key in _unverified(program):
        verdicts.record(key, None)


def _fault_in(
    program: Program, device: Device, testbed: Testbed | None, check: Callable[[Testbed], object]
) -> str | None:
    """Runs a check of the program. If it finds a fault, that is recorded and returned."""
    # Only the kernels that a GPU has loaded need verdicts.
    gpu, new, fault = cast(Gpu, device), _unverified(program), None
    with gpu.current():
        if testbed is None or testbed.is_captured:
            testbed = Testbed.aside(gpu)
        try:
            check(testbed)
        except Fault as error:
            fault = str(error)
    is_all_ours = all(isinstance(each.routine, KernelCall) for each in (*program.launches, *program.plain_launches))
    # A kernel that failed beside a library's, or beside another new one, may be right and be needed elsewhere.
    if fault and new and is_all_ours:
        verdicts.record(verdicts.joint_key(new if len(new) == 1 else program.verdict_keys), fault)
    return fault
