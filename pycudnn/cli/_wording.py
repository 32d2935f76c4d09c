"""The words and tables of a search report, which the terminal and the page share."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from pycudnn import SearchResult
from pycudnn._workloads import Item, describe
from pycudnn.cli._findings import Cost, Finding, is_usable
from pycudnn.cli._report import Report
from pycudnn.cli._terminal import Table


def duration(us: float | None) -> str:
    if us is None:
        return ""
    for unit, scale in (("s", 1e6), ("ms", 1e3)):
        if abs(us) >= 10 * scale:
            return f"{us / scale:.1f} {unit}"
    return f"{us:.1f} us"


def size(nbytes: int) -> str:
    for unit, shift in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if nbytes >> shift:
            return f"{nbytes / (1 << shift):.1f} {unit}"
    return f"{nbytes} B"


def ratio(time_us: float | None, other_us: float | None) -> str:
    return f"{time_us / other_us:.2f}x" if time_us and other_us else ""


def counted(number: int, one: str, many: str = "") -> str:
    return f"{number:,} {one if number == 1 else many or one + 's'}"


def setting(device: str, versions: Mapping[str, str | None]) -> str:
    return f"{device}, cuDNN {versions.get('cudnn') or 'not found'}, NVRTC {versions.get('nvrtc') or 'not found'}"


def title(item: Item) -> str:
    return describe(item.problem) + (f" ({item.label})" if item.label else "")


def contents(report: Report) -> str:
    """What the file holds."""
    assert report.source is not None
    items = [*(finding.item for finding in report.findings), *report.pending]
    calls = counted(sum(item.count for item in items), "call")
    return f"{report.source.file}: {report.source.kind}, {counted(len(items), 'pass', 'passes')}, {calls}"


def cautions(report: Report) -> Iterator[str]:
    """What to know before believing the figures."""
    if report.card.note:
        yield report.card.note
    if not report.card.timed and (report.options.verify or report.options._store_folder()):
        yield "Without a GPU nothing is verified or stored either."
    yield from report.source.notes if report.source else ()


def troubles(report: Report) -> Iterator[str]:
    """What went wrong during the run, or in the one that the file recorded."""
    findings = report.findings
    refused = [each.ran for each in findings if each.ran and each.ran.status in ("precision", "blocked", "wrong")]
    if refused:
        # What is too imprecise in float32 is so only without that option.
        float32 = (each.ran for each in findings if each.item.problem.dtype == "float32")
        is_tf32 = not report.options.allow_tf32 and any(ran and ran.status == "precision" for ran in float32)
        hint = " --allow-tf32 admits TF32." * is_tf32
        passes = counted(len(refused), "pass", "passes")
        yield f"In {passes}, pycudnn refuses what ran: it may be imprecise or wrong.{hint}"
    if lost := sum(each.ran is not None and each.ran.status == "unsupported" for each in findings):
        passes = counted(lost, "pass", "passes")
        yield f"In {passes}, what ran cannot be built here. The file may be from another GPU or cuDNN."
    if wrong := sum(result.status == "wrong" for each in findings for result in each.candidates):
        yield f"{counted(wrong, 'candidate')} gave wrong values."
    if failed := sum(bool(each.failure) for each in findings):
        yield f"The search failed for {counted(failed, 'pass', 'passes')}."
    if report.stopped:
        yield f"Stopped after {len(findings)} of {len(findings) + len(report.pending)} passes: {report.stopped}."


def baseline_name(report: Report) -> str:
    shown = {bool(finding.item.ran) for finding in report.findings}
    return "ran" if shown == {True} else "ran or heuristic" if True in shown else "heuristic"


def totals(report: Report) -> tuple[int, float, float]:
    """How many passes have both times, and the sum over their calls for the baseline and for the best."""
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
            _verdict(finding),
        )
        for rank, finding in enumerate(report.findings, 1)
    ]
    return Table(("#", "calls", baseline, "best", "speed-up", "saving", "pass", ""), rows, 6).without_empty_columns()


def _verdict(finding: Finding) -> str:
    if finding.failure or not finding.best:
        return "failed" if finding.failure else "nothing applies"
    if finding.baseline and finding.baseline.status != "ok":
        return f"{'ran' if finding.ran else 'heuristic'}: {finding.baseline.status}"
    return ""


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


def remarks(finding: Finding) -> Iterator[tuple[str, str]]:
    """The best and what it is compared with, each under a heading."""
    best = finding.best
    if finding.failure:
        yield "failed", finding.failure
    elif not finding.candidates:
        yield "nothing applies", "no candidate for this pass has the name that --algorithm gives"
    if finding.ran:
        others = len(finding.item.ran) - 1
        yield "ran", _against(finding.ran, best) + (f"; the file shows {others} more before it" if others else "")
    if best and best.time_us is not None:
        copy = ratio(best.time_us, finding.copy_us)
        distance = f", {copy} a copy's {duration(finding.copy_us)}" if copy else ""
        yield "best", f"{best.name}: {duration(best.time_us)}{distance}"
        if finding.chosen != best.name:
            yield "search", f"picks {finding.chosen}, and so does a store; pin the best to get it"
        if finding.heuristic:
            yield "heuristic", _against(finding.heuristic, best)
    if finding.workspace_cost:
        yield "workspace limit", _price(finding.workspace_cost, names_within=False)
    if cost := finding.determinism_cost:
        yield "determinism", _price(cost, names_within=cost.within != best)


def _against(result: SearchResult, best: SearchResult | None) -> str:
    facts = []
    if result.time_us is not None:
        is_best = best is not None and result.name == best.name
        slower = ratio(result.time_us, best.time_us if best else None)
        facts.append(duration(result.time_us) + (", the best" if is_best else f", {slower} the best" if slower else ""))
    if result.status != "ok":
        facts.append(f"passed over ({result.status}): {result.reason}")
    return f"{result.name}: {'; '.join(facts)}" if facts else result.name


def _price(cost: Cost, names_within: bool) -> str:
    scope = f"timed {cost.timed} of the {cost.excluded} that it excludes"
    if cost.beyond is None:
        return f"cost unknown; {scope}"
    beyond = f"{cost.beyond.name} takes {duration(cost.beyond.time_us)} with {size(cost.beyond.workspace_bytes)}"
    if cost.within is None or cost.cost_us is None:
        return f"leaves nothing; {beyond}"
    if not cost.cost_us:
        return f"no cost found; {scope}"
    price = f"costs {duration(cost.cost_us)} a call ({ratio(cost.within.time_us, cost.beyond.time_us)})"
    if names_within:
        return f"{price}: {cost.within.name} takes {duration(cost.within.time_us)}"
    return f"{price}: {beyond}; {scope}"


def passed_over(finding: Finding, workspace_limit: int) -> list[tuple[str, list[str], str]]:
    """The status, the names and the reason, once for each reason."""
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
