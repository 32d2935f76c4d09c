"""A cuDNN API log: which of its calls were executions, and which were searches."""

import hashlib
import re
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial

from pycudnn._cache import Cache
from pycudnn._workloads import cudnn_arguments, cudnn_calls, cudnn_records
from pycudnn._workloads.cudnn_calls import BACKEND_CALL, Call
from pycudnn._workloads.cudnn_records import UNNAMED, Fragment, Record
from pycudnn._workloads.source import Block
from pycudnn._workloads.workload import MOST_PROBLEMS, Tally, printable
from pycudnn.errors import ArgumentError
from pycudnn.problem import Problem

_LAUNCH = "cudnnBackendExecuteInternal"
_STATUS = re.compile(r"status: type=cudnnStatus_t; val=(\w+)")
_COMPLAINT = re.compile(r"(?:Error|Warning): (CUDNN_STATUS_(?!SUCCESS)[^\0\n]{1,200})")
_GPU = re.compile(r'deviceName: type=string; val="([^"\n]{1,80})"')
# Since cuDNN 9 the minor version has two digits: 8902 is 8.9.2, and 91900 is 9.19.0.
_VERSION = re.compile(r"([1-9])([0-9])([0-9]{2})\b|([1-9][0-9]?)([0-9]{2})([0-9]{2})\b")
# A call's verdict follows it on its own thread. This many calls of other threads may come between.
_MOST_UNSETTLED = 1024


@dataclass
class _Attempt:
    line: int
    function: str
    thread: str
    call: Call
    launched: bool = False
    refusal: str | None = None


def read(text: Iterable[Block], tally: Tally) -> None:
    searches: dict[Problem, _Attempt] = {}
    for attempt in _attempts(text, tally):
        if attempt.call.is_search:
            tally.mention(problem := attempt.call.problems[0])
            searches.setdefault(problem, attempt)
        else:
            _settle(attempt, tally)
    for problem in tally.only_mentioned():
        search = searches[problem]
        for note in (*search.call.notes, "a problem was searched but not run, and is listed with one call"):
            tally.note(search.line, note)
    if tried := sum(len(item.ran) > 1 for item in tally.items()):
        tally.note(
            None,
            f"more than one algorithm ran for {tried:,} of the problems, as in a benchmark; counts include the trials",
            vital=True,
        )


def _attempts(text: Iterable[Block], tally: Tally) -> Iterator[_Attempt]:
    """The calls in order, each with cuDNN's verdict on it."""
    unsettled: deque[_Attempt] = deque()
    latest: dict[str, _Attempt] = {}
    # A training run repeats its calls, and parsing one costs far more than finding it.
    parsed: Cache[Call] = Cache(MOST_PROBLEMS)
    for record in cudnn_records.records(text):
        if isinstance(record, Fragment):
            tally.note(record.line, record.cause, vital=True)
        elif _is_call(record):
            if attempt := _attempt(record, parsed, tally):
                latest[record.thread] = attempt
                unsettled.append(attempt)
            if len(unsettled) > _MOST_UNSETTLED:
                yield (oldest := unsettled.popleft())
                if latest[oldest.thread] is oldest:
                    del latest[oldest.thread]
        else:
            if record.loss and record.severity == "I":
                tally.note(record.line, record.loss, vital=True)
            if record.function == "cudnnConvolutionBackwardBias":
                tally.note(record.line, "a bias gradient is not counted")
            elif record.thread in latest:
                _judge(latest[record.thread], record)
    yield from unsettled


def _is_call(record: Record) -> bool:
    """A call is logged with its arguments, and may be logged again with only its status."""
    is_known = record.function in cudnn_calls.FUNCTIONS and record.severity == "I"
    return record.function == UNNAMED or (is_known and not _STATUS.search(record.body))


def _attempt(record: Record, parsed: Cache[Call], tally: Tally) -> _Attempt | None:
    arguments, function = cudnn_arguments.lines_in(record.body), record.function
    key = function, hashlib.sha256(arguments.encode()).digest()
    call = parsed.get_or_build(key, partial(_call, function, arguments))
    if record.loss and not call.problems:
        for note in call.notes if function != UNNAMED else ():
            tally.note(record.line, note)
        tally.note(record.line, record.loss, vital=True)
        return None
    if record.loss:
        tally.note(record.line, "a record lacks its first or last lines, but shows a whole call, which is counted")
    gpu = _GPU.search(arguments)
    tally.add_platform(_version(record.version), printable(gpu[1]) if gpu else None)
    return _Attempt(record.line, function, record.thread, call)


def _version(logged: str) -> str | None:
    digits = _VERSION.match(logged)
    return ".".join(str(int(part)) for part in digits.groups() if part) if digits else None


def _call(function: str, arguments: str) -> Call:
    try:
        record = cudnn_arguments.parse(arguments)
        return cudnn_calls.call_of(cudnn_calls.function_of(record) if function == UNNAMED else function, record)
    except ArgumentError as error:
        return Call(notes=(printable(f"a call of {function} is not counted: {error}"),))


def _judge(attempt: _Attempt, record: Record) -> None:
    if record.function == _LAUNCH:
        attempt.launched = True
    elif record.function == attempt.function and not attempt.refusal:
        attempt.refusal = _refusal(record, attempt.launched)


def _refusal(record: Record, launched: bool) -> str | None:
    if record.severity == "I":
        status = _STATUS.search(record.body)
        return status[1] if status and status[1] != "CUDNN_STATUS_SUCCESS" else None
    # "Not supported" is logged as a mere warning. But so are the engines that a successful call passed over.
    if record.severity == "W" and (launched or record.function == BACKEND_CALL):
        return None
    complaint = _COMPLAINT.search(record.body)
    return complaint[1].strip() if complaint else None


def _settle(attempt: _Attempt, tally: Tally) -> None:
    if attempt.refusal:
        tally.note(attempt.line, f"cuDNN refused {attempt.function}, so it is not counted: {attempt.refusal}")
        return
    problems, algorithm, notes, _ = attempt.call
    for problem in problems:
        tally.add(problem, ran={algorithm: 1} if algorithm else None)
    for note in notes:
        tally.note(attempt.line, note)
