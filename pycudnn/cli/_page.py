"""This module renders a search report from page.html, as one page with no script and nothing to fetch."""

from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from pycudnn.cli import _advice, _charts, _formatting, _glossary
from pycudnn.cli._report import Report
from pycudnn.cli._terminal import shown


def page(report: Report) -> str:
    templates = Environment(
        loader=PackageLoader("pycudnn.cli", "."),
        autoescape=True,
        finalize=_as_text,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    return templates.get_template("page.html").render(
        report=report,
        formatting=_formatting,
        charts=_charts,
        terms=list(_glossary.terms(report.findings)),
        steps=_advice.next_steps(report),
    )


def _as_text(value: Any) -> Any:
    """Formats a value for the page. It escapes control characters, which HTML escaping leaves as they are."""
    if isinstance(value, float):
        return f"{value:.2f}"
    return shown(value) if isinstance(value, str) and not isinstance(value, Markup) else value
