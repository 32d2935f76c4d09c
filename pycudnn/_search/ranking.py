"""From the candidates of a problem to a ranking or a choice."""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from pycudnn._cache import Cache
from pycudnn._families import Candidate
from pycudnn._runtime.device import Device
from pycudnn._search.bench import Bench
from pycudnn._search.candidates import candidates, leaves_a_choice
from pycudnn._search.contest import Contest
from pycudnn._search.result import OUT_OF_MEMORY, Choice, SearchResult, Trial, within_limit
from pycudnn._search.store import Entry, Shelf, warn_once
from pycudnn._search.store_key import store_key
from pycudnn.errors import CaptureError, Error, NotSupportedError, OutOfMemoryError, StoreError
from pycudnn.options import Options
from pycudnn.problem import Problem

_log = logging.getLogger("pycudnn")
_choices = Cache[Choice](4096, "plans")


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


def _by_time(result: SearchResult) -> tuple[bool, float]:
    return result.status != "ok", result.time_us or math.inf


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
        self._contest = Contest(problem, options, device, bench)
        self._is_open = bench is not None and leaves_a_choice(problem, options)
        folder = options._store_folder() if self._is_open else None
        self._shelf = None if folder is None else Shelf(folder, store_key(problem, options, device))

    def ranking(self) -> list[SearchResult]:
        trials: list[Trial] = []
        if not (entry := self._find()):
            trials = self._contest.all_ranked(self._candidates())
            entry = self._keep(trials)
        results = entry.results if entry else [trial.result for trial in trials]
        return sorted((within_limit(result, self._options) for result in results), key=_by_time)

    def choice(self) -> Choice:
        while entry := self._find():
            if choice := self._adopt(entry):
                return choice
        if self._options.search != "exhaustive" or not self._is_open:
            built = map(self._contest.attempt, self._candidates())
            return self._first_usable(map(self._contest.verified, built), "first in the heuristic order")
        trials = self._contest.contenders_ranked(self._candidates(), with_runners_up=self._shelf is not None)
        # Another process may have stored its ranking first. Then everyone goes by that one.
        while entry := self._keep(trials):
            if choice := self._adopt(entry, trials):
                return choice
        return self._first_usable(iter(trials), "the fastest")

    def _candidates(self, options: Options | None = None) -> Iterator[Candidate]:
        choose_part = partial(choose, device=self._device, bench=self._bench)
        return candidates(self._problem, options or self._options, self._device, choose_part)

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
        if self._bench and any(result.status == "failed" for result in results):
            self._bench.gpu.synchronize(self._bench.stream)  # Raises after a fault that failed all later candidates.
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
            trial = self._contest.verified(trial)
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
        return next((self._contest.attempt(each) for each in self._candidates(pinned) if each.name == name), None)
