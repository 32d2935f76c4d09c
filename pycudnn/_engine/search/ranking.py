"""Turns the candidates of an operation into a ranking or a choice."""

import logging
import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import NamedTuple

from pycudnn._core.cache import Cache
from pycudnn._engine.candidate import Candidate, Choice, Reason, Tier
from pycudnn._engine.operation import Operation, Tunable, candidates_of
from pycudnn._engine.search import new_kernels
from pycudnn._engine.search.entry import Entry
from pycudnn._engine.search.result import SearchResult, Trial, within_limit
from pycudnn._engine.search.store import Entries, warn_once
from pycudnn._engine.search.store_key import subject_of
from pycudnn._engine.search.testbed import Testbed
from pycudnn._engine.search.tuner import Tuner
from pycudnn._gpu.device import Device
from pycudnn._gpu.readiness import with_compiling
from pycudnn.errors import CaptureError, Error, NotSupportedError, OutOfMemoryError, StoreError
from pycudnn.options import Options, store_folder

_log = logging.getLogger("pycudnn")
_choices = Cache[Choice](4096, "plans")
# For each store, this counts the choices that came from it (True) and those that did not.
_tallies = Cache[Counter[bool]](16, "store tallies")
_MOST_REASONS = 8
# Memory may be short just now. And problems that share an entry can differ in the workspace that their copies need.
_NO_FAULT_OF_THE_ENTRY = (Reason.OUT_OF_MEMORY, Reason.WORKSPACE)


class Ranking(NamedTuple):
    # Every candidate, the fastest first.
    results: list[SearchResult]
    # The name that a plan takes and a store keeps, if any is usable.
    winner: str | None


def search(operation: Operation, options: Options, device: Device, testbed: Testbed | None) -> Ranking:
    """Ranks every candidate. Without a testbed, nothing is timed, verified or stored."""
    with device.current():
        return _Search(operation, options, device, testbed).ranking()


def choose(
    operation: Operation, options: Options, device: Device, testbed: Testbed | None, tier: Tier = Tier.BEST
) -> Choice:
    """Returns the best candidate of a tier, built. It is remembered for the operation, options and device."""

    def on_miss() -> Choice:
        with device.current():
            return _Search(operation, options, device, testbed, tier).choice()

    return _choices.get_or_build(_key(operation, options, device, tier), on_miss)


def is_chosen(operation: Operation, options: Options, device: Device) -> bool:
    return _choices.get(_key(operation, options, device, Tier.BEST)) is not None


def _key(operation: Operation, options: Options, device: Device, tier: Tier) -> Hashable:
    return operation, options._key, store_folder(options), device, tier


def _by_time(result: SearchResult) -> tuple[bool, float]:
    return result.status != "ok", result.time_us or math.inf


def _any_for(reason: Reason, trials: Sequence[Trial]) -> bool:
    return any(trial.reason is reason for trial in trials)


def _summary(rejected: Sequence[SearchResult]) -> str:
    """Returns a line for each reason, up to a few."""
    names = defaultdict(list)
    for result in rejected:
        names[f"{result.status}: {result.reason}"].append(result.name)
    lines = [
        f"{first}{f' and {len(others)} more' if others else ''}: {reason}" for reason, (first, *others) in names.items()
    ]
    if len(lines) > _MOST_REASONS:
        lines[_MOST_REASONS:] = ["and others, which pycudnn.search lists"]
    return "".join(f"\n  {line}" for line in lines)


class _Search:
    def __init__(
        self, operation: Operation, options: Options, device: Device, testbed: Testbed | None, tier: Tier = Tier.BEST
    ) -> None:
        if testbed and testbed.is_captured:
            raise CaptureError(
                f"no plan exists yet for {operation}, and none can be made while a CUDA graph is being captured; "
                "make the same call once before capturing"
            )
        self._operation, self._options, self._device, self._testbed = operation, options, device, testbed
        self._tuner = Tuner(operation, options, device, testbed)
        self._tier, self._tunable = tier, operation if isinstance(operation, Tunable) else None
        self._has_a_choice = self._tunable is not None and self._tunable.has_alternatives(options)
        self._is_open = testbed is not None and self._has_a_choice
        self._entries = None
        if self._tunable and self._is_open and tier is Tier.BEST and (folder := store_folder(options)):
            self._entries = Entries(folder, subject_of(self._tunable, options, device), self._tunable)

    def ranking(self) -> Ranking:
        trials: list[Trial] = []
        if not (entry := self._find()):
            trials = self._with_verified_leader(self._tuner.all_ranked(self._candidates()))
            entry = self._keep(trials)
        ranked = entry.results if entry else [trial.result for trial in trials]
        if not (results := [within_limit(result, self._options) for result in ranked]):
            raise self._nothing_applies([])
        winner = next((result.name for result in results if result.status == "ok"), None)
        return Ranking(sorted(results, key=_by_time), winner)

    def choice(self) -> Choice:
        while entry := self._find():
            # A stored choice must not depend on what the disk cache holds.
            if trial := with_compiling(self._adopt, entry):
                return self._announced(trial, f"stored in {entry.path}", was_stored=True)
        if self._options.search != "exhaustive" or not self._is_open:
            attempts = map(self._tuner.attempt, self._candidates())
            why = "first in the heuristic order" if self._has_a_choice else "the only candidate"
            why = why if self._tier is Tier.BEST else "a fallback"
            return self._announced(self._first_usable(map(self._tuner.verified, attempts)), why)
        trials = self._tuner.contenders_ranked(self._candidates(), with_runners_up=self._entries is not None)
        trials = self._with_verified_leader(trials)
        # Another process may have stored its ranking first. Then everyone goes by that one.
        while entry := self._keep(trials):
            if trial := self._adopt(entry, trials):
                return self._announced(trial, f"timed now, and stored in {entry.path}")
        return self._announced(self._first_usable(trials), "the fastest")

    @property
    def _pin(self) -> str | None:
        return self._tunable.pin(self._options) if self._tunable else None

    def _candidates(self, options: Options | None = None) -> Iterator[Candidate]:
        choose_part = partial(choose, device=self._device, testbed=self._testbed, tier=self._tier)
        return candidates_of(self._operation, self._tier, options or self._options, self._device, choose_part)

    def _first_usable(self, trials: Iterable[Trial]) -> Trial:
        rejected = []
        for trial in map(self._with_kernels_verified, trials):
            if trial.program:
                return trial
            level = logging.WARNING if trial.reason in (Reason.WRONG, Reason.OUT_OF_MEMORY) else logging.DEBUG
            _log.log(level, "passed over %s: %s: %s", trial.result.name, trial.result.status, trial.result.reason)
            rejected.append(trial)
            if self._options.deterministic and trial.reason is Reason.OUT_OF_MEMORY:
                break  # With more memory free, this one would have been chosen.
        raise self._nothing_applies(rejected)

    def _with_verified_leader(self, ranked: list[Trial]) -> list[Trial]:
        """Moves leaders whose kernels fail verification to the end, so that none of them wins."""
        failed: list[Trial] = []
        for trial in map(self._with_kernels_verified, ranked):
            if trial.program:
                break
            failed.append(trial)
        return ranked[len(failed) :] + failed

    def _with_kernels_verified(self, trial: Trial) -> Trial:
        def rebuild(operation: Operation) -> Trial | None:
            search = _Search(operation, self._options, self._device, self._testbed, self._tier)
            if search._has_a_choice or search._pin:
                return search._rebuilt(trial.result.name)
            return next(map(search._tuner.attempt, search._candidates()), None)

        return with_compiling(
            new_kernels.verified, trial, self._operation, self._options, self._device, self._testbed, rebuild
        )

    def _announced(self, trial: Trial, why: str, was_stored: bool = False) -> Choice:
        result = trial.result
        why += "" if result.time_us is None else f", at {result.time_us:.1f} us"
        if trial.candidate.is_joined and result.time_us is None:
            _log.debug("joined the choices %s for %s", result.name, self._operation)
        else:
            _log.info("chose %s: %s; for %s%s", result.name, why, self._operation, self._counted(was_stored))
        _log.debug("its program:\n%s", trial.program)
        return trial.choice

    def _counted(self, was_stored: bool) -> str:
        if self._entries is None:
            return ""
        tally = _tallies.get_or_build(store_folder(self._options), Counter)
        tally[was_stored] += 1
        return f"; {tally[True]} of {tally.total()} choices so far came from the store"

    def _nothing_applies(self, rejected: Sequence[Trial]) -> Error:
        reasons = _summary([trial.result for trial in rejected])
        if _any_for(Reason.OUT_OF_MEMORY, rejected):
            return OutOfMemoryError(f"device memory ran out while trying the algorithms for {self._operation}{reasons}")
        subject = "no algorithm applies" if self._pin is None else f"algorithm={self._pin!r} does not apply"
        if self._tunable and not reasons:
            reasons = f": no candidate has that name; {self._tunable.naming}"
        return NotSupportedError(f"{subject} to {self._operation}{reasons}")

    def _find(self) -> Entry | None:
        entry = self._entries.find(self._options) if self._entries else None
        has_parts = self._tunable is not None and self._tunable.has_parts
        if self._is_open and self._options.search == "stored" and not (entry or has_parts):
            raise StoreError(
                f"search='stored', but store={str(store_folder(self._options))!r} has no result for these options "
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
            # This raises after a fault that failed all later candidates.
            self._testbed.gpu.synchronize(self._testbed.stream)
        try:
            return self._entries.add(results, self._options)
        except OSError as error:
            folder = store_folder(self._options)
            message = f"a search result cannot be written to store={str(folder)!r}: {error}"
            if self._options.deterministic:
                raise StoreError(f"{message}; with deterministic=True, a choice that is not kept is refused") from error
            warn_once(folder, message)
            return None

    def _adopt(self, entry: Entry, built: Sequence[Trial] = ()) -> Trial | None:
        """Builds the entry's best result that fits. Returns None if the entry is stale."""
        assert self._entries is not None
        best, *runners_up = entry.fitting(self._options)
        trial = self._as_stored(best, built)
        # Grouped layers share an entry whether or not they allow banded kernels.
        is_declined = trial is not None and trial.candidate.banded and not self._options.allow_banded
        if trial and (trial.program or trial.reason in _NO_FAULT_OF_THE_ENTRY or is_declined):
            others = filter(None, (self._as_stored(each, built) for each in runners_up))
            return self._first_usable(chain([trial], others))
        why = "is no longer a candidate" if trial is None else f"is {trial.result.status}: {trial.result.reason}"
        self._entries.reject(entry.path, entry.text, f"it is stale: {best.name!r} {why}")
        return None

    def _as_stored(self, stored: SearchResult, built: Sequence[Trial]) -> Trial | None:
        """Builds a stored result. Only its name is taken on trust, as a pin."""
        trial = next((trial for trial in built if trial.result.name == stored.name), None) or self._rebuilt(stored.name)
        if trial and trial.candidate.suspect and stored.error is None:
            trial = self._tuner.verified(trial)
        return trial and trial.timed(stored.time_us, stored.spread_us)

    def _rebuilt(self, name: str) -> Trial | None:
        try:
            pinned = replace(self._options, algorithm=name, search="heuristic", verify=False)
        except Error:
            return None
        return next((self._tuner.attempt(each) for each in self._candidates(pinned) if each.name == name), None)
