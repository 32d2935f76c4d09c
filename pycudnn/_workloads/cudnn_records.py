"""This module finds the records of cuDNN's API log among other output and behind any prefix."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from pycudnn._workloads import source
from pycudnn._workloads.source import Block, CutOffError

LONGEST_RECORD = 1 << 20
UNNAMED = "cudnnUnnamed"

# Every pattern starts with plain text, which `re` finds fast, and none is anchored: launchers prefix each line.
_OPENING = "CuDNN (v"
_ANY_HEADER = re.compile(r"CuDNN \(v[^)\n]{1,40}\) function ")
_HEADER = re.compile(
    r"CuDNN \(v([^)\n]{1,40})\) function (cudnn(?:BackendExecute|(?:Find|Get)?Convolution|Unnamed)\w*)\(\) called:"
)
_FOOTER = re.compile(r"Process=(\w+; Thread=\w+);")
_INNER_LINE = re.compile(r": type=(?:cudnn|CUDNN_|int;)|Process=\w+; Thread=")
_BEGINS_LATE = "the log begins in the middle of a record, which is not counted"
_ENDS_EARLY = "the log is cut off in this record; those before it are counted"


class Record(NamedTuple):
    """A record is the text that cuDNN logs for one call.

    If its header or footer is missing, `truncation` is the warning to give when the rest does not show a whole call.
    """

    line: int
    severity: str  # I, W or E.
    version: str
    function: str
    body: str
    thread: str
    truncation: str | None


class Fragment(NamedTuple):
    """A fragment is a record that cannot be read."""

    line: int
    cause: str


def occurs_in(text: str) -> bool:
    return bool(_ANY_HEADER.search(text)) or "convDesc: type=" in text


def records(text: Iterable[Block]) -> Iterator[Record | Fragment]:
    """Yields the records that may concern a convolution. The others, nearly all of a log, are never parsed."""
    unfinished = Block(1, "")
    try:
        for block in _with_headers(iter(text)):
            if unfinished.text:
                block = Block(unfinished.line, unfinished.text + block.text)
            finished, unfinished = _split(block)
            yield from _records_in(finished)
            if len(unfinished.text) > LONGEST_RECORD:
                yield Fragment(unfinished.line, f"a record does not end within {LONGEST_RECORD:,} characters")
                unfinished = Block(1, "")
    except CutOffError as error:
        yield Fragment(error.line, f"{error}; the records before that are counted")
    else:
        if unfinished.text:
            yield _last_record(unfinished)


def _with_headers(text: Iterator[Block]) -> Iterator[Block]:
    """Adds a header to records that lack one. Only excerpts do, so it stops after the first block with a header."""
    is_inside = False
    for block in text:
        lines = []
        for _, line in source.lines([block]):
            if _OPENING in line:
                is_inside = True
            elif not is_inside and _INNER_LINE.search(line):
                is_inside = True
                lines.append(f"{_OPENING}?) function {UNNAMED}() called:")
            is_inside = is_inside and not _FOOTER.search(line)
            lines.append(line)
        yield Block(block.line, "".join(lines))
        if _ANY_HEADER.search(block.text):
            yield from text


def _split(block: Block) -> tuple[Block, Block]:
    """Sets the last record apart if it has not ended yet."""
    line, text = block
    opening = text.rfind(_OPENING)
    if opening < 0 or _FOOTER.search(text, opening):
        return block, Block(1, "")
    start = text.rfind("\n", 0, opening) + 1
    return Block(line, text[:start]), Block(line + text.count("\n", 0, start), text[start:])


def _records_in(block: Block) -> Iterator[Record | Fragment]:
    line, text = block
    counted = 0
    for header in _HEADER.finditer(text):
        line, counted = line + text.count("\n", counted, header.start()), header.start()
        version, function = header.groups()
        following = text.find(_OPENING, header.end())
        end = len(text) if following < 0 else following
        footer = _FOOTER.search(text, header.end(), end)
        body = text[header.end() : footer.start() if footer else end]
        truncation = None if footer else f"a record of {function} is broken off by another, and is not counted"
        truncation = _BEGINS_LATE if function == UNNAMED else truncation
        if truncation and "; Thread=" in body:  # What is left of a footer that other output ran into.
            yield Fragment(line, truncation)
        else:
            severity = _severity(text[max(counted - 80, 0) : counted].rpartition("\n")[2], body)
            yield Record(line, severity, version, function, body, footer[1] if footer else "", truncation)


def _last_record(block: Block) -> Record | Fragment:
    """Returns a last record that has no footer. It is a fragment if it ends within a line, as after a crash."""
    above, _, last_line = block.text.rpartition("\n")
    is_cut = above.endswith((";", ":")) and not re.fullmatch(r"\W*|.*(;|\)|\.\.\.)[\s`]*", last_line)
    record = next(_records_in(block), None)
    if is_cut or not isinstance(record, Record):
        return Fragment(block.line, _ENDS_EARLY)
    return record if record.function == UNNAMED else record._replace(truncation=_ENDS_EARLY)


def _severity(prefix: str, body: str) -> str:
    if prefix.endswith(("I! ", "W! ", "E! ")):
        return prefix[-3]
    # The callback is given the severity apart from the text, and its owner may or may not print it.
    if "Error: CUDNN_STATUS" in body and "warn" not in prefix.lower():
        return "E"
    return "W" if ": CUDNN_STATUS" in body else "I"
