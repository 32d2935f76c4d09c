"""This module streams the values in pycudnn's own JSON, which may have been edited, joined or written one to a line."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

from pycudnn._workloads.source import LONGEST_UNIT, TOO_DEEP, TOO_LONG
from pycudnn.errors import ArgumentError

_OUTSIDE = r"(?:\s*+\[\s*+\])*+\s*+(?P<opening>\[\s*+)?"
_BEFORE_VALUE = re.compile(_OUTSIDE)
_BEFORE_ENTRY = re.compile(rf"\s*+(?:,?\s*+\]{_OUTSIDE}|(?P<comma>,\s*+)|(?P<fault>))")
_STRING = r'"(?:[^"\\]++|\\.)*+'
_HALF_A_TOKEN = re.compile(rf"{_STRING}\\?|[\w.+\\-]*\s*")
_TRAILING_COMMA = r",(?=\s*+[\]}])"
_CAUSES: dict[type, str] = {RecursionError: TOO_DEEP, ValueError: "a number in the JSON has too many digits"}


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(members := dict(pairs)) < len(pairs):
        raise ArgumentError(f"{Counter(key for key, _ in pairs).most_common(1)[0][0]!r} is given twice")
    return members


def _number(text: str) -> float:
    """Parses a number, and makes an int of a whole one, which data frames write as 3.0."""
    return int(number) if (number := float(text)).is_integer() and abs(number) < 2**53 else number


_DECODER = json.JSONDecoder(strict=False, object_pairs_hook=_object, parse_float=_number)


def documents(pieces: Iterable[str]) -> Iterator[tuple[int, Any]]:
    """Yields values as `values` does, but holds the whole text in memory so that they may have any length."""
    if re.search(_TRAILING_COMMA, text := "".join(pieces)):
        text = re.sub(f'({_STRING}"?)|{_TRAILING_COMMA}', r"\1", text)
    return values([text], longest=len(text))


def values(pieces: Iterable[str], longest: int = LONGEST_UNIT) -> Iterator[tuple[int, Any]]:
    """Yields each value that stands alone or in a list, with its line."""
    text, start, end, line, is_listed = "", 0, 0, 1, False
    for piece in chain(pieces, [None]):
        line += text.count("\n", start, end)
        text, start, end = text[end:] + (piece or ""), 0, 0
        while piece is None or len(text) - end > longest * 5 // 4:
            gap: Any = (_BEFORE_ENTRY if is_listed else _BEFORE_VALUE).match(text, end)
            line, start, end = line + text.count("\n", start, gap.end()), gap.end(), gap.end()
            if not (is_listed := bool(gap.lastgroup)) and start == len(text):
                break
            try:
                if gap.lastgroup == "fault":
                    raise json.JSONDecodeError("Expecting ',' or ']'", text, start)
                value, end = _DECODER.raw_decode(text, start)
            except (ValueError, RecursionError) as error:
                line += text.count("\n", start, getattr(error, "pos", start))
                raise ArgumentError(f"line {line}: {_cause(error, is_last=piece is None)}") from None
            if end - start > longest:
                raise ArgumentError(f"line {line}: {TOO_LONG}")
            yield line, value


def first_value(text: str) -> Any:
    """Returns the value with which the text starts, and ignores what follows it."""
    try:
        return _DECODER.raw_decode(text)[0]
    except (ValueError, RecursionError) as error:
        raise ArgumentError(_cause(error, is_last=True)) from None


def _cause(error: Exception, is_last: bool) -> str:
    if not isinstance(error, json.JSONDecodeError):
        return _CAUSES.get(type(error), str(error))
    if _HALF_A_TOKEN.fullmatch(error.doc, error.pos):
        return "the JSON is cut off" if is_last else TOO_LONG
    return f"this is not valid JSON: {error.msg.removesuffix(' at')}"
