"""This module streams the events of a profiler trace of any size, with ijson."""

import re
import string
from collections.abc import Iterable, Iterator
from typing import Any

from pycudnn._workloads.fields import FIELDS
from pycudnn._workloads.source import DEEPEST_NESTING, LONGEST_UNIT, TOO_DEEP, TOO_LONG, CutOffError
from pycudnn.errors import ArgumentError

# Profilers write these, and ijson refuses them. Within a string, the repairs change nothing that is read.
_REPAIRS = {
    rb",(?=\s*+[\]}])": b"",
    rb"NaN": b"null",
    rb"Infinity": b"1e999",
    rb"\\u[dD]": rb"\\u0",  # Half of a surrogate pair.
    rb"[0-9][0-9]{40,}": b"9" * 40,  # An integer of thousands of digits would crash the process.
}
_BLANK_CONTROLS = bytes(max(byte, ord(" ")) for byte in range(256))
_STEPS = {"start_map": 1, "start_array": 1, "end_map": -1, "end_array": -1}


def events(pieces: Iterable[str], word: str) -> Iterator[tuple[int, Any]]:
    """Yields each event that contains the word, with its first line. None marks the start of a trace."""
    try:
        import ijson
    except ImportError:
        raise ArgumentError("reading a trace needs the package ijson: pip install ijson") from None
    tokens = ijson.sendable_list()
    parser = ijson.basic_parse_coro(tokens, multiple_values=True)
    line, depth, size = 1, 0, 0
    for data in _repaired_lines(pieces):  # ijson tells no positions, so it is given a line at a time.
        if (size := size + len(data)) > LONGEST_UNIT:
            raise ArgumentError(f"line {line}: {TOO_LONG}")
        try:
            parser.send(data.translate(_BLANK_CONTROLS))
        except (ijson.JSONError, ArithmeticError) as error:
            raise ArgumentError(f"line {line}: this is not valid JSON: {str(error).splitlines()[0]}") from None
        for kind, value in tokens:
            if depth == 0:  # A trace may also be the bare list of its events.
                event_depth, member = 2 if kind == "start_map" else 1, "traceEvents"
                yield line, None
            if depth <= event_depth:
                event, first, size, is_wanted = [], line, 0, False
                if depth == 1 and kind == "map_key" and (member := value) in (*FIELDS, "searches"):
                    raise ArgumentError(f"line {line}: a trace is mixed with another kind of JSON")
            event.append((kind, value))
            if kind == "string":
                is_wanted = is_wanted or word in value
            elif kind in _STEPS:
                if (depth := depth + _STEPS[kind]) > event_depth + DEEPEST_NESTING:
                    raise ArgumentError(f"line {line}: {TOO_DEEP}")
                # Building every event would take most of the time.
                if is_wanted and depth == event_depth and member == "traceEvents":
                    builder = ijson.ObjectBuilder()
                    for token in event:
                        builder.event(*token)
                    yield first, builder.value
        tokens.clear()
        line += data.endswith(b"\n")
    if depth:
        raise CutOffError("the JSON is cut off", line)


def _repaired_lines(pieces: Iterable[str]) -> Iterator[bytes]:
    """Yields repaired lines. A long line comes in parts, which are cut where no repair can span the cut."""
    rest = ""
    for piece in pieces:
        if (end := max(map(piece.rfind, '"{}[]:')) + 1) or len(rest) > LONGEST_UNIT:
            yield from _repaired(rest + piece[:end]).splitlines(keepends=True)
            rest = ""
        rest += piece[end:]
    yield from _repaired(rest.rstrip(string.ascii_letters)).splitlines(keepends=True)  # Half a NaN is only a cut.


def _repaired(text: str) -> bytes:
    data = text.encode()
    for pattern, replacement in _REPAIRS.items():
        data = re.sub(pattern, replacement, data)
    return data
