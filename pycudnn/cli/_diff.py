"""`pycudnn diff` shows what changed between two saved searches or two cuDNN logs."""

import math
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Annotated, Any

from typer import Argument, Exit, Option

from pycudnn import Problem, SearchResult
from pycudnn._display import units
from pycudnn._display.text import Table, print_table, say
from pycudnn._workloads import describe
from pycudnn.cli import _formatting, _report
from pycudnn.cli._json import JsonFlag, print_json
from pycudnn.cli._saved import SavedReport, SavedSearch, load_pair
from pycudnn.errors import ArgumentError
from pycudnn.problem import arguments_of

EXAMPLE = "pycudnn diff before.json after.json --threshold 5\n\nOr: pycudnn diff before.log after.log"
_FORMAT = 1
# Changes are printed in this order.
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
    is_regression: bool = False

    @property
    def times(self) -> tuple[float | None, float | None]:
        return self.before.time_us if self.before else None, self.after.time_us if self.after else None

    @property
    def ratio(self) -> float | None:
        before_us, after_us = self.times
        return after_us / before_us if before_us and after_us else None


def diff(
    before: Annotated[str, Argument(help="A cuDNN log, or a report of `search --json` or `search --save`.")],
    after: Annotated[str, Argument(help="Another, as from other versions or another card.")],
    threshold: Annotated[float, Option(help="By how many percent a time may grow.")] = 10.0,
    as_json: JsonFlag = False,
) -> None:
    """Say which passes changed engine between two logs, or compare two saved searches. Needs no GPU.

    For searches, it exits with 1 if a pass is slower, newly wrong, unusable or missing.
    """
    if not 0 <= threshold < math.inf:
        raise ArgumentError(f"--threshold {threshold} must be a percentage, 0 or more")
    old, new = load_pair(before, after)
    changes = compare(old, new, 1 + threshold / 100)
    ok = not any(change.is_regression for change in changes)
    summary = {
        "format": _FORMAT,
        "ok": ok,
        "threshold_percent": threshold,
        "before": _setting(old),
        "after": _setting(new),
        "compared": len(old.searches.keys() & new.searches.keys()),
        "notes": list(_warnings(old, new)),
    }
    if as_json:
        print_json(summary | {"changes": [_change_data(change) for change in changes]})
    else:
        _print(summary, changes, old, new)
    raise Exit(0 if ok else 1)


def compare(old: SavedReport, new: SavedReport, factor: float) -> list[Change]:
    """Returns the changes, worst first. Raises ArgumentError if the two cannot be compared."""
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
    # A log has no times, and PyTorch may well stop handing a pass to cuDNN.
    changes = [replace(each, is_regression=each.kind in _REGRESSIONS and not old.is_log) for each in changes]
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


def _warnings(old: SavedReport, new: SavedReport) -> Iterator[str]:
    if old.is_log:
        yield from (f"{each.file}: {warning}" for each in (old, new) for warning in each.warnings)
        if (old.versions, old.device) != (new.versions, new.device):
            yield "On another cuDNN or GPU, an engine may run other kernels under the same number."
    elif not old.timed:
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
        "regression": change.is_regression,
        "problem": arguments_of(change.problem),
        "role": change.role,
        **{name: _report.result_data(result) for name, result in sides.items()},
        "ratio": change.ratio,
        "detail": change.detail,
    }


def _print(summary: dict[str, Any], changes: list[Change], old: SavedReport, new: SavedReport) -> None:
    for side, each in (("before", old), ("after", new)):
        cudnn = f"cuDNN {each.versions.get('cudnn') or 'of an unknown version'}"
        recorded = ", ".join(filter(None, (each.device, cudnn)))
        say(f"{side:<6}  {each.file}: {recorded if each.is_log else _formatting.setting(each.device, each.versions)}")
    for warning in summary["notes"]:
        say(warning, "yellow")
    if changes:
        say()
        table = Table(("before", "after", "ratio", "change", "of", "pass", "candidate"), list(map(_row, changes)), 3)
        print_table(table.without_empty_columns(), ("red" if each.is_regression else None for each in changes))
    say()
    compared = units.counted(summary["compared"], "pass", "passes")
    if not old.is_log:
        regressed = len({change.problem for change in changes if change.is_regression}) or "none"
        say(f"{compared} in both; {regressed} regressed, at a threshold of {summary['threshold_percent']:g}%.", "bold")
    elif changed := sum(change.kind == "changed" for change in changes):
        say(f"{compared} in both; {changed} changed engine. To time what runs now against the rest:", "bold")
        say(shlex.join(["pycudnn", "search", new.file]), "cyan")
    else:
        say(f"{compared} in both; none changed engine.", "bold")


def _row(change: Change) -> tuple[str, ...]:
    before_us, after_us = change.times
    names = " -> ".join(dict.fromkeys(result.name for result in (change.before, change.after) if result))
    return (
        units.duration(before_us),
        units.duration(after_us),
        units.ratio(after_us, before_us),
        change.kind.replace("_", " "),
        change.role or "",
        describe(change.problem),
        ": ".join(filter(None, (names, " ".join(change.detail.split())))),
    )
