"""This module prints a search report in the terminal."""

from pycudnn._display import units
from pycudnn._display.text import print_table, say
from pycudnn.cli import _advice, _formatting, _glossary
from pycudnn.cli._findings import Finding
from pycudnn.cli._report import Report


def print_report(report: Report, top: int | None) -> None:
    say(_formatting.setting(report.card.name, report.versions), "bold")
    if report.job.source:
        say(_formatting.contents(report))
    for warning in _formatting.warnings(report):
        say(warning, "yellow")
    for finding in report.findings:
        say()
        say(_formatting.numbered(report, finding), "bold")
        _print_finding(finding, top, report.job.options.workspace_limit)
    if terms := list(_glossary.terms(report.findings, top)):
        say()
        say("Terms", "bold")
        _print_terms(terms)
    # What matters most comes last, where a terminal leaves it in view.
    if report.job.source and report.findings:
        say()
        _print_summary(report)
    if report.blocks:
        say()
        say("Errata", "bold")
        print_table(_formatting.errata_table(report))
    for alert in _formatting.alerts(report):
        say()
        say(alert.text, "red")
        for name in alert.passes:
            say(f"  {name}")
    say()
    say("Next step", "bold")
    for step in _advice.next_steps(report):
        # The text is a comment, so that it does no harm if it is pasted with the lines.
        say(f"# {step.text}")
        for line in step.lines:
            say(line, "cyan")


def _print_terms(terms: list[tuple[str, str]]) -> None:
    width = max((len(term) for term, _ in terms), default=0)
    for term, text in terms:
        say(f"  {term:<{width}}  {' '.join(text.split())}")


def _print_finding(finding: Finding, top: int | None, workspace_limit: int) -> None:
    table = _formatting.candidate_table(finding, top)
    if table.rows:
        print_table(table)
    if hidden := len(finding.usable) - len(table.rows):
        say(f"  and {hidden} more; --top lists them", "dim")
    _print_terms(list(_formatting.comparisons(finding)))
    for status, names, reason in _formatting.passed_over(finding, workspace_limit):
        who = " and ".join(names) if len(names) <= 2 else f"{names[0]} and {len(names) - 1} more"
        say(f"  {status}: {who}: {' '.join(reason.split())}", "red" if status == "wrong" else "dim")


def _print_summary(report: Report) -> None:
    say("By time to be saved" if report.card.timed else "Passes", "bold")
    print_table(_formatting.workload_table(report))
    compared, baseline_us, best_us = _formatting.totals(report)
    if compared:
        scope = "All calls" if compared == len(report.findings) else f"The calls of {compared} of these passes"
        say(
            f"{scope}: {_formatting.baseline_name(report)} {units.duration(baseline_us)}, "
            f"best {units.duration(best_us)}, {units.ratio(baseline_us, best_us)}",
            "bold",
        )
