"""This module streams a file or standard input as text, whether it is gzipped or not."""

import codecs
import gzip
import io
import json
import re
import sys
import zlib
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, cast

from pycudnn.errors import ArgumentError

# A line or a JSON value has at most so many characters. That bounds the memory of every reader.
LONGEST_UNIT = 4 << 20
DEEPEST_NESTING = 64
TOO_LONG = f"a JSON value is longer than the limit of {LONGEST_UNIT:,} characters"
TOO_DEEP = f"the JSON is nested deeper than the limit of {DEEPEST_NESTING}"
_READ_BYTES = 1 << 18
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_GZIP_MAGIC = b"\x1f\x8b"


class CutOffError(ArgumentError):
    """The file ends early. A log or trace is still read up to that point, and other files are refused."""

    def __init__(self, cause: str, line: int) -> None:
        super().__init__(cause)
        self.line = line


class Block(NamedTuple):
    """A block is a run of whole lines, with the number of the first. Only a file's last line may lack its newline."""

    line: int
    text: str


def identity(name: str) -> tuple[int, int] | None:
    """Returns a value that is equal for all the names of one file."""
    if name == "-":
        return None
    status = Path(name).stat()
    return status.st_dev, status.st_ino


def pieces(name: str) -> Generator[str, None, None]:
    """Yields the text in pieces of any length, with every line ending made a newline."""
    if name == "-" and sys.stdin is None:
        raise ArgumentError("it is closed")
    line = 1
    try:
        # With a second buffer, `peek` waits for a slow pipe.
        with io.BufferedReader(cast(Any, sys.stdin.buffer) if name == "-" else Path(name).open("rb")) as file:
            stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP_MAGIC) else file
            # A log that was emptied while it was being written starts with nulls.
            encoding = json.detect_encoding(stream.peek(4).lstrip(b"\0"))
            # What matters is ASCII, so a stray byte in a name or in other output is no reason to stop.
            decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)("replace"), translate=True)
            # A TextIOWrapper would drop the last piece of gzip data that is cut off.
            while data := stream.read1(_READ_BYTES):
                yield (piece := decoder.decode(data))
                line += piece.count("\n")
            yield decoder.decode(b"", final=True)
    except EOFError:
        raise CutOffError("the gzip data is cut off", line) from None
    except (gzip.BadGzipFile, zlib.error) as error:
        raise ArgumentError(f"the gzip data is damaged: {error}") from None


def peek(text: Iterator[str], length: int) -> tuple[str, Iterator[str]]:
    """Returns at least `length` characters, if the text has that many, and an iterator over the whole text."""
    head, ending = "", None
    try:
        for piece in text:
            if len(head := head + piece) >= length:
                break
    except CutOffError as error:
        ending = error  # Each reader handles that in its own way.

    def whole() -> Iterator[str]:
        yield head
        yield from text
        if ending:
            raise ending

    return head, whole()


def blocks(text: Iterable[str]) -> Iterator[Block]:
    """Regroups pieces of text into blocks of whole lines."""
    line, unfinished = 1, ""
    for piece in text:
        if len(unfinished) + len(piece.partition("\n")[0]) > LONGEST_UNIT:
            raise ArgumentError(f"line {line}: it is longer than the limit of {LONGEST_UNIT:,} characters")
        if end := piece.rfind("\n") + 1:
            yield Block(line, unfinished + piece[:end])
            line, unfinished = line + piece.count("\n"), ""
        unfinished += piece[end:]
    if unfinished:
        yield Block(line, unfinished)


def uncoloured(line: str) -> str:
    return _COLOUR.sub("", line)


def lines(text: Iterable[Block]) -> Iterator[tuple[int, str]]:
    """Yields each line's number, and the line with its newline."""
    for block in text:
        yield from enumerate(io.StringIO(block.text), block.line)
