"""This module parses the tree of arguments in a record of cuDNN's API log."""

import re
from dataclasses import dataclass, field

from pycudnn._workloads.source import DEEPEST_NESTING
from pycudnn.errors import ArgumentError

_MARK = re.compile(r"i![ \t\xa0]++\w++: type=")
_MARKED = re.compile(r"i!([ \t\xa0](?!Time:).*)")
# cuDNN's callback passes no marks and ends lines with a null. Whoever prints them may put anything ahead.
_UNMARKED = re.compile(r"(?<![ \t\xa0])[ \t\xa0]*+(?<!\w)\w++: type=.*")
_ADDRESS = re.compile(r"addr=\w+")
_TYPE = re.compile(r"type=([^;:]*)(?:; val=([^;]*);)?")
# The keys of each level, for text that has lost its indentation, as on a web page. All others lie deeper.
_LEVELS = (
    "executionPlan|variantPack",
    "engcfg",
    "engine",
    "opGraph|engine_id|knobDesc|numericalNotes|behaviorNotes",
    "operation",
    r"\w+Desc|alpha[12]?|beta|algo|requestedAlgoCount|preference",
)


def lines_in(body: str) -> str:
    """Returns a record's lines of arguments without addresses, so that they are equal for each repeat of a call."""
    lines = _MARKED.findall(body) if _MARK.search(body) else _UNMARKED.findall(body.replace("\0", "\n"))
    return _ADDRESS.sub("", "\n".join(lines))


@dataclass
class Node:
    """A node is one argument, or one field of a descriptor."""

    key: str
    type: str = ""
    value: str | None = None
    children: list["Node"] = field(default_factory=list)

    def get(self, *keys: str) -> "Node | None":
        """Returns the child that has one of these keys, or None."""
        found = [child for child in self.children if child.key in keys]
        if len(found) > 1:
            raise ArgumentError(f"{self.key} has more than one {keys[0]}, as when two processes write at once")
        return found[0] if found else None

    def child(self, *keys: str) -> "Node":
        if (found := self.get(*keys)) is None:
            raise ArgumentError(f"{self.key} lacks {keys[0]}")
        return found

    def _matched(self, pattern: str) -> str:
        if (match := re.fullmatch(pattern, self.value or "")) is None:
            raise ArgumentError(f"{self.key} has the unreadable value {self.value!r}")
        return match[1]

    def integer(self) -> int:
        return int(self._matched(r"(-?[0-9]{1,19})"))

    def integers(self) -> tuple[int, ...]:
        return tuple(map(int, self._matched(r"\[(-?[0-9]{1,19}(?:, ?-?[0-9]{1,19}){0,7})\]").split(",")))

    def is_zero(self) -> bool:
        return float(self._matched(r"(-?(?:[0-9]{1,400}(?:\.[0-9]*)?(?:e[-+]?[0-9]+)?|inf|nan))")) == 0

    def enum(self, prefix: str) -> str:
        """Returns NAME from a value of the form "PREFIX_NAME (number)"."""
        return self._matched(rf"{prefix}(\w{{1,60}}) \(-?[0-9]+\)")


def parse(arguments: str) -> Node:
    """Builds the tree from the result of `lines_in`, by its indentation."""
    root = Node("the record")
    path = [(-1, root)]
    lines = arguments.split("\n")
    indents = [len(line) - len(line.lstrip()) for line in lines]
    if len(set(indents)) == 1:
        indents = list(map(_level, lines))
    for indent, line in zip(indents, lines, strict=True):
        while path[-1][0] >= indent:
            path.pop()
        if len(path) > DEEPEST_NESTING:
            raise ArgumentError(f"it is nested deeper than the limit of {DEEPEST_NESTING}")
        key, _, rest = line.strip().partition(": ")
        node = Node(key, typed[1], typed[2]) if (typed := _TYPE.match(rest)) else Node(key)
        path[-1][1].children.append(node)
        path.append((indent, node))
    return root


def _level(line: str) -> int:
    key = line.strip().partition(":")[0]
    return next((level for level, keys in enumerate(_LEVELS) if re.fullmatch(keys, key)), len(_LEVELS))
