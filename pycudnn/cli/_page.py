"""A search report as one HTML page, with no script and nothing to fetch. page.html is its template."""

from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from pycudnn.cli import _advice, _charts, _glossary, _wording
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
        wording=_wording,
        charts=_charts,
        terms=list(_glossary.terms(report.findings)),
        steps=_advice.next_steps(report),
    )


def _as_text(value: Any) -> Any:
    """Escaping leaves control characters as they are. A Markup is the template's own output."""
    if isinstance(value, float):
        return f"{value:.2f}"
    return shown(value) if isinstance(value, str) and not isinstance(value, Markup) else value
