"""This module finds the header of a table, which may stand below a title or in a comment."""

import csv
import re
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from pycudnn._workloads import parse, source, table_axes
from pycudnn._workloads.messages import printable
from pycudnn._workloads.table_columns import KNOWN, standard_names
from pycudnn.errors import ArgumentError

WITHIN_LINES = 100
_DELIMITERS = ",;\t|"
_LONGEST = csv.field_size_limit()
_TOO_LONG = f"longer than the limit of {_LONGEST:,} characters"
# A row may start with a spreadsheet's error, such as #REF!, which must not hide it.
_COMMENT = re.compile(r"\s*(#(?!N/A\b|[A-Z/0]{3,6}[!?])|//|```)")
# A "#" before a delimiter is left, since it may head a column of row numbers.
_COMMENT_MARK = re.compile(r"\s*(?:(?://+|%+)\s*|#+ *(?=[\w\"]))")


class Header(NamedTuple):
    """A header has the standard names in `columns`, and the file's own in lower case in `words`."""

    line: int
    delimiter: str
    columns: list[str]
    words: list[str]
    is_comment: bool

    @property
    def known(self) -> int:
        return len(KNOWN.intersection(self.columns))


def is_comment(line: str) -> bool:
    return bool(_COMMENT.match(line))


def find(head: str, is_whole: bool) -> Header | None:
    """Returns the first line that names both shapes. One in a comment gives way to one right below the comments."""
    for delimiters in (_DELIMITERS, " "):
        found = None
        for number, line in _first_lines(head):
            header = header_in(number, line, delimiters)
            if header and len(line) > _LONGEST:
                raise ArgumentError(f"line {number}: the header is {_TOO_LONG}")
            if header and not is_whole and not line.endswith("\n"):
                raise ArgumentError(f"line {number}: the text above the header is {_TOO_LONG}")
            if header and (not found or not header.is_comment or header.known > found.known):
                found = header
            if found and line.strip() and not is_comment(line):
                break
        if found:
            return found
    return None


def header_in(number: int, line: str, delimiters: str) -> Header | None:
    """Returns the line as a header, if it names both shapes with one of these delimiters."""
    for header in _splits(number, line, delimiters):
        # Spaces also separate the words of a sentence, such as "the input and weight differ".
        is_prose = header.delimiter == " " and header.known < max(3, 0.6 * len(header.columns))
        if not is_prose and not table_axes.missing(header.columns):
            return header
    return None


def why_none(head: str) -> str | None:
    """Says what the line that looks most like a header lacks, or returns None if no line looks like one."""
    headers = (header for number, line in _first_lines(head) for header in _splits(number, line, _DELIMITERS))
    best = max(headers, key=lambda header: header.known, default=None)
    if best is None or best.known < 3:
        return None
    return (
        f"line {best.line}: a table needs the columns input and weight, or one for each axis. "
        f"This one has {printable(', '.join(filter(None, best.words)), 200)}, "
        f"and lacks {', '.join(table_axes.missing(best.columns))}"
    )


def words(cells: list[str]) -> list[str]:
    return [parse.word(cell.lstrip("#/\N{BYTE ORDER MARK}")) for cell in cells]


def _first_lines(head: str) -> Iterator[tuple[int, str]]:
    return islice(source.lines([source.Block(1, head)]), WITHIN_LINES)


def _splits(number: int, line: str, delimiters: str) -> Iterator[Header]:
    line = source.uncoloured(line)
    text = line[mark.end() :] if (mark := _COMMENT_MARK.match(line)) else line
    # csv refuses a longer cell.
    parts = [text[start : start + _LONGEST] for start in range(0, len(text), _LONGEST)]
    for delimiter in delimiters:
        rows = (next(csv.reader([part], delimiter=delimiter, skipinitialspace=True)) for part in parts)
        names = [word for cells in rows for word in words(cells)]
        yield Header(number, delimiter, standard_names(names), names, is_comment(line))
