"""This module reads XLA's custom calls of cuDNN convolutions from its warnings and its dumps of HLO."""

import re
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from itertools import pairwise

from pycudnn._workloads import source, xla_calls
from pycudnn._workloads.tally import Tally
from pycudnn._workloads.xla_calls import SHAPE
from pycudnn.errors import ArgumentError
from pycudnn.problem import Problem

_MODULE, _CALL = "HloModule ", "custom-call("
_SIGNATURE = re.compile(r"__cudnn\\?\$conv")
_TARGET = re.compile(r'custom_call_target="(__cudnn\$conv\w{1,60})"')
_DEFINITION = re.compile(rf"(?<![\w.-])([\w.-]{{1,200}}) = ({SHAPE})")
_RESULT = re.compile(rf"(?:(?<![\w.-])([\w.-]{{1,200}}) = )?\(?({SHAPE})(?:, ?{SHAPE})*\)?\s*$")
_OPERAND = re.compile(rf"\s*({SHAPE})?\s*%?([\w.-]*)\s*([,)])")
_LONGEST_RESULT = 500
_LONGEST_JOINED = 1 << 14
_MOST_NAMES = 200_000


def occurs_in(text: str) -> bool:
    """Says whether the text has a call or starts a module, in which the shapes of operands stand above a call."""
    return _MODULE in text or ("$" in text and bool(_SIGNATURE.search(text)))


def read(text: Iterable[source.Block], tally: Tally) -> None:
    reader = _Reader(tally)
    try:
        for number, statement in _statements(text):
            reader.add(number, statement)
    except source.CutOffError as error:
        tally.warn(error.line, f"{error}; the calls before that are counted", important=True)


def _statements(text: Iterable[source.Block]) -> Iterator[tuple[int, str]]:
    """Yields the lines, joining those over which one call is spread and dropping the backslashes of quoting."""
    first, statement = 0, ""
    for number, line in source.lines(text):
        line = source.uncoloured(line).replace("\\n", " ").replace("\\", "").strip()
        is_open = _CALL in statement and statement.endswith((",", "(", "{")) and _CALL not in line
        if (is_open or line.startswith(_CALL)) and 0 < len(statement) < _LONGEST_JOINED:
            statement += " " + line
        else:
            yield first, statement
            first, statement = number, line
    yield first, statement


class _Reader:
    def __init__(self, tally: Tally) -> None:
        self._tally = tally
        self._shapes: OrderedDict[str, str] = OrderedDict()
        self._counted: set[tuple[str, Problem, str | None]] = set()

    def add(self, line: int, statement: str) -> None:
        if _MODULE in statement:
            self._shapes.clear()
            self._counted.clear()
        if " = " in statement and (definition := _DEFINITION.search(statement)):
            self._shapes[definition[1]] = definition[2]
            self._shapes.move_to_end(definition[1])
            if len(self._shapes) > _MOST_NAMES:
                self._shapes.popitem(last=False)
        if not _SIGNATURE.search(statement):
            return
        parts = statement.split(_CALL)
        if _TARGET.search(parts[0]):
            self._tally.warn(line, "a call is not counted: its beginning is missing")
        for before, after in pairwise(parts):
            try:
                self._add_call(line, before[-_LONGEST_RESULT:], after)
            except ArgumentError as error:
                self._tally.warn(line, f"a call is not counted: {error}")

    def _add_call(self, line: int, before: str, after: str) -> None:
        if not (target := _TARGET.search(after)):
            if _SIGNATURE.search(after):
                raise ArgumentError("it is cut off")
            return
        if not (result := _RESULT.search(before)):
            raise ArgumentError("the shape of its result is missing")
        problem, algorithm, warnings = xla_calls.call_of(target[1], result[2], self._operands(after), after)
        # Warnings repeat an instruction, with its name or without. Only a name tells two equal ones apart.
        if not result[1] and not algorithm:
            self._tally.mention(problem)
        elif (instruction := (result[1], problem, algorithm)) not in self._counted:
            if len(self._counted) == _MOST_NAMES:
                raise ArgumentError(f"its module has more than {_MOST_NAMES:,} convolutions")
            self._counted.add(instruction)
            self._tally.add(problem, ran={algorithm: 1} if algorithm else None)
        for warning in warnings:
            self._tally.warn(line, warning)

    def _operands(self, text: str) -> list[str]:
        """Returns the shapes of a call's operands. Only the first two matter, so the others may be empty."""
        shapes: list[str] = []
        position = 0
        while operand := _OPERAND.match(text, position):
            shapes.append(operand[1] or self._shapes.get(operand[2], ""))
            if not shapes[-1] and len(shapes) <= 2:
                raise ArgumentError(
                    f"the shape of its operand {operand[2]!r} is not shown; "
                    "give the whole module, as XLA_FLAGS=--xla_dump_to=DIR writes it"
                )
            if operand[3] == ")" and len(shapes) >= 2:
                return shapes
            position = operand.end()
        raise ArgumentError("its operands are unreadable")
