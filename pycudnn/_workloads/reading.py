"""Tells from its content what kind of file it is, and hands it to that reader."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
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


def read(*names: str, dtype: str | None = None, layout: str | None = None) -> Workload:
    """Reads paths, or standard input for "-", as one workload. Raises ArgumentError for whatever is wrong with them.

    `dtype` and `layout` are for a table that lacks those columns.
    """
    constants = {}
    if dtype is not None:
        constants["dtype"] = _checks.choice("dtype", spelling.dtype(dtype), ITEMSIZE)
    if layout is not None:
        constants["layout"] = _checks.choice("layout", spelling.layout(layout), LAYOUTS)
    _check_distinct(names)
    total, kinds, notes, without = Tally(), [], [], []
    for name in names:
        tally = Tally()
        with _in_file(name), closing(source.pieces(name)) as pieces:
            kind = _read(pieces, constants, tally)
            total.merge(tally)
        if kind and tally.items():
            kinds.append(kind)
            notes += [f"{_shown(name)}: {note}" if len(names) > 1 else note for note in tally.notes()]
        else:
            without.append(f"{_shown(name)}: {_why_none(kind, tally.notes())}")
    if not kinds:
        raise ArgumentError(without[0] if len(names) == 1 else f"none of the files has a convolution; {without[0]}")
    if constants and _TABLE not in kinds:
        subject = f"{_shown(names[0])}: it is not a table, so it" if len(names) == 1 else "no file is a table, so each"
        raise ArgumentError(f"{subject} takes no {' or '.join(constants)}")
    return total.workload(" + ".join(dict.fromkeys(kinds)), notes + without)


def _check_distinct(names: tuple[str, ...]) -> None:
    if not names:
        raise ArgumentError("no file is named")
    seen = set()
    for name in names:
        with _in_file(name):
            if (identity := source.identity(name)) in seen:
                raise ArgumentError("it is named twice, which would double its counts")
        seen.add(identity)


def _shown(name: str) -> str:
    return "standard input" if name == "-" else printable(name)


@contextmanager
def _in_file(name: str) -> Iterator[None]:
    try:
        yield
    except ArgumentError as error:
        place = f"line {error.line}: " if isinstance(error, source.CutOffError) else ""
        raise ArgumentError(f"{_shown(name)}: {place}{printable(str(error), 500)}") from None
    except OSError as error:
        raise ArgumentError(f"{_shown(name)}: {error.strerror or error}") from None


def _read(pieces: Iterator[str], constants: dict[str, str], tally: Tally) -> str | None:
    """Fills the tally, and returns the kind of file, or None for an empty one."""
    head, pieces = source.peek(pieces, _HEAD)
    is_log = any(log.occurs_in(head) for log in _LOGS)
    if not is_log and (json_kind := json_files.kind_of(head)):
        json_files.read(json_kind, pieces, tally)
        return json_kind
    if not is_log and (header := table.find_header(head)):
        table.read(source.blocks(pieces), header, constants, tally)
        return _TABLE
    if not is_log and ("\0" in head[:16] or head.startswith("PK\3\4")):
        raise ArgumentError("it is a binary file, or UTF-16 without a byte order mark; save it as UTF-8 text")
    if (kind := _read_log(source.blocks(pieces), tally)) or not head.strip():
        return kind
    if json_files.TELLING_KEY.search(head):
        raise ArgumentError("other text stands before the JSON; remove it")
    raise ArgumentError(_UNKNOWN)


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


def _why_none(kind: str | None, notes: tuple[str, ...]) -> str:
    if kind is None:
        return "it is empty"
    finding = f"no convolution was found in this {kind}"
    if kind == _TABLE:
        return f"{finding}: no row below the header has shapes"
    if notes:
        return f"{finding}: {notes[0]}"
    return f"{finding}; calls are logged only with CUDNN_LOGLEVEL_DBG=3" if kind == _CUDNN_LOG else finding
