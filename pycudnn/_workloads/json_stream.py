"""JSON of any size: the outer objects and arrays are walked, and only the values in them are built."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from pycudnn._workloads.source import DEEPEST_NESTING, LONGEST_UNIT, CutOffError
from pycudnn.errors import ArgumentError

_SPACE = re.compile(r"[ \t\n]*")
_HALF_A_TOKEN = re.compile(r"[\w.+\\-]*\s*")
_TOO_DEEP = f"the JSON is nested deeper than the limit of {DEEPEST_NESTING}"
_TOO_LONG = f"a JSON value is longer than the limit of {LONGEST_UNIT:,} characters"


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members: dict[str, Any] = {}
    for key, value in pairs:
        if key in members:
            raise ArgumentError(f"{key!r} is given twice")
        members[key] = value
    return members


def _number(text: str) -> float:
    """Data frames write whole numbers as 3.0."""
    return int(number) if (number := float(text)).is_integer() and abs(number) < 2**53 else number


# Profilers write names as they find them, control characters included.
_RECORDED = json.JSONDecoder(strict=False)
_WRITTEN = json.JSONDecoder(strict=False, object_pairs_hook=_without_repeats, parse_float=_number)


class JsonStream:
    """Errors do not say where they arose: `line` does."""

    def __init__(self, pieces: Iterable[str]) -> None:
        self._pieces = iter(pieces)
        self._text, self._position, self._start = "", 0, 0
        self._line, self._counted = 1, 0
        self._exhausted = self._cut_off = False

    @property
    def line(self) -> int:
        """Where the last value began, or where the last error is."""
        self._line += self._text.count("\n", self._counted, self._start)
        self._counted = self._start
        return self._line

    def _refill(self) -> None:
        """Makes sure that any value within the limit lies whole in the buffer."""
        self._start = self._position
        self._line = self.line
        parts = [self._text[self._position :]]
        size = len(parts[0])
        self._text, self._position, self._start, self._counted = "", 0, 0, 0
        try:
            while size < LONGEST_UNIT * 5 // 4:
                parts.append(next(self._pieces))
                size += len(parts[-1])
        except (StopIteration, CutOffError) as end:
            self._exhausted, self._cut_off = True, isinstance(end, CutOffError)
        self._text = "".join(parts)

    def peek(self) -> str:
        """The next character that is not blank, or "" at the end."""
        while True:
            self._position = _SPACE.match(self._text, self._position).end()  # type: ignore[union-attr]
            if self._exhausted or len(self._text) - self._position > LONGEST_UNIT:
                break
            self._refill()
        if self._cut_off and self._position == len(self._text):
            raise self._ends_early()
        return self._text[self._position : self._position + 1]

    def _ends_early(self) -> CutOffError:
        self._start = len(self._text)
        return CutOffError("the JSON is cut off", self.line)

    def _take(self, allowed: str) -> str:
        if not (found := self.peek()):
            raise self._ends_early()
        if found not in allowed:
            self._start = self._position
            raise ArgumentError(f"this is not valid JSON: expected {' or '.join(map(repr, allowed))}, not {found!r}")
        self._position += 1
        return found

    def value(self, *, recorded: bool = False) -> Any:
        """The next value, whole. `recorded` ones are many and machine-made, so repeated keys are not looked for."""
        self.peek()
        text, start = self._text, self._position
        self._start = start
        try:
            value, end = (_RECORDED if recorded else _WRITTEN).raw_decode(text, start)
        except json.JSONDecodeError as error:
            if error.msg.startswith("Unterminated") or _HALF_A_TOKEN.fullmatch(text, error.pos):
                raise (self._ends_early() if self._exhausted else ArgumentError(_TOO_LONG)) from None
            self._start = error.pos
            raise ArgumentError(f"this is not valid JSON: {error.msg.removesuffix(' at')}") from None
        except RecursionError:
            raise ArgumentError(_TOO_DEEP) from None
        except ArgumentError:
            raise
        except ValueError:
            raise ArgumentError("a number in the JSON has too many digits") from None
        if end - start > LONGEST_UNIT:
            raise ArgumentError(_TOO_LONG)
        if text.count("[", start, end) + text.count("{", start, end) > DEEPEST_NESTING:
            _check_depth(value)
        self._position = end
        return value

    def elements(self) -> Iterator[None]:
        """Stops before each element of an array, which the caller must then consume."""
        return self._entries("[", "]")

    def members(self) -> Iterator[str]:
        """Gives each key of an object, whose value the caller must then consume."""
        for _ in self._entries("{", "}"):
            if not isinstance(key := self.value(), str):
                raise ArgumentError("this is not valid JSON: a key must be a string")
            self._take(":")
            yield key

    def _entries(self, opening: str, closing: str) -> Iterator[None]:
        self._take(opening)
        # A comma may trail, as it does in some profilers' traces and in lists that were edited.
        while self.peek() != closing:
            yield
            if self._take("," + closing) == closing:
                return
        self._take(closing)

    def skip(self) -> None:
        """Passes over a value whose entries, rather than the whole, are within the limit."""
        opening = self.peek()
        for _ in self.elements() if opening == "[" else self.members() if opening == "{" else [None]:
            self.value(recorded=True)


def _check_depth(value: Any) -> None:
    level = [value] if isinstance(value, list | dict) else []
    for _ in range(DEEPEST_NESTING):
        children = (child for each in level for child in (each.values() if isinstance(each, dict) else each))
        if not (level := [child for child in children if isinstance(child, list | dict)]):
            return
    raise ArgumentError(_TOO_DEEP)
