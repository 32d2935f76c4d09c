"""The kinds of JSON: a profiler trace, a list of problems, and a saved search report."""

import re
from collections.abc import Iterable
from typing import Any

from pycudnn import _checks
from pycudnn._workloads.fields import FIELDS, problem_from_fields
from pycudnn._workloads.json_stream import JsonStream
from pycudnn._workloads.source import CutOffError
from pycudnn._workloads.torch_trace import Trace
from pycudnn._workloads.workload import REPORT, Tally, printable
from pycudnn.errors import ArgumentError, ArgumentTypeError

TRACE, PROBLEMS = "PyTorch trace", "list of problems"
_REPORT_FORMAT = 1

# Other output may start with a bracket too: "[rank0]: ..." or a line of metrics.
_START = re.compile(r"\s*(\[\s*(\[\s*){0,3}([{\[]|\]\s*$)|\{)")
_KINDS = {"traceEvents": TRACE, "deviceProperties": TRACE, "ph": TRACE, "searches": REPORT, "x_shape": PROBLEMS}
TELLING_KEY = re.compile(rf'"({"|".join(_KINDS)})"\s*:')


def kind_of(head: str) -> str | None:
    """None if the text is not JSON of a known kind."""
    if not (start := _START.match(head)):
        return None
    if key := TELLING_KEY.search(head):
        return _KINDS[key[1]]
    return PROBLEMS if start[1] != "{" else None


def read(kind: str, pieces: Iterable[str], tally: Tally) -> None:
    stream = JsonStream(pieces)
    reader = {TRACE: _read_trace, PROBLEMS: _read_problems, REPORT: _read_report}[kind]
    try:
        while stream.peek():  # Files may have been joined, and jq writes one value to a line.
            reader(stream, tally)
    except CutOffError as error:
        if kind != TRACE:
            raise
        tally.note(error.line, f"{error}; the events before that are counted", vital=True)
    except (ArgumentError, ArgumentTypeError) as error:
        raise ArgumentError(f"line {stream.line}: {error}") from None


def _read_trace(stream: JsonStream, tally: Tally) -> None:
    trace = Trace(tally)
    for key in stream.members() if stream.peek() == "{" else ["traceEvents"]:
        if key == "traceEvents":
            for _ in stream.elements():
                trace.add(stream.value(recorded=True), stream.line)
        elif key in FIELDS or key == "searches":
            raise ArgumentError("a trace is mixed with another kind of JSON")
        else:
            stream.skip()


def _read_problems(stream: JsonStream, tally: Tally) -> None:
    for _ in stream.elements() if stream.peek() == "[" else [None]:
        entry = stream.value()
        count = _count(entry.pop("count", 1)) if isinstance(entry, dict) else 1
        tally.add(problem_from_fields(entry), count)


def _read_report(stream: JsonStream, tally: Tally) -> None:
    for key in stream.members():
        if key in ("searches", "pending"):
            for _ in stream.elements():
                _add_search(stream.value(), tally)
        elif key != "format":
            stream.skip()
        elif (version := stream.value()) != _REPORT_FORMAT:
            raise ArgumentError(f"the report has format {version!r}, and this release reads {_REPORT_FORMAT}")


def _add_search(search: Any, tally: Tally) -> None:
    if not isinstance(search, dict) or "problem" not in search:
        raise ArgumentError("a search must be an object with a problem")
    ran, label = search.get("ran_counts", {}), search.get("label", "")
    if not isinstance(ran, dict) or not isinstance(label, str):
        raise ArgumentError("a search's ran_counts must be an object, and its label a string")
    ran = {printable(name): _count(times) for name, times in ran.items()}
    tally.add(problem_from_fields(search["problem"]), _count(search.get("count", 1)), ran, label)


def _count(value: Any) -> int:
    return _checks.integer("count", value, low=1)
