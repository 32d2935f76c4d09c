"""Everything that the command finds out about one problem."""

import math
from dataclasses import dataclass, field, replace

from pycudnn import Options, SearchResult
from pycudnn._checks import INT64_MAX
from pycudnn._families.cudnn import precision
from pycudnn._search.result import handicapped_us
from pycudnn._task import lower
from pycudnn._workloads import Item
from pycudnn.cli._card import Card
from pycudnn.errors import Error

# Of the candidates that a rule excludes, so many are timed, in the heuristic order.
_MOST_EXCLUDED = 4
# Above this, a single run is as good as a series.
_SINGLE_RUN_SUFFICES_US = 2000.0


@dataclass(frozen=True)
class Cost:
    """The best candidate that keeps a rule against the fastest timed one that breaks it."""

    excluded: int
    timed: int
    within: SearchResult | None
    beyond: SearchResult | None
    cost_us: float | None


@dataclass
class Finding:
    item: Item
    candidates: list[SearchResult] = field(default_factory=list)
    # The search's own winner, which is what a store keeps. The best may be a narrow lead, or one timed on its own.
    chosen: str | None = None
    heuristic: SearchResult | None = None
    ran: SearchResult | None = None
    copy_us: float | None = None
    workspace_cost: Cost | None = None
    determinism_cost: Cost | None = None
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
        """What the best is measured against: what ran, if the file shows that."""
        return self.ran if self.item.ran else self.heuristic

    @property
    def baseline_us(self) -> float | None:
        return self.baseline.time_us if self.baseline else None

    @property
    def saving_us(self) -> float | None:
        """Over all calls. Negative where what ran is faster than anything that the options allow."""
        if self.baseline_us is None or self.best_us is None:
            return None
        return self.item.count * (self.baseline_us - self.best_us)


def is_usable(result: SearchResult) -> bool:
    return result.status == "ok"


def investigate(item: Item, options: Options, card: Card) -> Finding:
    """If a step fails, the finding says so and keeps what the steps before it found."""
    finding = Finding(item)
    try:
        _Inquiry(finding, options, card).complete()
    except Exception as error:  # Even a bug of ours must not cost the results of a long run.
        finding.failure = str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"
    return finding


def _time_of(result: SearchResult) -> float:
    return math.inf if result.time_us is None else result.time_us


class _Inquiry:
    def __init__(self, finding: Finding, options: Options, card: Card) -> None:
        self._finding, self._options, self._card = finding, options, card
        self._problem = finding.item.problem
        self._is_timed = card.timed and self._problem.x_shape[0] > 0
        self._measured: dict[str, SearchResult] = {}

    def complete(self) -> None:
        finding = self._finding
        finding.candidates = self._card.search(self._problem, self._options)
        if finding.best:
            finding.chosen = min(finding.usable, key=handicapped_us).name
            finding.heuristic = self._result(self._card.heuristic_pick(self._problem, self._options) or finding.chosen)
        if finding.item.ran:
            # A framework's own trials come first; the last one used is what it settled on.
            finding.ran = self._as_it_ran(list(finding.item.ran)[-1])
        if self._is_timed:
            finding.copy_us = self._card.copy_us(self._problem)
            finding.workspace_cost = self._workspace_cost()
            finding.determinism_cost = self._determinism_cost()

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
        """A candidate with its status under the options, timed as carefully as the winner if it can run at all."""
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
        unruled = replace(self._options, allow_tf32=True, deterministic=False, workspace_limit=INT64_MAX)
        alone = self._pinned(result.name, unruled)
        if alone.status == "ok":
            return replace(alone, status=result.status, reason=result.reason)
        return alone if result.status == "ok" or alone.status == "wrong" else result

    def _pinned(self, name: str, options: Options) -> SearchResult:
        results = self._card.search(self._problem, replace(options, algorithm=name))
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
