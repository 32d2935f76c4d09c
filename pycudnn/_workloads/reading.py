"""This module recognises a file by its content, and hands it to the reader for that kind."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from itertools import chain
from typing import NamedTuple

from pycudnn._core import checks
from pycudnn._core.dtypes import FLOATS
from pycudnn._workloads import (
    cudnn_log,
    cudnn_records,
    frontend,
    json_files,
    miopen,
    parse,
    source,
    table,
    table_header,
    torch_error,
    xla,
)
from pycudnn._workloads.messages import printable
from pycudnn._workloads.source import Block
from pycudnn._workloads.tally import Tally
from pycudnn._workloads.workload import Workload
from pycudnn.errors import ArgumentError
from pycudnn.problem import LAYOUTS

_HEAD = 1 << 18
_CUDNN_LOG, _TABLE = "cuDNN log", "table"
_ALSO = "the file also holds {} lines, which are not counted"
_UNKNOWN = (
    "it is not a cuDNN log, a cudnn-frontend graph, a PyTorch trace or error, XLA's custom calls, "
    "MIOpenDriver commands, pycudnn's own JSON, "
    f"or a table that names the columns input and weight in its first {table_header.WITHIN_LINES} lines"
)


class _Log(NamedTuple):
    """A log is a kind of file whose lines may stand anywhere among other output."""

    kind: str
    occurs_in: Callable[[str], bool]
    read: Callable[[Iterable[Block], Tally], None]


_RECORDINGS = (
    _Log(_CUDNN_LOG, cudnn_records.occurs_in, cudnn_log.read),
    _Log("MIOpenDriver commands", miopen.occurs_in, miopen.read),
)
# A message shows only a few calls, so a recording in the same file is read instead.
_MESSAGES = (
    _Log("PyTorch error", torch_error.occurs_in, torch_error.read),
    _Log("XLA text", xla.occurs_in, xla.read),
    _Log("cudnn-frontend graph", frontend.occurs_in, frontend.read),
)


def read(*names: str, dtype: str | None = None, layout: str | None = None) -> Workload:
    """Reads paths, or standard input for "-", as one workload. Raises ArgumentError for whatever is wrong with them.

    `dtype` and `layout` are for a table that lacks those columns.
    """
    constants = {}
    if dtype is not None:
        constants["dtype"] = checks.choice("dtype", parse.dtype(dtype), FLOATS)
    if layout is not None:
        constants["layout"] = checks.choice("layout", parse.layout(layout), LAYOUTS)
    _check_distinct(names)
    total, kinds, warnings, without = Tally(), [], [], []
    for name in names:
        with _in_file(name), closing(source.pieces(name)) as pieces:
            kind, tally = _read(pieces, constants)
            total.merge(tally)
        if kind and tally.items():
            kinds.append(kind)
            warnings += [f"{_shown(name)}: {warning}" if len(names) > 1 else warning for warning in tally.warnings()]
        else:
            without.append(f"{_shown(name)}: {_why_none(kind, tally.warnings())}")
    if not kinds:
        raise ArgumentError(without[0] if len(names) == 1 else f"none of the files has a convolution; {without[0]}")
    if constants and _TABLE not in kinds:
        subject = f"{_shown(names[0])}: it is not a table, so it" if len(names) == 1 else "no file is a table, so each"
        raise ArgumentError(f"{subject} takes no {' or '.join(constants)}")
    return total.workload(" + ".join(dict.fromkeys(kinds)), warnings + without)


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
    """Puts the file's name ahead of any error."""
    try:
        yield
    except ArgumentError as error:
        place = f"line {error.line}: " if isinstance(error, source.CutOffError) else ""
        raise ArgumentError(f"{_shown(name)}: {place}{printable(str(error), 500)}") from None
    except OSError as error:
        raise ArgumentError(f"{_shown(name)}: {error.strerror or error}") from None


def _read(pieces: Iterator[str], constants: dict[str, str]) -> tuple[str | None, Tally]:
    """Returns the kind of file, which is None for an empty one, and its convolutions."""
    head, pieces = source.peek(pieces, _HEAD)
    if not _first_in(head, _RECORDINGS):
        tally = Tally()
        if kind := json_files.kind_of(head):
            json_files.read(kind, pieces, tally)
            return kind, tally
        header = table_header.find(head, is_whole=len(head) < _HEAD)
        # A line of a traceback may look like a header: "input, weight, bias, ...".
        if header and (header.line == 1 or not _first_in(head, _MESSAGES)):
            table.read(source.blocks(pieces), header, constants, tally)
            return _TABLE, tally
        if "\0" in head[:16] or head.startswith("PK\3\4"):
            raise ArgumentError("it is a binary file; save it as UTF-8 text")
    kind, tally = _read_logs(source.blocks(pieces))
    if kind or not head.strip():
        return kind, tally
    if json_files.KNOWN_KEY.search(head):
        raise ArgumentError("other text stands before the JSON; remove it")
    raise ArgumentError(table_header.why_none(head) or _UNKNOWN)


def _first_in(text: str, logs: Iterable[_Log]) -> _Log | None:
    return next((log for log in logs if log.occurs_in(text)), None)


def _read_logs(blocks: Iterator[Block]) -> tuple[str | None, Tally]:
    """Reads the first recording in the file or, if there is none, the first kind of message."""
    recording: list[Block] = []

    def until_recording() -> Iterator[Block]:
        for block in blocks:
            if _first_in(block.text, _RECORDINGS):
                recording.append(block)
                return
            yield block

    kind, tally = _read_log(until_recording(), _MESSAGES)
    if not recording:
        return kind, tally
    recorded_kind, recorded = _read_log(chain(recording, blocks), _RECORDINGS)
    if tally.items():
        recorded.warn(None, _ALSO.format(kind), important=True)
    return recorded_kind, recorded


def _read_log(blocks: Iterator[Block], logs: Iterable[_Log]) -> tuple[str | None, Tally]:
    tally = Tally()
    previous: list[Block] = []  # A message may start a few lines above the words by which it is recognised.
    for block in blocks:
        if log := _first_in(block.text, logs):
            log.read(_warning_of_other_logs(chain(previous, [block], blocks), log, tally), tally)
            return log.kind, tally
        previous = [block]
    return None, tally


def _warning_of_other_logs(blocks: Iterable[Block], chosen: _Log, tally: Tally) -> Iterator[Block]:
    others = [log for log in (*_RECORDINGS, *_MESSAGES) if log is not chosen]
    for block in blocks:
        for log in [log for log in others if log.occurs_in(block.text)]:
            line = next((number for number, text in source.lines([block]) if log.occurs_in(text)), block.line)
            tally.warn(line, _ALSO.format(log.kind), important=True)
            others.remove(log)
        yield block


def _why_none(kind: str | None, warnings: tuple[str, ...]) -> str:
    if kind is None:
        return "it is empty"
    finding = f"no convolution was found in this {kind}"
    if kind == _TABLE:
        return f"{finding}: no row below the header has shapes"
    if warnings:
        return f"{finding}: {warnings[0]}"
    return f"{finding}; calls are logged only with CUDNN_LOGLEVEL_DBG=3" if kind == _CUDNN_LOG else finding
