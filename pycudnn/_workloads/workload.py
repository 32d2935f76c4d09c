"""This module defines a workload, which is what reading some files gives."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from pycudnn.problem import Problem

REPORT = "search report"


@dataclass(frozen=True)
class Item:
    """An item is one pass of one convolution, with the number of its calls.

    Attributes:
        ran: how often each candidate is shown to have run, the most recently used last.
        label: the models or layers that the file names for it.
    """

    problem: Problem
    count: int
    ran: Mapping[str, int] = field(default_factory=dict)
    label: str = ""


@dataclass(frozen=True)
class Workload:
    """A workload holds the distinct problems of some files, in order of appearance.

    Attributes:
        kind: what the files are, in words for people.
        warnings: what the files hold but was left out, or was counted as something slightly different.
        cudnn_versions: the versions that made the calls in a cuDNN log, such as "9.19.0".
        gpus: the names of the devices that those calls show.
    """

    kind: str
    items: tuple[Item, ...]
    warnings: tuple[str, ...] = ()
    cudnn_versions: tuple[str, ...] = ()
    gpus: tuple[str, ...] = ()

    @property
    def is_report(self) -> bool:
        """Says whether every file is a report that `pycudnn search` saved."""
        return self.kind == REPORT
