"""The grammar of cuDNN's API log: records among other output, and the tree of arguments in each."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from pycudnn._workloads.source import DEEPEST_NESTING, Block, CutOffError
from pycudnn._workloads.workload import printable
from pycudnn.errors import ArgumentError

LONGEST_RECORD = 1 << 20

# Every pattern starts with plain text, which `re` finds fast, and none is anchored: launchers prefix each line.
OPENING = "! CuDNN (v"
_CLOSING = re.compile(r"! Process=(\w+; Thread=\w+);")
_HEADER = re.compile(r"! CuDNN \(v([^)\n]{1,40})\) function (cudnn(?:BackendExecute|Convolution)\w*)\(\) called:")
_ARGUMENT = re.compile(r"i!([ \t]{2}.*)")
_GPU = re.compile(r'deviceName: type=string; val="([^"\n]{1,80})"')
_ADDRESS = re.compile(r"addr=\w+")
_TYPE = re.compile(r"type=([^;:]*)(?:; val=([^;]*);)?")


class Record(NamedTuple):
    line: int
    severity: str  # I, W or E.
    version: str | None
    function: str
    body: str
    thread: str


class Fragment(NamedTuple):
    """A record that lacks its beginning or its end."""

    line: int
    cause: str


def records(text: Iterable[Block]) -> Iterator[Record | Fragment]:
    """The records of calls that may compute a convolution. The rest, nearly all of a log, are never parsed."""
    unfinished, is_first = Block(1, ""), True
    try:
        for block in text:
            if is_first and _CLOSING.search(block.text, 0, block.text.find(OPENING)):
                yield Fragment(block.line, "the log begins in the middle of a record, which is not counted")
            is_first = False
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
            yield Fragment(unfinished.line, "the log is cut off in this record; those before it are counted")


def _split(block: Block) -> tuple[Block, Block]:
    """Sets the last record apart if it has not ended yet."""
    opening = block.text.rfind(OPENING)
    if opening < 0 or _CLOSING.search(block.text, opening):
        return block, Block(1, "")
    start = max(opening - 1, 0)
    return Block(block.line, block.text[:start]), Block(
        block.line + block.text.count("\n", 0, start), block.text[start:]
    )


def _records_in(block: Block) -> Iterator[Record | Fragment]:
    line, text = block
    counted = 0
    for header in _HEADER.finditer(text):
        line, counted = line + text.count("\n", counted, header.start()), header.start()
        following = text.find(OPENING, header.end())
        if closing := _CLOSING.search(text, header.end(), len(text) if following < 0 else following):
            body = text[header.end() : closing.start()]
            yield Record(line, text[counted - 1], _version(header[1]), header[2], body, closing[1])
        else:
            yield Fragment(line, f"a record of {header[2]} is broken off by another, and is not counted")


def _version(logged: str) -> str | None:
    """Since cuDNN 9 the minor version has two digits: 8902 is 8.9.2, and 91900 is 9.19.0."""
    if not (digits := re.match(r"([1-9])([0-9])([0-9]{2})\b|([1-9][0-9]?)([0-9]{2})([0-9]{2})\b", logged)):
        return None
    return ".".join(str(int(part)) for part in digits.groups() if part)


def gpu(record: Record) -> str | None:
    return printable(name[1]) if (name := _GPU.search(record.body)) else None


def arguments(record: Record) -> str:
    """The lines of arguments alone. They are the same for every repetition of a call."""
    return _ADDRESS.sub("", "\n".join(_ARGUMENT.findall(record.body)))


@dataclass
class Node:
    key: str
    type: str = ""
    value: str | None = None
    children: list["Node"] = field(default_factory=list)

    def get(self, *keys: str) -> "Node | None":
        """The child with one of these keys."""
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
        """The member's name, from "PREFIX_NAME (number)"."""
        return self._matched(rf"{prefix}(\w{{1,60}}) \(-?[0-9]+\)")


def parse(lines: str) -> Node:
    """The tree that `arguments` spells by indentation."""
    root = Node("the record")
    path = [(-1, root)]
    for line in lines.split("\n"):
        indent = len(line) - len(line.lstrip())
        while path[-1][0] >= indent:
            path.pop()
        if len(path) > DEEPEST_NESTING:
            raise ArgumentError(f"it is nested deeper than the limit of {DEEPEST_NESTING}")
        key, _, rest = line.strip().partition(": ")
        node = Node(key, typed[1], typed[2]) if (typed := _TYPE.match(rest)) else Node(key)
        path[-1][1].children.append(node)
        path.append((indent, node))
    return root
