"""This module searches many problems, and turns the report into the JSON that docs/reference/command.md describes."""

import math
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Column

import pycudnn
from pycudnn import Options, SearchResult
from pycudnn._gpu import nvrtc
from pycudnn._workloads import Item, describe
from pycudnn.cli import _errata
from pycudnn.cli._card import Card
from pycudnn.cli._findings import Cost, Finding, analyse
from pycudnn.cli._terminal import say
from pycudnn.cli._variants import variants
from pycudnn.errors import UnavailableError
from pycudnn.problem import arguments_of

FORMAT = 1
INTERRUPTED = "interrupted"
# Where progress goes to a log and not to a terminal.
_SECONDS_BETWEEN_LINES = 20.0


@dataclass(frozen=True)
class Source:
    """A source describes the files from which the problems were read."""

    file: str
    kind: str
    warnings: tuple[str, ...]
    # What a cuDNN log says of where it was made.
    cudnn_versions: tuple[str, ...] = ()
    gpus: tuple[str, ...] = ()


@dataclass(frozen=True)
class Job:
    """A job is what the command was asked to do."""

    items: Sequence[Item]
    options: Options
    # None where the problem came from flags.
    source: Source | None
    # Where results are kept for a later program, and where an errata file goes.
    store: Path | None
    errata: Path | None
    # As they were typed.
    arguments: Sequence[str]


@dataclass
class Report:
    job: Job
    card: Card
    versions: dict[str, str | None]
    findings: list[Finding] = field(default_factory=list)
    # Why the run ended early, and what it did not reach.
    stopped: str = ""
    pending: Sequence[Item] = ()
    blocks: Sequence[_errata.Block] = ()


def run(job: Job, card: Card) -> Report:
    """Searches each problem and sorts them by the time to be saved. If it is stopped, it returns what is finished."""
    items, options, source = job.items, job.options, job.source
    versions = {"cudnn": _version(pycudnn.cudnn.version), "nvrtc": _version(nvrtc.version)}
    report = Report(job, card, {"pycudnn": pycudnn.__version__, **versions})
    searched = set()
    try:
        with _progress(len(items), may_log=source is not None) as announce:
            for done, item in enumerate(items):
                announce(done, describe(item.problem))
                searched.add(item.problem)
                also_stored = variants(item.problem, options, searched) if source and job.store and card.timed else ()
                report.findings.append(finding := analyse(item, options, card, also_stored, bool(job.errata)))
                if finding.failure and (fault := card.fault()):
                    report.stopped = f"{fault} left the CUDA context unusable"
                    break
    except KeyboardInterrupt:
        report.stopped = INTERRUPTED
    report.pending = items[len(report.findings) :]
    if source:
        report.findings.sort(
            key=lambda each: (each.saving_us or 0, each.item.count * (each.best_us or 0)), reverse=True
        )
    if job.errata:
        report.blocks = _errata.blocks_for(report.findings)
    return report


@contextmanager
def _progress(total: int, may_log: bool) -> Iterator[Callable[[int, str], None]]:
    if sys.stderr.isatty():
        # In a narrow terminal it is the description that gets cut.
        description = TextColumn("{task.description}", markup=False, table_column=Column(ratio=1, no_wrap=True))
        columns = (MofNCompleteColumn(), BarColumn(12), TimeElapsedColumn(), description)
        with Progress(*columns, console=Console(stderr=True), transient=True, expand=True) as bar:
            task = bar.add_task("", total=total)
            yield lambda done, text: bar.update(task, completed=done, description=text, refresh=True)
        return
    last = time.monotonic()

    def log(done: int, text: str) -> None:
        nonlocal last
        if may_log and time.monotonic() - last >= _SECONDS_BETWEEN_LINES:
            say(f"pycudnn: {done}/{total} done; now {text}", stderr=True)
            last = time.monotonic()

    yield log


def _version(read: Callable[[], tuple[int, ...]]) -> str | None:
    try:
        return ".".join(map(str, read()))
    except UnavailableError:
        return None


def as_data(report: Report) -> dict[str, Any]:
    names = ("allow_tf32", "workspace_limit", "verify", "deterministic", "algorithm")
    return {
        "format": FORMAT,
        "device": report.card.name,
        "timed": report.card.timed,
        "note": report.card.warning,
        "versions": report.versions,
        "options": {name: getattr(report.job.options, name) for name in names},
        "workload": _source_data(report.job.source) if report.job.source else None,
        "stopped": report.stopped,
        "searches": [_finding_data(finding) for finding in report.findings],
        "errata": [block.rule._asdict() for block in report.blocks] if report.job.errata else None,
        "pending": [_item_data(item) for item in report.pending],
    }


def _source_data(source: Source) -> dict[str, Any]:
    return {"notes" if name == "warnings" else name: value for name, value in asdict(source).items()}


def _item_data(item: Item) -> dict[str, Any]:
    return {"problem": arguments_of(item.problem), "count": item.count, "label": item.label}


def _finding_data(finding: Finding) -> dict[str, Any]:
    return _item_data(finding.item) | {
        "failure": finding.failure,
        "best": result_data(finding.best),
        "chosen": finding.chosen,
        "why_not_best": finding.why_not_best,
        "heuristic": result_data(finding.heuristic),
        "ran": result_data(finding.ran),
        "ran_counts": dict(finding.item.ran),
        "saving_us": finding.saving_us,
        "copy_us": finding.copy_us,
        "workspace_cost": _cost_data(finding.workspace_cost),
        "determinism_cost": _cost_data(finding.determinism_cost),
        "candidates": [result_data(result) for result in finding.candidates],
    }


def _cost_data(cost: Cost | None) -> dict[str, Any] | None:
    if cost is None:
        return None
    return asdict(cost) | {"within": result_data(cost.within), "beyond": result_data(cost.beyond)}


def result_data(result: SearchResult | None) -> dict[str, Any] | None:
    if result is None:
        return None
    # JSON has no NaN.
    return asdict(result) | {"error": result.error if math.isfinite(result.error or 0) else None}
