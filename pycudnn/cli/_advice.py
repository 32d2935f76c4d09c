"""This module writes the next steps at the end of a report, as lines to paste."""

import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pycudnn._conv.families.cudnn import errata_file, graph
from pycudnn._display import units
from pycudnn.cli import _errata
from pycudnn.cli._findings import Finding
from pycudnn.cli._report import Report
from pycudnn.options import DEFAULT_OPTIONS

_STORE, _ERRATA = "tuning", "errata.json"


class Step(NamedTuple):
    text: str
    lines: Sequence[str] = ()


def next_steps(report: Report) -> Iterator[Step]:
    job = report.job
    needs_store = job.source is not None and job.store is None
    if not report.card.timed:
        yield Step("Run this where the GPU is, to time the candidates:", [_again(report, needs_store)])
    elif report.stopped:
        yield Step("Search again, to finish; a store keeps the passes that are done:", [_again(report, not job.store)])
    elif not any(finding.best for finding in report.findings):
        yield Step("No candidate can be used. Check the installation:", ["pycudnn doctor"])
    else:
        if needs_store:
            yield Step("Keep the winners in a store:", [_again(report, needs_store)])
        yield from _in_a_job(report, job.store or Path(_STORE).absolute()) if job.source else _pinning(report)
        yield from _without_pycudnn(report)


def _again(report: Report, with_store: bool, *more: str) -> str:
    return shlex.join(["pycudnn", *report.job.arguments, *["--store", _STORE] * with_store, *more])


def _options_line(report: Report, **fields: Any) -> str:
    """Returns code for an Options with these fields and the search's own, since a result holds only for those."""
    names = ("algorithm", "allow_tf32", "deterministic", "workspace_limit")
    changed = {name: getattr(report.job.options, name) for name in names}
    changed = {name: value for name, value in changed.items() if value != getattr(DEFAULT_OPTIONS, name)}
    return f"pycudnn.Options({', '.join(f'{name}={value!r}' for name, value in (changed | fields).items())})"


def _pinning(report: Report) -> Iterator[Step]:
    names = {finding.item.problem.direction: finding.best.name for finding in report.findings if finding.best}
    yield Step(
        "Pin the best: pass these options to pycudnn's functions, or to a Plan, for this convolution.",
        ["import pycudnn", f"options = {_options_line(report, algorithm=names)}"],
    )


def _in_a_job(report: Report, store: Path) -> Iterator[Step]:
    options = report.job.options
    if options.algorithm or options.deterministic or options.workspace_limit != DEFAULT_OPTIONS.workspace_limit:
        enable = f"pycudnn.torch.enable({_options_line(report, store=str(store))})"
    else:
        yield Step("Name the store where the job runs:", [f"export PYCUDNN_STORE={shlex.quote(str(store))}"])
        enable = "pycudnn.torch.enable()"
    yield Step("Put this at the top of the PyTorch job:", ["import pycudnn.torch", enable])


def _without_pycudnn(report: Report) -> Iterator[Step]:
    if report.job.errata is None:
        if any(map(_has_a_better_engine, report.findings)):
            text = "Or leave the job as it is, and write a file that keeps PyTorch from wrong and slow engines:"
            yield Step(text, [_again(report, False, "--errata", _ERRATA)])
    elif not report.blocks:
        yield Step("The errata file gains no rule: no engine is wrong, and blocking slow ones would not surely help.")
    else:
        engines = units.counted(len(report.blocks), "engine")
        yield Step(
            f"Or leave the job as it is, and keep PyTorch from {engines} in layers of every shape:",
            [f"export {errata_file.VARIABLE}={shlex.quote(str(report.job.errata))}"],
        )


def _has_a_better_engine(finding: Finding) -> bool:
    if not (ran := finding.ran) or not graph.engine_of(ran.name):
        return False
    engines = (each for each in finding.usable if graph.engine_of(each.name))
    return ran.status == "wrong" or any(_errata.is_much_slower(ran, each) for each in engines)
