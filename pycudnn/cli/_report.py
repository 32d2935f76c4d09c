"""This module searches many problems, and turns the report into the JSON that docs/reference/command.md describes."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from pycudnn import Options, SearchResult
from pycudnn._display.progress import progress
from pycudnn._workloads import Item, describe
from pycudnn._workloads.reports import FORMAT, item_data, versions
from pycudnn.cli import _errata
from pycudnn.cli._card import Card
from pycudnn.cli._findings import Cost, Finding, analyse
from pycudnn.cli._variants import variants

INTERRUPTED = "interrupted"
# This applies where progress goes to a log and not to a terminal.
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
    # These are the command's arguments, as they were typed.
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
    report = Report(job, card, versions())
    searched = set()
    try:
        with progress(len(items), _SECONDS_BETWEEN_LINES if source else math.inf) as announce:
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
        "pending": [item_data(item) for item in report.pending],
    }


def _source_data(source: Source) -> dict[str, Any]:
    return {"notes" if name == "warnings" else name: value for name, value in asdict(source).items()}


def _finding_data(finding: Finding) -> dict[str, Any]:
    return item_data(finding.item) | {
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
