"""This module renders a search report from page.html, as one page with no script and nothing to fetch."""

from pycudnn._display import units
from pycudnn._display.page import render
from pycudnn.cli import _advice, _charts, _formatting, _glossary
from pycudnn.cli._report import Report


def page(report: Report) -> str:
    return render(
        "pycudnn.cli",
        "page.html",
        report=report,
        formatting=_formatting,
        units=units,
        charts=_charts,
        terms=list(_glossary.terms(report.findings)),
        steps=_advice.next_steps(report),
    )
