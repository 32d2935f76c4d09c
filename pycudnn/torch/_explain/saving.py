"""Writes a report's convolutions in the format of a search report, which `pycudnn search` and `diff` read."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from typing import Any

from pycudnn._conv.operation import Convolution
from pycudnn._engine.search import SearchResult
from pycudnn._workloads import Item
from pycudnn._workloads.reports import FORMAT, item_data, versions
from pycudnn.errors import ArgumentError
from pycudnn.options import Options
from pycudnn.problem import Problem
from pycudnn.torch._explain.rows import Finding


def as_search_report(findings: Iterable[Finding], device: str, is_timed: bool, options: Options) -> dict[str, Any]:
    by_problem = defaultdict(list)
    for each in findings:
        if isinstance(each.of.operation, Convolution):
            by_problem[each.of.operation.problem].append(each)
    if not by_problem:
        raise ArgumentError("the model ran no convolution, so there is no workload to save")
    return {
        "format": FORMAT,
        "device": device,
        "timed": is_timed,
        "versions": versions(),
        "options": {"allow_tf32": options.allow_tf32, "deterministic": options.deterministic},
        "searches": [_search(problem, alike, is_timed) for problem, alike in by_problem.items()],
    }


def _search(problem: Problem, findings: Sequence[Finding], is_timed: bool) -> dict[str, Any]:
    count, label = sum(each.calls for each in findings), ", ".join(dict.fromkeys(each.of.module for each in findings))
    search: dict[str, Any] = item_data(Item(problem, count, label=label)) | {"candidates": []}
    if (choice := findings[0].choice) is None:
        return search
    time_us = min((each.pycudnn_us for each in findings if each.pycudnn_us), default=None)
    family, workspace_bytes = choice.name.partition(":")[0], choice.program.workspace_bytes
    result = asdict(SearchResult(choice.name, family, time_us, workspace_bytes, choice.deterministic, "ok", ""))
    return search | ({"ran": result, "ran_counts": {choice.name: count}} if is_timed else {"heuristic": result})
