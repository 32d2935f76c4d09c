"""A search report in the terminal."""

from pycudnn.cli import _wording
from pycudnn.cli._findings import Finding
from pycudnn.cli._report import Report
from pycudnn.cli._terminal import print_table, say


def print_report(report: Report, top: int | None) -> None:
    say(_wording.setting(report.card.name, report.versions), "bold")
    if report.source:
        say(_wording.contents(report))
    for caution in _wording.cautions(report):
        say(caution, "yellow")
    for rank, finding in enumerate(report.findings, 1):
        say()
        say(f"{rank}. {_wording.title(finding.item)}" if report.source else finding.item.problem.direction, "bold")
        _print_finding(finding, top, report.options.workspace_limit)
    # The summary comes last, where a terminal leaves it in view.
    if report.source and report.findings:
        say()
        _print_summary(report)
    if troubles := list(_wording.troubles(report)):
        say()
        for trouble in troubles:
            say(trouble, "red")


def _print_finding(finding: Finding, top: int | None, workspace_limit: int) -> None:
    table = _wording.candidate_table(finding, top)
    if table.rows:
        print_table(table)
    if hidden := len(finding.usable) - len(table.rows):
        say(f"  and {hidden} more; --top lists them", "dim")
    remarks = list(_wording.remarks(finding))
    width = max((len(heading) for heading, _ in remarks), default=0)
    for heading, text in remarks:
        say(f"  {heading:<{width}}  {' '.join(text.split())}", "red" if heading == "failed" else None)
    for status, names, reason in _wording.passed_over(finding, workspace_limit):
        who = " and ".join(names) if len(names) <= 2 else f"{names[0]} and {len(names) - 1} more"
        say(f"  {status}: {who}: {' '.join(reason.split())}", "red" if status == "wrong" else "dim")


def _print_summary(report: Report) -> None:
    say("By time to be saved" if report.card.timed else "Passes", "bold")
    print_table(_wording.workload_table(report))
    compared, baseline_us, best_us = _wording.totals(report)
    if compared:
        scope = "All calls" if compared == len(report.findings) else f"The calls of {compared} of these passes"
        say(
            f"{scope}: {_wording.baseline_name(report)} {_wording.duration(baseline_us)}, "
            f"best {_wording.duration(best_us)}, {_wording.ratio(baseline_us, best_us)}",
            "bold",
        )
