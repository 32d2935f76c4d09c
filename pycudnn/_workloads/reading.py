"""Tells from its content what kind of file it is, and hands it to that reader."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from itertools import chain
from typing import NamedTuple

from pycudnn import _checks
from pycudnn._dtypes import ITEMSIZE
from pycudnn._workloads import cudnn_log, cudnn_records, json_files, miopen, source, spelling, table
from pycudnn._workloads.source import Block
from pycudnn._workloads.workload import Tally, Workload, printable
from pycudnn.errors import ArgumentError
from pycudnn.problem import LAYOUTS

_HEAD = 1 << 18
_CUDNN_LOG, _TABLE = "cuDNN log", "table"
_UNKNOWN = (
    "it is not a cuDNN log, a PyTorch trace, MIOpenDriver commands, pycudnn's own JSON, "
    f"or a table that names the columns input and weight in its first {table.HEADER_WITHIN_LINES} lines"
)


class _Log(NamedTuple):
    """A kind of file whose lines may stand anywhere among other output."""

    kind: str
    occurs_in: Callable[[str], bool]
    read: Callable[[Iterable[Block], Tally], None]


_LOGS = (
    _Log(_CUDNN_LOG, lambda text: cudnn_records.OPENING in text, cudnn_log.read),
    _Log("MIOpenDriver commands", miopen.occurs_in, miopen.read),
)


def read(name: str, *, dtype: str | None = None, layout: str | None = None) -> Workload:
    """Reads a path, or standard input for "-". Raises ArgumentError for whatever is wrong with the file.

    `dtype` and `layout` are for a table that lacks those columns.
    """
    constants = {}
    if dtype is not None:
        constants["dtype"] = _checks.choice("dtype", spelling.dtype(dtype), ITEMSIZE)
    if layout is not None:
        constants["layout"] = _checks.choice("layout", spelling.layout(layout), LAYOUTS)
    tally = Tally()
    try:
        with closing(source.pieces(name)) as pieces:
            workload = Workload(_read(pieces, constants, tally), tally.items(), tally.notes())
        if not workload.items:
            raise ArgumentError(f"no convolution was found in this {workload.kind}{_why_none(workload)}")
    except ArgumentError as error:
        place = f"line {error.line}: " if isinstance(error, source.CutOffError) else ""
        file = "standard input" if name == "-" else printable(name)
        raise ArgumentError(f"{file}: {place}{printable(str(error), 500)}") from None
    return workload


def _read(pieces: Iterator[str], constants: dict[str, str], tally: Tally) -> str:
    """Fills the tally, and returns the kind of file."""
    head, pieces = source.peek(pieces, _HEAD)
    is_log = any(log.occurs_in(head) for log in _LOGS)
    json_kind = None if is_log else json_files.kind_of(head)
    if not (is_log or json_kind) and (header := table.find_header(head)):
        table.read(source.blocks(pieces), header, constants, tally)
        return _TABLE
    if constants:
        raise ArgumentError(f"it is not a table, so it takes no {' or '.join(constants)}")
    if json_kind:
        json_files.read(json_kind, pieces, tally)
        return json_kind
    if not is_log and ("\0" in head[:16] or head.startswith("PK\3\4")):
        raise ArgumentError("it is a binary file, or UTF-16 without a byte order mark; save it as UTF-8 text")
    if kind := _read_log(source.blocks(pieces), tally):
        return kind
    if json_files.TELLING_KEY.search(head):
        raise ArgumentError("other text stands before the JSON; remove it")
    raise ArgumentError(_UNKNOWN if head.strip() else "it is empty")


def _read_log(blocks: Iterator[Block], tally: Tally) -> str | None:
    for block in blocks:
        for log in _LOGS:
            if log.occurs_in(block.text):
                log.read(_noting_other_logs(chain([block], blocks), log, tally), tally)
                return log.kind
    return None


def _noting_other_logs(blocks: Iterable[Block], chosen: _Log, tally: Tally) -> Iterator[Block]:
    others = [log for log in _LOGS if log is not chosen]
    for block in blocks:
        for log in [log for log in others if log.occurs_in(block.text)]:
            line = next((number for number, text in source.lines([block]) if log.occurs_in(text)), block.line)
            tally.note(line, f"the file also holds {log.kind} lines, which are not counted", vital=True)
            others.remove(log)
        yield block


def _why_none(workload: Workload) -> str:
    if workload.kind == _TABLE:
        return ": no row below the header has shapes"
    if workload.notes:
        return f": {workload.notes[0]}"
    return "; calls are logged only with CUDNN_LOGLEVEL_DBG=3" if workload.kind == _CUDNN_LOG else ""
