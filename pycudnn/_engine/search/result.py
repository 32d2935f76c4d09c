"""Says what becomes of a candidate under a set of options."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from pycudnn._engine.candidate import Candidate, Choice, Objection, Reason
from pycudnn._engine.family import FAMILIES
from pycudnn._gpu import verdicts
from pycudnn._gpu.device import Device
from pycudnn._gpu.launch.program import Program
from pycudnn.errors import Error, NotSupportedError, OutOfMemoryError
from pycudnn.options import Options

STATUSES = {"ok", *(reason.status for reason in Reason)}


@dataclass(frozen=True)
class SearchResult:
    """Describes one candidate, as `pycudnn.search` found it.

    Attributes:
        name: "family:details"; `Options(algorithm=name)` pins it.
        time_us: device time of one call, or None if it was not timed.
        workspace_bytes: the scratch memory it needs; 0 if it was not built.
        status: "ok", "unsupported", "workspace", "nondeterministic", "precision", "blocked", "wrong" or "failed".
        reason: why the status is not "ok"; else empty.
        spread_us: the range of the last timings, or None if there was only one.
        build_seconds: how long planning and compiling took, or None if it was not built.
        error: if it was verified, its largest difference from float64 as a share of the largest value.
    """

    name: str
    family: str
    time_us: float | None
    workspace_bytes: int
    deterministic: bool
    status: str
    reason: str
    spread_us: float | None = None
    build_seconds: float | None = field(default=None, compare=False)
    error: float | None = None


class Trial(NamedTuple):
    result: SearchResult
    candidate: Candidate
    # Exactly one of these is None.
    program: Program | None = None
    reason: Reason | None = None

    @property
    def is_coarse(self) -> bool:
        return self.candidate.needs_tf32 is not None

    @property
    def choice(self) -> Choice:
        assert self.program is not None
        return Choice(self.result.name, self.program, self.result.deterministic, self.is_coarse)

    def rejected(self, reason: Reason, detail: str) -> "Trial":
        result = replace(self.result, status=reason.status, reason=detail, time_us=None, spread_us=None)
        return Trial(result, self.candidate, None, reason)

    def timed(self, time_us: float | None, spread_us: float | None = None) -> "Trial":
        return self._replace(result=replace(self.result, time_us=time_us, spread_us=spread_us))

    def failed(self, error: Error) -> "Trial":
        if isinstance(error, OutOfMemoryError):
            return self.rejected(Reason.OUT_OF_MEMORY, f"out of memory: {error}")
        return self.rejected(Reason.UNSUPPORTED if isinstance(error, NotSupportedError) else Reason.FAILED, str(error))


def attempt(candidate: Candidate, options: Options, device: Device) -> Trial:
    """Builds a candidate, unless the options rule it out."""
    result = SearchResult(candidate.name, candidate.family, None, 0, candidate.deterministic, "ok", "")
    if objection := _objection(candidate, options):
        return Trial(result, candidate).rejected(*objection)
    start = time.perf_counter()
    try:
        with device.current():
            program = candidate.build()
    except Error as error:
        return Trial(result, candidate).failed(error)
    result = replace(result, workspace_bytes=program.workspace_bytes, build_seconds=time.perf_counter() - start)
    if fault := known_fault(program):
        return Trial(result, candidate).rejected(Reason.WRONG, fault)
    if program.workspace_bytes > options.workspace_limit:
        return Trial(within_limit(result, options), candidate, None, Reason.WORKSPACE)
    return Trial(result, candidate, program)


def known_fault(program: Program) -> str | None:
    """Returns how one of its kernels has failed verification before, or all of them have together."""
    if not (keys := program.verdict_keys):
        return None
    fault = next(filter(None, map(verdicts.fault_of, (*keys, verdicts.joint_key(keys)))), None)
    return fault and f"when its kernel was first verified, {fault}"


def tried(trial: Trial, run: Callable[[Trial, Program], Trial]) -> Trial:
    """Runs a usable candidate. An error rejects that candidate, and is not raised."""
    try:
        return run(trial, trial.program) if trial.program else trial
    except Error as error:
        return trial.failed(error)


def handicap_of(family: str) -> float:
    return FAMILIES[family].handicap if family in FAMILIES else 1.0


def handicapped_us(result: SearchResult) -> float:
    """Returns the time by which results are compared."""
    return (result.time_us or math.inf) * handicap_of(result.family)


def within_limit(result: SearchResult, options: Options) -> SearchResult:
    if result.status != "ok" or result.workspace_bytes <= options.workspace_limit:
        return result
    reason = f"needs {result.workspace_bytes} bytes; workspace_limit={options.workspace_limit}"
    return replace(result, status=Reason.WORKSPACE.status, reason=reason)


def _objection(candidate: Candidate, options: Options) -> Objection | None:
    if candidate.objection:
        return candidate.objection
    if candidate.needs_tf32 and not options.allow_tf32:
        return Objection(Reason.PRECISION, f"{candidate.needs_tf32}; allow_tf32=False")
    if candidate.banded and not options.allow_banded:
        return Objection(Reason.PRECISION, "multiplies by a banded matrix; allow_banded=False")
    if options.deterministic and not candidate.deterministic:
        return Objection(Reason.NONDETERMINISTIC, "its result varies from run to run; deterministic=True")
    return None
