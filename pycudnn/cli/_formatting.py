"""This module formats the text and tables of a search report, for both the terminal and the page."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from pycudnn import SearchResult
from pycudnn._display.text import Table
from pycudnn._display.units import counted, duration, ratio, size
from pycudnn._workloads import Item, describe
from pycudnn.cli import _errata
from pycudnn.cli._findings import Cost, Finding, is_usable
from pycudnn.cli._report import Report

_MOST_PASSES_NAMED = 10


def setting(device: str, versions: Mapping[str, str | None]) -> str:
    return f"{device}, cuDNN {versions.get('cudnn') or 'not found'}, NVRTC {versions.get('nvrtc') or 'not found'}"


def title(item: Item) -> str:
    return describe(item.problem) + (f" ({item.label})" if item.label else "")


def numbered(report: Report, finding: Finding) -> str:
    """Returns the heading of a pass, by which the report also refers to it."""
    if report.job.source is None:
        return finding.item.problem.direction
    rank = next(rank for rank, each in enumerate(report.findings, 1) if each is finding)
    return f"{rank}. {title(finding.item)}"


def contents(report: Report) -> str:
    """Returns a line that says what the files hold."""
    source, items = report.job.source, report.job.items
    assert source is not None
    calls = counted(sum(item.count for item in items), "call")
    return f"{source.file}: {source.kind}, {counted(len(items), 'pass', 'passes')}, {calls}"


def warnings(report: Report) -> Iterator[str]:
    """Yields the warnings that stand above the figures."""
    if report.card.warning:
        yield report.card.warning
    if not report.card.timed and (report.job.options.verify or report.job.store):
        yield "Without a GPU nothing is verified or stored either."
    if source := report.job.source:
        recorded = [f"cuDNN {each}" for each in source.cudnn_versions if each != report.versions["cudnn"]]
        here = [f"cuDNN {report.versions['cudnn'] or 'not found'}"] if recorded else []
        if other_gpus := [each for each in source.gpus if each != report.card.name]:
            recorded, here = recorded + other_gpus, [*here, report.card.name]
        if recorded:
            yield (
                f"The file was recorded with {' and '.join(recorded)}, and this search ran with {' and '.join(here)}. "
                "An engine's number may mean something else here."
            )
        yield from source.warnings


class Alert(NamedTuple):
    text: str
    # The passes that it is about, as `numbered` names them.
    passes: Sequence[str] = ()


def alerts(report: Report) -> Iterator[Alert]:
    """Yields what went wrong in this run, or in the run that the file recorded."""
    findings = report.findings

    def about(text: str, affected: Sequence[Finding]) -> Iterator[Alert]:
        if affected:
            names = [numbered(report, each) for each in affected[:_MOST_PASSES_NAMED]]
            names += [f"and {len(affected) - len(names):,} more"] * (len(affected) > len(names))
            yield Alert(f"In {counted(len(affected), 'pass', 'passes')}, {text}", names)

    def where_what_ran_is(*statuses: str) -> list[Finding]:
        return [each for each in findings if each.ran and each.ran.status in statuses]

    # What is too imprecise in float32 is so only without that option.
    is_tf32 = any(each.item.problem.dtype == "float32" for each in where_what_ran_is("precision"))
    hint = " --allow-tf32 admits TF32." * (is_tf32 and not report.job.options.allow_tf32)
    refused = where_what_ran_is("precision", "blocked", "wrong")
    yield from about(f"pycudnn refuses what ran: it may be imprecise or wrong.{hint}", refused)
    yield from about("what ran cannot be built here.", where_what_ran_is("unsupported"))
    wrong = [each for each in findings if any(result.status == "wrong" for result in each.candidates)]
    yield from about("a candidate gave wrong values.", wrong)
    yield from about("the search failed.", [each for each in findings if each.failure])
    if report.stopped:
        yield Alert(f"Stopped after {len(findings)} of {len(report.job.items)} passes: {report.stopped}.")


def baseline_name(report: Report) -> str:
    shown = {bool(finding.item.ran) for finding in report.findings}
    return "ran" if shown == {True} else "ran or heuristic" if True in shown else "heuristic"


def totals(report: Report) -> tuple[int, float, float]:
    """Returns how many passes have both times, and the total time of their calls with the baseline and the best."""
    both = [(each.item.count, each.baseline_us, each.best_us) for each in report.findings]
    times = [(count * baseline, count * best) for count, baseline, best in both if baseline and best]
    return len(times), sum(pair[0] for pair in times), sum(pair[1] for pair in times)


def workload_table(report: Report) -> Table:
    baseline = baseline_name(report)
    rows = [
        (
            str(rank),
            f"{finding.item.count:,}",
            duration(finding.baseline_us),
            duration(finding.best_us),
            ratio(finding.baseline_us, finding.best_us),
            duration(finding.saving_us),
            title(finding.item),
            _status_text(finding),
        )
        for rank, finding in enumerate(report.findings, 1)
    ]
    return Table(("#", "calls", baseline, "best", "speed-up", "saving", "pass", ""), rows, 6).without_empty_columns()


def _status_text(finding: Finding) -> str:
    if finding.failure or not finding.best:
        return "failed" if finding.failure else "nothing applies"
    if finding.baseline and finding.baseline.status != "ok":
        return f"{'ran' if finding.ran else 'heuristic'}: {finding.baseline.status}"
    return ""


def errata_table(report: Report) -> Table:
    """Lists the engines that the errata file blocks, and what PyTorch should run instead."""
    rows = []
    for _, finding, engine in report.blocks:
        instead = _errata.would_run(finding, report.blocks)
        times = duration(engine.time_us) or engine.status, duration(instead.time_us if instead else None)
        rows.append((*times, engine.name, instead.name if instead else "", numbered(report, finding)))
    return Table(("time", "then", "blocked", "runs instead", "found in"), rows, 2).without_empty_columns()


def candidate_table(finding: Finding, most: int | None = None) -> Table:
    rows = [
        (
            str(rank),
            duration(result.time_us) or "-",
            "" if result.spread_us is None else f"{result.spread_us:.2f} us",
            size(result.workspace_bytes),
            "" if result.build_seconds is None else f"{result.build_seconds * 1e3:.0f} ms",
            "" if result.error is None else f"{result.error:.1e}",
            "yes" if result.deterministic else "no",
            result.name,
        )
        for rank, result in enumerate(finding.usable[:most], 1)
    ]
    headings = ("#", "time", "spread", "workspace", "build", "error", "repeatable", "candidate")
    return Table(headings, rows, 6).without_empty_columns()


def comparisons(finding: Finding) -> Iterator[tuple[str, str]]:
    """Yields a heading and a line for the best candidate, and for each thing that it is compared with."""
    best = finding.best
    if finding.failure:
        yield "failed", finding.failure
    elif finding.refusal:
        yield "nothing applies", f"--algorithm: {finding.refusal}"
    if finding.ran:
        others = len(finding.item.ran) - 1
        yield "ran", _against(finding.ran, best) + (f"; the file shows {others} more before it" if others else "")
    if best and best.time_us is not None:
        copy = ratio(best.time_us, finding.copy_us)
        distance = f", {copy} a copy's {duration(finding.copy_us)}" if copy else ""
        yield "best", f"{best.name}: {duration(best.time_us)}{distance}"
        if finding.why_not_best:
            yield "search", f"picks {finding.chosen}, and so does a store: {finding.why_not_best}"
        if finding.heuristic:
            yield "heuristic", _against(finding.heuristic, best)
    if finding.workspace_cost:
        yield "workspace limit", _cost_text(finding.workspace_cost, names_within=False)
    if cost := finding.determinism_cost:
        yield "determinism", _cost_text(cost, names_within=cost.within != best)


def _against(result: SearchResult, best: SearchResult | None) -> str:
    facts = []
    if result.time_us is not None:
        is_best = best is not None and result.name == best.name
        slower = ratio(result.time_us, best.time_us if best else None)
        facts.append(duration(result.time_us) + (", the best" if is_best else f", {slower} the best" if slower else ""))
    if result.status != "ok":
        facts.append(f"passed over ({result.status}): {result.reason}")
    return f"{result.name}: {'; '.join(facts)}" if facts else result.name


def _cost_text(cost: Cost, names_within: bool) -> str:
    scope = f"timed {cost.timed} of the {cost.excluded} that it excludes"
    if cost.beyond is None:
        return f"cost unknown; {scope}"
    beyond = f"{cost.beyond.name} takes {duration(cost.beyond.time_us)} with {size(cost.beyond.workspace_bytes)}"
    if cost.within is None or cost.cost_us is None:
        return f"leaves nothing; {beyond}"
    if not cost.cost_us:
        return f"no cost found; {scope}"
    amount = f"costs {duration(cost.cost_us)} a call ({ratio(cost.within.time_us, cost.beyond.time_us)})"
    if names_within:
        return f"{amount}: {cost.within.name} takes {duration(cost.within.time_us)}"
    return f"{amount}: {beyond}; {scope}"


def passed_over(finding: Finding, workspace_limit: int) -> list[tuple[str, list[str], str]]:
    """Groups the unusable candidates by reason, and returns the status, names and reason of each group."""
    by_reason = defaultdict(list)
    for result in finding.candidates:
        if not is_usable(result):
            # Each has a size of its own in its reason.
            is_too_big = result.status == "workspace" and result.workspace_bytes > workspace_limit
            by_reason[result.status, "" if is_too_big else result.reason].append(result)
    return [
        (status, [each.name.removesuffix(":none") for each in results], reason or _needs(results))
        for (status, reason), results in by_reason.items()
    ]


def _needs(results: list[SearchResult]) -> str:
    least, most = (size(pick(each.workspace_bytes for each in results)) for pick in (min, max))
    return f"over the limit, with {least if least == most else f'{least} to {most}'}"
