"""This module recognises and reads three kinds of JSON: a profiler trace, a list of problems and a search report."""

import re
from collections.abc import Iterable
from typing import Any

from pycudnn._core import checks
from pycudnn._workloads import frontend, json_values, torch_trace
from pycudnn._workloads.fields import problem_from_fields
from pycudnn._workloads.messages import at, printable
from pycudnn._workloads.reports import FORMAT
from pycudnn._workloads.source import TOO_DEEP
from pycudnn._workloads.tally import Tally
from pycudnn._workloads.workload import REPORT
from pycudnn.errors import ArgumentError

TRACE, PROBLEMS = "PyTorch trace", "list of problems"
_SEARCHES = ("searches", "pending")

# Other output may start with a bracket too: "[rank0]: ..." or a line of metrics.
_START = re.compile(r"\s*(\[\s*(\[\s*){0,3}([{\[]|\]\s*$)|\{)")
_KINDS = {"traceEvents": TRACE, "deviceProperties": TRACE, "ph": TRACE, "searches": REPORT, "x_shape": PROBLEMS}
KNOWN_KEY = re.compile(rf'"({"|".join(_KINDS)})"\s*:')


def kind_of(head: str) -> str | None:
    """Returns the kind of JSON that the text starts, or None if it is no known kind."""
    if not (start := _START.match(head)):
        return None
    if key := KNOWN_KEY.search(head):
        return _KINDS[key[1]]
    return PROBLEMS if start[1] != "{" and not frontend.occurs_in(head) else None


def read(kind: str, pieces: Iterable[str], tally: Tally) -> None:
    if kind == TRACE:
        torch_trace.read(pieces, tally)
        return
    for line, value in json_values.documents(pieces) if kind == REPORT else json_values.values(pieces):
        with at(f"line {line}"):
            try:
                (_add_report if kind == REPORT else _add_problem)(value, tally)
            except RecursionError:  # In putting the value into a message.
                raise ArgumentError(TOO_DEEP) from None


def _add_problem(entry: Any, tally: Tally) -> None:
    count = _count(entry.pop("count", 1)) if isinstance(entry, dict) else 1
    tally.add(problem_from_fields(entry), count)


def _add_report(report: Any, tally: Tally) -> None:
    if not isinstance(report, dict) or not all(isinstance(report.get(key, []), list) for key in _SEARCHES):
        raise ArgumentError("a report must be an object with a list of searches")
    if (version := report.get("format", FORMAT)) != FORMAT:
        raise ArgumentError(f"the report has format {version!r}, and this release reads {FORMAT}")
    for key in [key for key in report if key in _SEARCHES]:
        for index, search in enumerate(report[key]):
            with at(f"{key}[{index}]"):
                _add_search(search, tally)


def _add_search(search: Any, tally: Tally) -> None:
    if not isinstance(search, dict) or "problem" not in search:
        raise ArgumentError("a search must be an object with a problem")
    ran, label = search.get("ran_counts", {}), search.get("label", "")
    if not isinstance(ran, dict) or not isinstance(label, str):
        raise ArgumentError("a search's ran_counts must be an object, and its label a string")
    ran = {printable(name): _count(times) for name, times in ran.items()}
    tally.add(problem_from_fields(search["problem"]), _count(search.get("count", 1)), ran, label)


def _count(value: Any) -> int:
    return checks.integer("count", value, low=1)
