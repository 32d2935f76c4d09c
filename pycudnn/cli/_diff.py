"""`pycudnn diff`: what changed between two saved searches."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any

from typer import Argument, Exit, Option

from pycudnn import Problem, SearchResult
from pycudnn._workloads import describe
from pycudnn.cli import _report, _wording
from pycudnn.cli._saved import SavedReport, SavedSearch, load
from pycudnn.cli._terminal import JsonFlag, Table, print_json, print_table, say
from pycudnn.errors import ArgumentError
from pycudnn.problem import arguments_of

EXAMPLE = "pycudnn diff before.json after.json --threshold 5"
_FORMAT = 1
# In the order of printing.
_REGRESSIONS = ("newly_wrong", "unusable", "missing", "slower")
_KINDS = (*_REGRESSIONS, "faster", "changed", "added")


@dataclass(frozen=True)
class Change:
    kind: str
    problem: Problem
    # "best", "heuristic" or "ran"; None where the change is the whole pass's or another candidate's.
    role: str | None = None
    before: SearchResult | None = None
    after: SearchResult | None = None
    detail: str = ""

    @property
    def times(self) -> tuple[float | None, float | None]:
        return self.before.time_us if self.before else None, self.after.time_us if self.after else None

    @property
    def ratio(self) -> float | None:
        before_us, after_us = self.times
        return after_us / before_us if before_us and after_us else None


def diff(
    before: Annotated[str, Argument(help="A report of `search --json` or `search --save`.")],
    after: Annotated[str, Argument(help="Another, as from other versions or another card.")],
    threshold: Annotated[float, Option(help="By how many percent a time may grow.")] = 10.0,
    as_json: JsonFlag = False,
) -> None:
    """Compare two saved searches. Exits with 1 if a pass is slower, newly wrong, unusable or missing."""
    if not 0 <= threshold < math.inf:
        raise ArgumentError(f"--threshold {threshold} must be a percentage, 0 or more")
    old, new = load(before), load(after)
    changes = compare(old, new, 1 + threshold / 100)
    ok = not any(change.kind in _REGRESSIONS for change in changes)
    summary = {
        "format": _FORMAT,
        "ok": ok,
        "threshold_percent": threshold,
        "before": _setting(old),
        "after": _setting(new),
        "compared": len(old.searches.keys() & new.searches.keys()),
        "notes": list(_notes(old, new)),
    }
    if as_json:
        print_json(summary | {"changes": [_change_data(change) for change in changes]})
    else:
        _print(summary, changes)
    raise Exit(0 if ok else 1)


def compare(old: SavedReport, new: SavedReport, factor: float) -> list[Change]:
    """The worst first. Raises where a verdict would mean nothing."""
    if old.timed != new.timed:
        untimed, timed = (new, old) if old.timed else (old, new)
        raise ArgumentError(f"{untimed.file!r} was made without a GPU and has no times to compare with {timed.file!r}")
    if old.searches.keys().isdisjoint(new.searches):
        raise ArgumentError(f"{old.file!r} and {new.file!r} have no problem in common")
    changes = [Change("added", problem) for problem in new.searches if problem not in old.searches]
    for problem, search in old.searches.items():
        if problem in new.searches:
            changes += _changes(problem, search, new.searches[problem], factor)
        else:
            changes.append(Change("missing", problem))
    return sorted(changes, key=lambda change: (_KINDS.index(change.kind), -abs(math.log(change.ratio or 1))))


def _changes(problem: Problem, old: SavedSearch, new: SavedSearch, factor: float) -> Iterator[Change]:
    earlier = {result.name: result for result in (*old.roles.values(), *old.candidates)}
    for name, result in {result.name: result for result in (*new.roles.values(), *new.candidates)}.items():
        if result.status == "wrong" and (name not in earlier or earlier[name].status != "wrong"):
            yield Change("newly_wrong", problem, None, earlier.get(name), result, result.reason)
    best, best_now = old.roles.get("best"), new.roles.get("best")
    if (new.failure and not old.failure) or (best and not best_now):
        yield Change("unusable", problem, None, best, None, new.failure or "no candidate applies")
    elif best and best_now and best.time_us and not best_now.time_us:
        yield Change("unusable", problem, None, best, best_now, "no candidate has a time")
    for role in filter(new.roles.__contains__, old.roles):
        before, after = old.roles[role], new.roles[role]
        ratio = after.time_us / before.time_us if before.time_us and after.time_us else 1.0
        if not 1 / factor <= ratio <= factor:
            yield Change("slower" if ratio > 1 else "faster", problem, role, before, after)
        elif before.name != after.name:
            yield Change("changed", problem, role, before, after)


def _notes(old: SavedReport, new: SavedReport) -> Iterator[str]:
    if not old.timed:
        yield "Neither report was timed, so only the choices are compared."
    for name in filter(new.options.__contains__, old.options):
        if old.options[name] != new.options[name]:
            yield f"The option {name} was {old.options[name]} and is {new.options[name]}."
    if old.timed and not new.options.get("verify"):
        yield "The later search ran without --verify, so most wrong candidates would go unnoticed."


def _setting(report: SavedReport) -> dict[str, Any]:
    return {name: getattr(report, name) for name in ("file", "device", "timed", "versions", "options")}


def _change_data(change: Change) -> dict[str, Any]:
    sides = {"before": change.before, "after": change.after}
    return {
        "kind": change.kind,
        "regression": change.kind in _REGRESSIONS,
        "problem": arguments_of(change.problem),
        "role": change.role,
        **{name: _report.result_data(result) for name, result in sides.items()},
        "ratio": change.ratio,
        "detail": change.detail,
    }


def _print(summary: dict[str, Any], changes: list[Change]) -> None:
    for side in ("before", "after"):
        setting = summary[side]
        say(f"{side:<6}  {setting['file']}: {_wording.setting(setting['device'], setting['versions'])}")
    for note in summary["notes"]:
        say(note, "yellow")
    if changes:
        say()
        table = Table(("before", "after", "ratio", "change", "of", "pass", "candidate"), list(map(_row, changes)), 3)
        print_table(table.without_empty_columns(), ("red" if each.kind in _REGRESSIONS else None for each in changes))
    regressed = len({change.problem for change in changes if change.kind in _REGRESSIONS})
    verdict = f"{regressed} regressed" if regressed else "none regressed"
    say()
    compared = _wording.counted(summary["compared"], "pass", "passes")
    say(f"{compared} in both; {verdict}, at a threshold of {summary['threshold_percent']:g}%.", "bold")


def _row(change: Change) -> tuple[str, ...]:
    before_us, after_us = change.times
    names = " -> ".join(dict.fromkeys(result.name for result in (change.before, change.after) if result))
    return (
        _wording.duration(before_us),
        _wording.duration(after_us),
        _wording.ratio(after_us, before_us),
        change.kind.replace("_", " "),
        change.role or "",
        describe(change.problem),
        ": ".join(filter(None, (names, " ".join(change.detail.split())))),
    )
