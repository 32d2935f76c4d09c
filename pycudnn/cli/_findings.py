"""This module searches one problem, and compares the best candidate with what ran and with what is excluded."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import takewhile

from pycudnn import Options, Problem, SearchResult
from pycudnn._conv.families.cudnn import precision
from pycudnn._conv.operation import Convolution
from pycudnn._conv.task import lower
from pycudnn._core.checks import INT64_MAX
from pycudnn._engine.search.result import handicap_of
from pycudnn._workloads import Item
from pycudnn.cli._card import Card
from pycudnn.errors import Error, NotSupportedError

# Of the candidates that a rule excludes, so many are timed, in the heuristic order.
_MOST_EXCLUDED = 4
# Above this, a single run is as good as a series.
_SINGLE_RUN_SUFFICES_US = 2000.0


@dataclass(frozen=True)
class Cost:
    """A cost compares the best candidate that keeps a rule with the fastest timed one that breaks it."""

    excluded: int
    timed: int
    within: SearchResult | None
    beyond: SearchResult | None
    cost_us: float | None


@dataclass
class Finding:
    """A finding holds all that the command measured for one pass."""

    item: Item
    candidates: list[SearchResult] = field(default_factory=list)
    # The search's own winner, which is what a store keeps, and why the best is not that, if it is not.
    chosen: str | None = None
    why_not_best: str = ""
    heuristic: SearchResult | None = None
    ran: SearchResult | None = None
    copy_us: float | None = None
    workspace_cost: Cost | None = None
    determinism_cost: Cost | None = None
    # For an errata file: cuDNN's engines in the order in which PyTorch would try them, from the one that it runs.
    engines: list[SearchResult] = field(default_factory=list)
    # Why there is no candidate, if --algorithm names none.
    refusal: str = ""
    failure: str = ""

    @property
    def usable(self) -> list[SearchResult]:
        return [each for each in self.candidates if is_usable(each)]

    @property
    def best(self) -> SearchResult | None:
        return next(iter(self.usable), None)

    @property
    def best_us(self) -> float | None:
        return self.best.time_us if self.best else None

    @property
    def baseline(self) -> SearchResult | None:
        """Returns what the best is compared with: what ran if the file shows that, or else the heuristic's pick."""
        return self.ran if self.item.ran else self.heuristic

    @property
    def baseline_us(self) -> float | None:
        return self.baseline.time_us if self.baseline else None

    @property
    def saving_us(self) -> float | None:
        """Returns the time saved over all calls. It is negative if what ran beats all that the options allow."""
        if self.baseline_us is None or self.best_us is None:
            return None
        return self.item.count * (self.baseline_us - self.best_us)


def is_usable(result: SearchResult) -> bool:
    return result.status == "ok"


def last_run(item: Item) -> str | None:
    """Returns the algorithm that ran last, which is the one that a framework chose after its trials."""
    return next(reversed(list(item.ran)), None)


def analyse(
    item: Item, options: Options, card: Card, also_stored: Sequence[tuple[Problem, Options]], with_engines: bool
) -> Finding:
    """Searches one pass. If a step fails, the finding says so and keeps the results of the earlier steps."""
    finding = Finding(item)
    try:
        analysis = _Analysis(finding, options, card)
        analysis.complete()
        for variant in also_stored:
            with suppress(NotSupportedError):
                card.search(*variant)
        if with_engines:
            finding.engines = analysis.engines()
    except Exception as error:  # Even a bug of ours must not cost the results of a long run.
        finding.failure = str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"
    return finding


def _time_of(result: SearchResult) -> float:
    return math.inf if result.time_us is None else result.time_us


def _why_not(best: SearchResult, chosen: str, ranked: Sequence[SearchResult]) -> str:
    """Explains why the search did not choose the best candidate."""
    as_searched = {each.name: each for each in ranked}
    if best.name not in as_searched:
        return "the best is not among the candidates that a search tries"
    if _time_of(as_searched[best.name]) < _time_of(as_searched[chosen]):
        lead = handicap_of(best.family) - 1
        return f"a call of the {best.family} family takes the host much longer, so it must lead by {lead:.0%}"
    return "the best came out ahead only when it was timed again on its own"


class _Analysis:
    def __init__(self, finding: Finding, options: Options, card: Card) -> None:
        self._finding, self._options, self._card = finding, options, card
        self._problem = finding.item.problem
        self._is_timed = card.timed and self._problem.x_shape[0] > 0
        self._measured: dict[str, SearchResult] = {}

    def complete(self) -> None:
        finding = self._finding
        try:
            ranked, finding.chosen = self._card.search(self._problem, self._options)
        except NotSupportedError:
            ranked, finding.refusal = [], f"no candidate has that name; {Convolution(self._problem).naming}"
        finding.candidates = list(ranked)
        if finding.chosen:
            finding.heuristic = self._result(self._card.heuristic_pick(self._problem, self._options) or finding.chosen)
        if ran := last_run(finding.item):
            finding.ran = self._as_it_ran(ran)
        if self._is_timed:
            finding.copy_us = self._card.copy_us(self._problem)
            finding.workspace_cost = self._workspace_cost()
            finding.determinism_cost = self._determinism_cost()
        if finding.best and finding.chosen and finding.best.name != finding.chosen:
            finding.why_not_best = _why_not(finding.best, finding.chosen, ranked)

    def engines(self) -> list[SearchResult]:
        finding, order = self._finding, []
        if self._is_timed and self._problem.direction != "backward":
            with suppress(NotSupportedError):
                order = self._card.engines(self._problem)
        names = [each.name for each in order]
        if not order or (finding.ran and finding.ran.name not in names):
            return [finding.ran] if finding.ran else []
        start = names.index(finding.ran.name) if finding.ran else 0
        results = finding.candidates
        # PyTorch allows TF32 unless it is told not to, which shows in the engines that it passed over.
        if any(each.needs_tf32 for each in order[:start]) and not order[start].needs_tf32:
            names = [each.name for each in order if not each.needs_tf32]
        elif self._problem.dtype == "float32" and not self._options.allow_tf32:
            results = self._card.search(self._problem, replace(self._options, allow_tf32=True)).results
        by_name = {each.name: each for each in results}
        # A stored ranking may lack some, and then nothing is known of what would run after those before.
        tried = (by_name[name] for name in takewhile(by_name.__contains__, names[names.index(order[start].name) :]))
        return [each for each in tried if each.status not in ("unsupported", "nondeterministic", "blocked")]

    def _as_it_ran(self, name: str) -> SearchResult:
        if name.startswith("fixed:") and precision.may_hide_narrow_sums(lower(self._problem)):
            # Our candidate of this name converts to float32 first, so its time would not be that of what ran.
            reason = "it may add partial sums in 16 bits, so pycudnn runs it only in float32"
            return SearchResult(name, "fixed", None, 0, False, "precision", reason)
        return self._result(name)

    def _workspace_cost(self) -> Cost | None:
        limit = self._options.workspace_limit
        too_big = [each for each in self._finding.candidates if each.status == "workspace"]
        names = [each.name for each in too_big if each.workspace_bytes > limit]
        return self._cost(len(names), self._measure_first(names), self._finding.best)

    def _determinism_cost(self) -> Cost | None:
        finding = self._finding
        if self._options.deterministic:
            names = [each.name for each in finding.candidates if each.status == "nondeterministic"]
            fitting = [
                each for each in self._measure_first(names) if each.workspace_bytes <= self._options.workspace_limit
            ]
            return self._cost(len(names), fitting, finding.best)
        if not finding.best or finding.best.deterministic:
            return None
        repeatable = next((self._result(each.name) for each in finding.usable if each.deterministic), None)
        varying = [each for each in finding.usable if not each.deterministic]
        return self._cost(len(varying), varying, repeatable)

    def _measure_first(self, names: list[str]) -> list[SearchResult]:
        return [self._result(name) for name in names[:_MOST_EXCLUDED]]

    @staticmethod
    def _cost(excluded: int, breaking: list[SearchResult], within: SearchResult | None) -> Cost | None:
        if not excluded:
            return None
        timed = [each for each in breaking if each.time_us is not None]
        beyond = min(timed, key=_time_of, default=None)
        gap = _time_of(within) - _time_of(beyond) if within and beyond else math.inf
        return Cost(excluded, len(timed), within, beyond, max(gap, 0.0) if math.isfinite(gap) else None)

    def _result(self, name: str) -> SearchResult:
        """Returns a candidate with its status under the options, timed as carefully as the winner if it can run."""
        if name not in self._measured:
            listed = next((each for each in self._finding.candidates if each.name == name), None)
            result = listed or self._pinned(name, self._options)
            self._measured[name] = result = self._timed_alone(result) if self._is_timed else result
            if listed or (is_usable(result) and self._options.algorithm is None):
                self._enter(result)
        return self._measured[name]

    def _timed_alone(self, result: SearchResult) -> SearchResult:
        is_precise = result.spread_us is not None or (result.time_us or 0) > _SINGLE_RUN_SUFFICES_US
        if is_precise or result.status not in ("ok", "workspace", "nondeterministic", "precision"):
            return result
        unrestricted = replace(self._options, allow_tf32=True, deterministic=False, workspace_limit=INT64_MAX)
        alone = self._pinned(result.name, unrestricted)
        if alone.status == "ok":
            return replace(alone, status=result.status, reason=result.reason)
        return alone if result.status == "ok" or alone.status == "wrong" else result

    def _pinned(self, name: str, options: Options) -> SearchResult:
        results: list[SearchResult] = []
        with suppress(NotSupportedError):
            results = self._card.search(self._problem, replace(options, algorithm=name)).results
        if found := next((each for each in results if each.name == name), None):
            return found
        reason = results[0].reason if results else "it is not offered for this problem here"
        return SearchResult(name, name.partition(":")[0], None, 0, False, "unsupported", reason)

    def _enter(self, result: SearchResult) -> None:
        candidates = self._finding.candidates
        names = [each.name for each in candidates]
        at = names.index(result.name) if result.name in names else len(names)
        candidates[at : at + 1] = [result]
        candidates.sort(key=lambda each: (each.status != "ok", _time_of(each) if each.status == "ok" else 0))
