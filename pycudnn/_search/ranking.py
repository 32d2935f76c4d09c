"""From the candidates of a problem to a ranking or a choice."""

import logging
import math
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property, partial

from pycudnn._cache import Cache
from pycudnn._families import Candidate
from pycudnn._runtime.device import Device
from pycudnn._search.bench import Bench
from pycudnn._search.candidates import candidates, leaves_a_choice
from pycudnn._search.result import OUT_OF_MEMORY, Choice, SearchResult, Trial, attempt, tried, within_limit
from pycudnn._search.store import Entry, Shelf, warn_once
from pycudnn._search.store_key import store_key
from pycudnn._search.timing import copy_time, is_near, timed
from pycudnn._search.verification import Verifier
from pycudnn.errors import CaptureError, Error, NotSupportedError, OutOfMemoryError, StoreError
from pycudnn.options import Options
from pycudnn.problem import Problem

_log = logging.getLogger("pycudnn")
_choices = Cache[Choice](4096, "plans")

# No kernel takes less, even in a CUDA graph.
_LAUNCH_US = 1.0
_FEW_LAUNCHES = 8


def search(problem: Problem, options: Options, device: Device, bench: Bench | None) -> list[SearchResult]:
    """Every candidate, best first. Without a bench nothing is timed, verified or stored."""
    with device.current():
        return _Search(problem, options, device, bench).ranking()


def choose(problem: Problem, options: Options, device: Device, bench: Bench | None) -> Choice:
    """The best candidate, built. Remembered per problem, options and device."""

    def on_miss() -> Choice:
        with device.current():
            return _Search(problem, options, device, bench).choice()

    return _choices.get_or_build((problem, options._key, options._store_folder(), device), on_miss)


def _rank(trial: Trial) -> tuple[bool, float]:
    return trial.executable is None, trial.result.time_us or math.inf


def _ran_out_of_memory(results: Sequence[SearchResult]) -> bool:
    return any(result.reason.startswith(OUT_OF_MEMORY) for result in results)


class _Search:
    def __init__(self, problem: Problem, options: Options, device: Device, bench: Bench | None) -> None:
        if bench and bench.gpu.is_capturing(bench.stream):
            raise CaptureError(
                f"no plan exists yet for {problem}, and none can be made while a CUDA graph is being captured; "
                "make the same call once before capturing"
            )
        self._problem, self._options, self._device, self._bench = problem, options, device, bench
        self._deadline = time.monotonic() + (math.inf if options.time_budget is None else options.time_budget)
        self._is_open = bench is not None and leaves_a_choice(problem, options)
        folder = options._store_folder() if self._is_open else None
        self._shelf = None if folder is None else Shelf(folder, store_key(problem, options, device))

    def ranking(self) -> list[SearchResult]:
        if not (entry := self._find()):
            trials = self._try_all()
            if not (entry := self._keep(trials)):
                return [trial.result for trial in trials]
        results = (within_limit(result, self._options) for result in entry.results)
        return sorted(results, key=lambda result: result.status != "ok")

    def choice(self) -> Choice:
        while entry := self._find():
            if choice := self._adopt(entry):
                return choice
        if self._options.search != "exhaustive" or not self._is_open:
            return self._first_usable(
                map(self._verified, map(self._attempt, self._candidates())), "first in the heuristic order"
            )
        trials = self._try_for_the_fastest()
        # Another process may have stored its ranking first. Then everyone goes by that one.
        while entry := self._keep(trials):
            if choice := self._adopt(entry, trials):
                return choice
        return self._first_usable(iter(trials), "the fastest")

    def _candidates(self, options: Options | None = None) -> Iterator[Candidate]:
        choose_part = partial(choose, device=self._device, bench=self._bench)
        return candidates(self._problem, options or self._options, self._device, choose_part)

    def _attempt(self, candidate: Candidate) -> Trial:
        return attempt(candidate, self._options, self._device)

    def _out_of_time(self) -> bool:
        return time.monotonic() > self._deadline

    def _try_all(self) -> list[Trial]:
        return self._ranked(self._built(self._candidates(), self._verified))

    def _try_for_the_fastest(self) -> list[Trial]:
        """Leaves out the slow work that cannot change the winner, and with it the candidates that it is for."""
        assert self._bench is not None
        proposed = list(self._candidates())
        costly = [each for each in proposed if each.slow_to_build or each.launches > _FEW_LAUNCHES]
        check = self._verified if self._options.verify else lambda trial: trial
        trials = self._trusted(self._ranked(self._built((each for each in proposed if each not in costly), check)))
        if trials and (best_us := trials[0].result.time_us):
            costly = [each for each in costly if each.launches * _LAUNCH_US < best_us and not self._out_of_time()]
            if any(each.slow_to_build for each in costly) and is_near(best_us, copy_time(self._problem, self._bench)):
                costly = [each for each in costly if not each.slow_to_build]
        return self._trusted(self._ranked([*trials, *self._built(costly, check)]))

    def _built(self, proposed: Iterable[Candidate], check: Callable[[Trial], Trial]) -> list[Trial]:
        """Once the time budget is spent, only as many more are tried as it takes to have one that works."""
        trials: list[Trial] = []
        # NVRTC and cuDNN compile without the GIL.
        with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), 16)) as pool:
            for future in [pool.submit(self._attempt, candidate) for candidate in proposed]:
                if self._out_of_time() and any(trial.executable for trial in trials):
                    pool.shutdown(cancel_futures=True)
                    break
                trials.append(check(future.result()))
        return trials

    def _ranked(self, trials: list[Trial]) -> list[Trial]:
        vars(self).pop("_verifier", None)  # Its operands make room for the timer's.
        if self._bench and self._options.search == "exhaustive" and self._problem.x_shape[0]:
            trials = timed(trials, self._problem, self._bench, self._out_of_time)
        return sorted(trials, key=_rank)

    def _trusted(self, ranked: Sequence[Trial]) -> list[Trial]:
        """Verifies the suspects that lead, and drops the others."""
        kept: list[Trial] = []
        for trial in ranked:
            if not (trial.executable and self._is_unverified(trial) and any(each.executable for each in kept)):
                kept.append(self._verified(trial))
        return sorted(kept, key=_rank)

    def _is_unverified(self, trial: Trial) -> bool:
        return (self._options.verify or trial.is_suspect) and trial.result.error is None

    def _verified(self, trial: Trial) -> Trial:
        if not (self._is_unverified(trial) and self._bench and self._problem.x_shape[0]):
            return trial
        return tried(trial, lambda trial, _: self._verifier.verified(trial))

    @cached_property
    def _verifier(self) -> Verifier:
        assert self._bench is not None
        return Verifier(self._problem, self._bench)

    def _first_usable(self, trials: Iterator[Trial], why: str) -> Choice:
        rejected = []
        for result, executable, is_coarse, _ in trials:
            if executable:
                timing = "" if result.time_us is None else f", at {result.time_us:.1f} us"
                _log.info("chose %s: %s%s; for %s", result.name, why, timing, self._problem)
                return Choice(result, executable, is_coarse)
            level = logging.WARNING if result.status == "wrong" else logging.DEBUG
            _log.log(level, "passed over %s: %s: %s", result.name, result.status, result.reason)
            rejected.append(result)
            if self._options.deterministic and _ran_out_of_memory([result]):
                break  # With more memory free, this one would have been chosen.
        raise self._nothing_applies(rejected)

    def _nothing_applies(self, rejected: Sequence[SearchResult]) -> Error:
        reasons = "".join(f"\n  {result.name}: {result.status}: {result.reason}" for result in rejected)
        if _ran_out_of_memory(rejected):
            return OutOfMemoryError(f"device memory ran out while trying the algorithms for {self._problem}{reasons}")
        pin = self._options._pin(self._problem.direction)
        subject = "no algorithm applies" if pin is None else f"algorithm={pin!r} does not apply"
        return NotSupportedError(f"{subject} to {self._problem}{reasons or ': no candidate has that name'}")

    def _find(self) -> Entry | None:
        entry = self._shelf.find(self._options) if self._shelf else None
        if not entry and self._is_open and self._options.search == "stored" and self._problem.direction != "backward":
            raise StoreError(
                f"search='stored', but store={str(self._options._store_folder())!r} has no result for these options "
                f"on this GPU and these library versions, for {self._problem}"
            )
        return entry

    def _keep(self, trials: Sequence[Trial]) -> Entry | None:
        results = [trial.result for trial in trials]
        if not self._shelf or not results or results[0].time_us is None:
            return None
        if _ran_out_of_memory(results) and not self._options.deterministic:
            return None  # The ranking is this moment's, not the GPU's.
        try:
            return self._shelf.add(results, self._options)
        except OSError as error:
            folder = self._options._store_folder()
            message = f"a search result cannot be written to store={str(folder)!r}: {error}"
            if self._options.deterministic:
                raise StoreError(f"{message}; with deterministic=True, a choice that is not kept is refused") from error
            warn_once(folder, message)
            return None

    def _adopt(self, entry: Entry, built: Sequence[Trial] = ()) -> Choice | None:
        """Builds the entry's best that fits the workspace limit. Only its name is taken on trust, as a pin."""
        assert self._shelf is not None
        best = next(result for result in entry.results if within_limit(result, self._options).status == "ok")
        trial = next((trial for trial in built if trial.result.name == best.name), None) or self._rebuilt(best.name)
        if trial and trial.is_suspect and best.error is None:
            trial = self._verified(trial)
        if trial is None or trial.executable is None:
            why = "is no longer a candidate" if trial is None else f"is {trial.result.status}: {trial.result.reason}"
            self._shelf.reject(entry.path, entry.text, f"it is stale: {best.name!r} {why}")
            return None
        return self._first_usable(iter([trial.timed(best.time_us, best.spread_us)]), f"stored in {entry.path}")

    def _rebuilt(self, name: str) -> Trial | None:
        try:
            pinned = replace(self._options, algorithm=name, search="heuristic", verify=False)
        except Error:
            return None
        return next((self._attempt(each) for each in self._candidates(pinned) if each.name == name), None)
