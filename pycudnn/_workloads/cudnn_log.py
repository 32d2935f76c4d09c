"""A cuDNN API log: which of its calls were executions."""

import hashlib
import re
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

from pycudnn._cache import Cache
from pycudnn._workloads import cudnn_records
from pycudnn._workloads.cudnn_calls import BACKEND_CALL, FIXED_CALLS, Call, backend_call, fixed_call
from pycudnn._workloads.cudnn_records import Fragment, Record
from pycudnn._workloads.source import Block
from pycudnn._workloads.workload import MOST_PROBLEMS, Tally, printable
from pycudnn.errors import ArgumentError

_LAUNCH = "cudnnBackendExecuteInternal"
_STATUS = re.compile(r"i! +status: type=cudnnStatus_t; val=(\w+)")
_COMPLAINT = re.compile(r"(?:Error|Warning): (CUDNN_STATUS_(?!SUCCESS).{1,200})")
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
    unsettled: deque[_Attempt] = deque()
    latest: dict[str, _Attempt] = {}
    # A training run repeats its calls, and parsing one costs far more than finding it.
    parsed: Cache[Call] = Cache(MOST_PROBLEMS)
    for record in cudnn_records.records(text):
        if isinstance(record, Fragment):
            tally.note(record.line, record.cause, vital=True)
        elif _is_call(record):
            tally.add_platform(record.version, cudnn_records.gpu(record))
            arguments = cudnn_records.arguments(record)
            key = record.function, hashlib.sha256(arguments.encode()).digest()
            call = parsed.get_or_build(key, partial(_call, record.function, arguments))
            latest[record.thread] = _Attempt(record.line, record.function, record.thread, call)
            unsettled.append(latest[record.thread])
            if len(unsettled) > _MOST_UNSETTLED:
                _settle(oldest := unsettled.popleft(), tally)
                if latest[oldest.thread] is oldest:
                    del latest[oldest.thread]
        elif record.function == "cudnnConvolutionBackwardBias":
            tally.note(record.line, "a bias gradient is not counted")
        elif record.thread in latest:
            _judge(latest[record.thread], record)
    for attempt in unsettled:
        _settle(attempt, tally)
    if tried := sum(len(item.ran) > 1 for item in tally.items()):
        tally.note(
            None,
            f"more than one algorithm ran for {tried:,} of the problems, as in a benchmark; counts include the trials",
            vital=True,
        )


def _is_call(record: Record) -> bool:
    """A call is logged with its arguments, and may be logged again with only its status."""
    is_known = record.function == BACKEND_CALL or record.function in FIXED_CALLS
    return is_known and record.severity == "I" and not _STATUS.search(record.body)


def _call(function: str, arguments: str) -> Call:
    try:
        record = cudnn_records.parse(arguments)
        return backend_call(record) if function == BACKEND_CALL else fixed_call(function, record)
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
    problems, algorithm, notes = attempt.call
    for problem in problems:
        tally.add(problem, ran={algorithm: 1} if algorithm else None)
    for note in notes:
        tally.note(attempt.line, note)
