"""This module defines the tally in which a reader collects the problems and warnings of a file."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from pycudnn._core.operands import MAX_ALIGNMENT
from pycudnn._workloads.messages import printable
from pycudnn._workloads.workload import Item, Workload
from pycudnn.errors import ArgumentError
from pycudnn.problem import Problem

MOST_PROBLEMS = 20_000
_MOST_ALGORITHMS = 200_000
_MOST_WARNINGS = 20
_LONGEST_LABEL = 80
_MOST_NAMES = 64


@dataclass
class _Calls:
    count: int = 0
    ran: dict[str, int] = field(default_factory=dict)
    labels: dict[str, None] = field(default_factory=dict)


class Tally:
    """A tally merges equal problems and equal warnings, so that memory does not grow with a file's length."""

    def __init__(self) -> None:
        self._calls: dict[Problem, _Calls] = {}
        self._causes: dict[str, tuple[int | None, int]] = {}  # The first line, and how often.
        self._mentioned: dict[Problem, None] = {}
        self._other_warnings = self._algorithms = 0
        self._cudnn_versions: dict[str, None] = {}
        self._gpus: dict[str, None] = {}

    def add(self, problem: Problem, count: int = 1, ran: Mapping[str, int] | None = None, label: str = "") -> None:
        calls = self._calls.get(problem)
        if calls is None:
            _check_problems(len(self._calls) + 1)
            calls = self._calls[problem] = _Calls()
        calls.count += count
        for name, times in (ran or {}).items():
            self._algorithms += name not in calls.ran
            calls.ran[name] = calls.ran.pop(name, 0) + times
        if self._algorithms > _MOST_ALGORITHMS:
            raise ArgumentError(f"its problems have more than {_MOST_ALGORITHMS:,} algorithms in all; split the file")
        if label and sum(map(len, calls.labels)) <= _LONGEST_LABEL:
            calls.labels[printable(label, _LONGEST_LABEL)] = None

    def mention(self, problem: Problem) -> None:
        """Adds a problem that the file names but does not show running. It gets one call unless it has others."""
        self._mentioned[problem] = None
        _check_problems(len(self._mentioned))

    def only_mentioned(self) -> list[Problem]:
        """Returns the mentioned problems that have no calls."""
        if not self._mentioned:
            return []
        # A search is not told what a call will add to its result.
        called = {replace(problem, accumulate=False, bias=False, alignment=MAX_ALIGNMENT) for problem in self._calls}
        return [problem for problem in self._mentioned if problem not in called and problem not in self._calls]

    def add_platform(self, cudnn_version: str | None = None, gpu: str | None = None) -> None:
        for names, name in ((self._cudnn_versions, cudnn_version), (self._gpus, gpu)):
            if name and len(names) < _MOST_NAMES:
                names[name] = None

    def merge(self, other: "Tally") -> None:
        """Adds everything from another tally but its warnings, which belong to one file."""
        for problem, calls in other._calls.items():
            self.add(problem, calls.count, calls.ran)
            for label in calls.labels:
                self.add(problem, 0, label=label)
        for problem in other._mentioned:
            self.mention(problem)
        self._cudnn_versions |= other._cudnn_versions
        self._gpus |= other._gpus

    def workload(self, kind: str, warnings: Iterable[str]) -> Workload:
        return Workload(kind, self.items(), tuple(warnings), tuple(self._cudnn_versions), tuple(self._gpus))

    def warn(self, line: int | None, cause: str, *, important: bool = False) -> None:
        """Records a warning. An important one, such as that the file is cut off, is kept when others no longer are."""
        cause = printable(cause)
        if cause in self._causes or len(self._causes) < _MOST_WARNINGS * (2 if important else 1):
            first, times = self._causes.get(cause, (line, 0))
            self._causes[cause] = first, times + 1
        else:
            self._other_warnings += 1

    def items(self) -> tuple[Item, ...]:
        called = tuple(
            Item(problem, calls.count, calls.ran, printable(", ".join(calls.labels), _LONGEST_LABEL))
            for problem, calls in self._calls.items()
        )
        return called + tuple(Item(problem, 1) for problem in self.only_mentioned())

    def warnings(self) -> tuple[str, ...]:
        by_line = sorted(self._causes.items(), key=lambda entry: entry[1][0] or math.inf)
        warnings = [_place(line, times) + cause for cause, (line, times) in by_line]
        if self._other_warnings:
            warnings.append(f"and {self._other_warnings:,} more warnings, with other causes")
        return tuple(warnings)


def _check_problems(count: int) -> None:
    if count > MOST_PROBLEMS:
        raise ArgumentError(f"there are more than {MOST_PROBLEMS:,} distinct problems; split the file")


def _place(line: int | None, times: int) -> str:
    if line is None:
        return ""
    return f"line {line}: " if times == 1 else f"line {line} and {times - 1:,} more: "
