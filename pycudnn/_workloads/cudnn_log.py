"""This module reads a cuDNN API log, and counts the calls that cuDNN executed."""

import hashlib
import re
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial

from pycudnn._core.cache import Cache
from pycudnn._workloads import cudnn_arguments, cudnn_calls, cudnn_records
from pycudnn._workloads.cudnn_calls import BACKEND_CALL, Call
from pycudnn._workloads.cudnn_records import UNNAMED, Fragment, Record
from pycudnn._workloads.messages import printable
from pycudnn._workloads.source import Block
from pycudnn._workloads.tally import MOST_PROBLEMS, Tally
from pycudnn.errors import ArgumentError
from pycudnn.problem import Problem

_LAUNCH = "cudnnBackendExecuteInternal"
_STATUS = re.compile(r"status: type=cudnnStatus_t; val=(\w+)")
_ERROR = re.compile(r"(?:Error|Warning): (CUDNN_STATUS_(?!SUCCESS)[^\0\n]{1,200})")
_GPU = re.compile(r'deviceName: type=string; val="([^"\n]{1,80})"')
# Since cuDNN 9 the minor version has two digits: 8902 is 8.9.2, and 91900 is 9.19.0.
_VERSION = re.compile(r"([1-9])([0-9])([0-9]{2})\b|([1-9][0-9]?)([0-9]{2})([0-9]{2})\b")
# A call's status follows it on its own thread. This many calls of other threads may come between.
_MOST_PENDING = 1024


@dataclass
class _LoggedCall:
    line: int
    function: str
    thread: str
    call: Call
    launched: bool = False
    refusal: str | None = None


def read(text: Iterable[Block], tally: Tally) -> None:
    searches: dict[Problem, _LoggedCall] = {}
    for logged in _logged_calls(text, tally):
        if logged.call.is_search:
            tally.mention(problem := logged.call.problems[0])
            searches.setdefault(problem, logged)
        else:
            _count(logged, tally)
    for problem in tally.only_mentioned():
        search = searches[problem]
        for warning in (*search.call.warnings, "a problem was searched but not run, and is listed with one call"):
            tally.warn(search.line, warning)
    if tried := sum(len(item.ran) > 1 for item in tally.items()):
        tally.warn(
            None,
            f"more than one algorithm ran for {tried:,} of the problems, as in a benchmark; counts include the trials",
            important=True,
        )


def _logged_calls(text: Iterable[Block], tally: Tally) -> Iterator[_LoggedCall]:
    """Yields the calls in order, each with the status that cuDNN gave it."""
    pending: deque[_LoggedCall] = deque()
    latest: dict[str, _LoggedCall] = {}
    # A training run repeats its calls, and parsing one costs far more than finding it.
    parsed: Cache[Call] = Cache(MOST_PROBLEMS)
    for record in cudnn_records.records(text):
        if isinstance(record, Fragment):
            tally.warn(record.line, record.cause, important=True)
        elif _is_call(record):
            if logged := _logged_call(record, parsed, tally):
                latest[record.thread] = logged
                pending.append(logged)
            if len(pending) > _MOST_PENDING:
                yield (oldest := pending.popleft())
                if latest[oldest.thread] is oldest:
                    del latest[oldest.thread]
        else:
            if record.truncation and record.severity == "I":
                tally.warn(record.line, record.truncation, important=True)
            if record.function == "cudnnConvolutionBackwardBias":
                tally.warn(record.line, "a bias gradient is not counted")
            elif record.thread in latest:
                _update_status(latest[record.thread], record)
    yield from pending


def _is_call(record: Record) -> bool:
    """Says whether a record holds a call's arguments. A call may be logged a second time with only its status."""
    is_known = record.function in cudnn_calls.FUNCTIONS and record.severity == "I"
    return record.function == UNNAMED or (is_known and not _STATUS.search(record.body))


def _logged_call(record: Record, parsed: Cache[Call], tally: Tally) -> _LoggedCall | None:
    arguments, function = cudnn_arguments.lines_in(record.body), record.function
    key = function, hashlib.sha256(arguments.encode()).digest()
    call = parsed.get_or_build(key, partial(_call, function, arguments))
    if record.truncation and not call.problems:
        for warning in call.warnings if function != UNNAMED else ():
            tally.warn(record.line, warning)
        tally.warn(record.line, record.truncation, important=True)
        return None
    if record.truncation:
        tally.warn(record.line, "a record lacks its first or last lines, but shows a whole call, which is counted")
    gpu = _GPU.search(arguments)
    tally.add_platform(_version(record.version), printable(gpu[1]) if gpu else None)
    return _LoggedCall(record.line, function, record.thread, call)


def _version(logged: str) -> str | None:
    digits = _VERSION.match(logged)
    return ".".join(str(int(part)) for part in digits.groups() if part) if digits else None


def _call(function: str, arguments: str) -> Call:
    try:
        record = cudnn_arguments.parse(arguments)
        return cudnn_calls.call_of(cudnn_calls.function_of(record) if function == UNNAMED else function, record)
    except ArgumentError as error:
        return Call(warnings=(printable(f"a call of {function} is not counted: {error}"),))


def _update_status(logged: _LoggedCall, record: Record) -> None:
    if record.function == _LAUNCH:
        logged.launched = True
    elif record.function == logged.function and not logged.refusal:
        logged.refusal = _refusal(record, logged.launched)


def _refusal(record: Record, launched: bool) -> str | None:
    """Returns the status with which cuDNN refused a call, or None if the record shows no refusal."""
    if record.severity == "I":
        status = _STATUS.search(record.body)
        return status[1] if status and status[1] != "CUDNN_STATUS_SUCCESS" else None
    # "Not supported" is logged as a mere warning. But so are the engines that a successful call passed over.
    if record.severity == "W" and (launched or record.function == BACKEND_CALL):
        return None
    error = _ERROR.search(record.body)
    return error[1].strip() if error else None


def _count(logged: _LoggedCall, tally: Tally) -> None:
    if logged.refusal:
        tally.warn(logged.line, f"cuDNN refused {logged.function}, so it is not counted: {logged.refusal}")
        return
    problems, algorithm, warnings, _ = logged.call
    for problem in problems:
        tally.add(problem, ran={algorithm: 1} if algorithm else None)
    for warning in warnings:
        tally.warn(logged.line, warning)
