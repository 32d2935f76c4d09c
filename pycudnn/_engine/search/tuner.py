"""A `Tuner` builds, verifies and times the candidates of one operation."""

import math
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from itertools import islice

from pycudnn._engine.candidate import Candidate
from pycudnn._engine.operation import Operation
from pycudnn._engine.search.result import Trial, attempt, handicapped_us, tried
from pycudnn._engine.search.testbed import Testbed
from pycudnn._engine.search.timing import copy_time, timed
from pycudnn._engine.search.verification import Verifier
from pycudnn._gpu.device import Device
from pycudnn.options import Options

# No kernel takes less, even in a CUDA graph.
_LAUNCH_US = 1.0
_FEW_LAUNCHES = 8
_MOST_THREADS = 16
# So near a copy's time, too little is left to gain for a second of compiling. The bar is lower for our own kernels,
# whose first choice is within a few percent of their best. The margins are for small problems, and for the fold of a
# filter gradient.
_LIBRARY_FACTOR = 1.4
_LIBRARY_MARGIN_US = 8.0
_OWN_FACTOR = 2.0
_OWN_MARGIN_US = 3.0


class Tuner:
    """Builds, verifies and ranks candidates. Without a testbed, or with an empty batch, it runs none."""

    def __init__(self, operation: Operation, options: Options, device: Device, testbed: Testbed | None) -> None:
        self._operation, self._options, self._device = operation, options, device
        self._testbed = testbed if all(operand.size for operand in operation.operands.values()) else None
        self._deadline = time.monotonic() + (math.inf if options.time_budget is None else options.time_budget)

    def attempt(self, candidate: Candidate) -> Trial:
        return attempt(candidate, self._options, self._device)

    def verified(self, trial: Trial) -> Trial:
        """Verifies the trial, if the options or the candidate call for that."""
        if not (self._testbed and self._is_unverified(trial)):
            return trial
        return tried(trial, lambda trial, _: self._verifier.verified(trial))

    def all_ranked(self, candidates: Iterable[Candidate]) -> list[Trial]:
        return self._ranked(self._built(candidates, self.verified))

    def contenders_ranked(self, candidates: Iterator[Candidate], with_runners_up: bool) -> list[Trial]:
        """Leaves out the slow work that cannot change the winner by much, and with it the candidates it is for."""
        trials: list[Trial] = []
        rest = list(islice(candidates, 1))
        # Trying anything beside a kernel of ours takes as long again as compiling it.
        if rest and rest[0].is_own_kernel and not with_runners_up:
            trials = self._trusted(self._ranked([self._verified_if_asked(self.attempt(rest.pop()))]))
            if self._is_near_a_copy(trials, _OWN_FACTOR, _OWN_MARGIN_US):
                return trials
        rest += candidates
        trials = self._joined(trials, [each for each in rest if not _is_costly(each)])
        best_us = _best_us(trials)
        costly = [each for each in rest if _is_costly(each) and each.launches * _LAUNCH_US < best_us]
        must_compile = any(each.slow_to_build for each in costly)
        if must_compile and self._is_near_a_copy(trials, _LIBRARY_FACTOR, _LIBRARY_MARGIN_US):
            costly = [each for each in costly if not each.slow_to_build]
        return self._joined(trials, costly)

    def _joined(self, trials: list[Trial], newcomers: Sequence[Candidate]) -> list[Trial]:
        if not newcomers or (self._out_of_time() and _best_us(trials) < math.inf):
            return trials
        return self._trusted(self._ranked([*trials, *self._built(newcomers, self._verified_if_asked)]))

    def _verified_if_asked(self, trial: Trial) -> Trial:
        return self.verified(trial) if self._options.verify else trial

    def _is_near_a_copy(self, ranked: Sequence[Trial], factor: float, margin_us: float) -> bool:
        return _best_us(ranked) < math.inf and _best_us(ranked) <= factor * self._copy_us + margin_us

    def _built(self, candidates: Iterable[Candidate], check: Callable[[Trial], Trial]) -> list[Trial]:
        """Builds the candidates. Once the time budget is spent, it stops as soon as one works."""
        trials: list[Trial] = []
        # NVRTC and cuDNN compile without the GIL.
        pool = ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MOST_THREADS))
        try:
            for future in [pool.submit(self.attempt, candidate) for candidate in candidates]:
                if self._out_of_time() and any(trial.program for trial in trials):
                    break
                trials.append(check(future.result()))
        finally:
            pool.shutdown(cancel_futures=True)
        return trials

    def _ranked(self, trials: list[Trial]) -> list[Trial]:
        vars(self).pop("_verifier", None)  # Its operands make room for the timer's.
        if self._testbed and self._options.search == "exhaustive":
            trials = timed(trials, self._operation, self._testbed, self._out_of_time)
        return sorted(trials, key=_rank)

    def _trusted(self, ranked: Sequence[Trial]) -> list[Trial]:
        """Verifies the suspects that lead, and drops the others."""
        kept: list[Trial] = []
        for trial in ranked:
            if not (trial.program and self._is_unverified(trial) and any(each.program for each in kept)):
                kept.append(self.verified(trial))
        return sorted(kept, key=_rank)

    def _is_unverified(self, trial: Trial) -> bool:
        is_due = self._options.verify or trial.candidate.suspect
        return is_due and trial.candidate.verifiable and trial.result.error is None

    def _out_of_time(self) -> bool:
        return time.monotonic() > self._deadline

    @cached_property
    def _copy_us(self) -> float:
        assert self._testbed is not None
        return copy_time(self._operation, self._testbed)

    @cached_property
    def _verifier(self) -> Verifier:
        assert self._testbed is not None
        return Verifier(self._operation, self._testbed)


def _best_us(ranked: Sequence[Trial]) -> float:
    return _rank(ranked[0])[1] if ranked else math.inf


def _is_costly(candidate: Candidate) -> bool:
    return candidate.slow_to_build or candidate.launches > _FEW_LAUNCHES


def _rank(trial: Trial) -> tuple[bool, float]:
    return trial.program is None, handicapped_us(trial.result)
