"""From the candidates of an operation to a ranking or a choice."""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from pycudnn._cache import Cache
from pycudnn._families.candidate import Candidate, Choice, Reason
from pycudnn._ops.operation import Operation
from pycudnn._runtime.device import Device
from pycudnn._search.result import SearchResult, Trial, within_limit
from pycudnn._search.store import Entries, Entry, warn_once
from pycudnn._search.store_key import store_key
from pycudnn._search.testbed import Testbed
from pycudnn._search.tuner import Tuner
from pycudnn.errors import CaptureError, Error, NotSupportedError, OutOfMemoryError, StoreError
from pycudnn.options import Options

_log = logging.getLogger("pycudnn")
_choices = Cache[Choice](4096, "plans")


def search(operation: Operation, options: Options, device: Device, testbed: Testbed | None) -> list[SearchResult]:
    """Every candidate, best first. Without a testbed nothing is timed, verified or stored."""
    with device.current():
        return _Search(operation, options, device, testbed).ranking()


def choose(operation: Operation, options: Options, device: Device, testbed: Testbed | None) -> Choice:
    """The best candidate, built. Remembered per operation, options and device."""

    def on_miss() -> Choice:
        with device.current():
            return _Search(operation, options, device, testbed).choice()

    return _choices.get_or_build((operation, options._key, options._store_folder(), device), on_miss)


def _by_time(result: SearchResult) -> tuple[bool, float]:
    return result.status != "ok", result.time_us or math.inf


def _any_for(reason: Reason, trials: Sequence[Trial]) -> bool:
    return any(trial.reason is reason for trial in trials)


class _Search:
    def __init__(self, operation: Operation, options: Options, device: Device, testbed: Testbed | None) -> None:
        if testbed and testbed.gpu.is_capturing(testbed.stream):
            raise CaptureError(
                f"no plan exists yet for {operation}, and none can be made while a CUDA graph is being captured; "
                "make the same call once before capturing"
            )
        self._operation, self._options, self._device, self._testbed = operation, options, device, testbed
        self._tuner = Tuner(operation, options, device, testbed)
        self._is_open = testbed is not None and operation.store_key(options) is not None
        folder = options._store_folder() if self._is_open else None
        self._entries = None if folder is None else Entries(folder, store_key(operation, options, device))

    def ranking(self) -> list[SearchResult]:
        trials: list[Trial] = []
        if not (entry := self._find()):
            trials = self._tuner.all_ranked(self._candidates())
            entry = self._keep(trials)
        results = entry.results if entry else [trial.result for trial in trials]
        return sorted((within_limit(result, self._options) for result in results), key=_by_time)

    def choice(self) -> Choice:
        while entry := self._find():
            if choice := self._adopt(entry):
                return choice
        if self._options.search != "exhaustive" or not self._is_open:
            built = map(self._tuner.attempt, self._candidates())
            return self._first_usable(map(self._tuner.verified, built), "first in the heuristic order")
        trials = self._tuner.contenders_ranked(self._candidates(), with_runners_up=self._entries is not None)
        # Another process may have stored its ranking first. Then everyone goes by that one.
        while entry := self._keep(trials):
            if choice := self._adopt(entry, trials):
                return choice
        return self._first_usable(iter(trials), "the fastest")

    def _candidates(self, options: Options | None = None) -> Iterator[Candidate]:
        choose_part = partial(choose, device=self._device, testbed=self._testbed)
        return self._operation.candidates(options or self._options, self._device, choose_part)

    def _first_usable(self, trials: Iterator[Trial], why: str) -> Choice:
        rejected = []
        for trial in trials:
            result = trial.result
            if trial.program:
                timing = "" if result.time_us is None else f", at {result.time_us:.1f} us"
                _log.info("chose %s: %s%s; for %s", result.name, why, timing, self._operation)
                _log.debug("its program:\n%s", trial.program)
                return Choice(result.name, trial.program, result.deterministic, trial.is_coarse)
            level = logging.WARNING if trial.reason is Reason.WRONG else logging.DEBUG
            _log.log(level, "passed over %s: %s: %s", result.name, result.status, result.reason)
            rejected.append(trial)
            if self._options.deterministic and trial.reason is Reason.OUT_OF_MEMORY:
                break  # With more memory free, this one would have been chosen.
        raise self._nothing_applies(rejected)

    def _nothing_applies(self, rejected: Sequence[Trial]) -> Error:
        reasons = "".join(f"\n  {result.name}: {result.status}: {result.reason}" for result, *_ in rejected)
        if _any_for(Reason.OUT_OF_MEMORY, rejected):
            return OutOfMemoryError(f"device memory ran out while trying the algorithms for {self._operation}{reasons}")
        pin = self._operation.pin(self._options)
        subject = "no algorithm applies" if pin is None else f"algorithm={pin!r} does not apply"
        return NotSupportedError(f"{subject} to {self._operation}{reasons or ': no candidate has that name'}")

    def _find(self) -> Entry | None:
        entry = self._entries.find(self._options) if self._entries else None
        is_required = self._is_open and self._options.search == "stored" and not self._operation.has_parts
        if is_required and not entry:
            raise StoreError(
                f"search='stored', but store={str(self._options._store_folder())!r} has no result for these options "
                f"on this GPU and these library versions, for {self._operation}"
            )
        return entry

    def _keep(self, trials: Sequence[Trial]) -> Entry | None:
        results = [trial.result for trial in trials]
        if not self._entries or not results or results[0].time_us is None:
            return None
        if _any_for(Reason.OUT_OF_MEMORY, trials) and not self._options.deterministic:
            return None  # The ranking is this moment's, not the GPU's.
        if self._testbed and _any_for(Reason.FAILED, trials):
            self._testbed.gpu.synchronize(
                self._testbed.stream
            )  # Raises after a fault that failed all later candidates.
        try:
            return self._entries.add(results, self._options)
        except OSError as error:
            folder = self._options._store_folder()
            message = f"a search result cannot be written to store={str(folder)!r}: {error}"
            if self._options.deterministic:
                raise StoreError(f"{message}; with deterministic=True, a choice that is not kept is refused") from error
            warn_once(folder, message)
            return None

    def _adopt(self, entry: Entry, built: Sequence[Trial] = ()) -> Choice | None:
        """Builds the entry's best that fits the workspace limit. Only its name is taken on trust, as a pin."""
        assert self._entries is not None
        best = next(result for result in entry.results if within_limit(result, self._options).status == "ok")
        trial = next((trial for trial in built if trial.result.name == best.name), None) or self._rebuilt(best.name)
        if trial and trial.candidate.suspect and best.error is None:
            trial = self._tuner.verified(trial)
        if trial is None or trial.program is None:
            why = "is no longer a candidate" if trial is None else f"is {trial.result.status}: {trial.result.reason}"
            self._entries.reject(entry.path, entry.text, f"it is stale: {best.name!r} {why}")
            return None
        return self._first_usable(iter([trial.timed(best.time_us, best.spread_us)]), f"stored in {entry.path}")

    def _rebuilt(self, name: str) -> Trial | None:
        try:
            pinned = replace(self._options, algorithm=name, search="heuristic", verify=False)
        except Error:
            return None
        return next((self._tuner.attempt(each) for each in self._candidates(pinned) if each.name == name), None)
