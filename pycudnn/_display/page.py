"""Renders HTML with no script and nothing to fetch. Templates share page.css and the macros of parts.html."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from pycudnn._display.text import shown
from pycudnn._display.units import duration


class Bar(NamedTuple):
    kind: str
    # This is its share of the chart's width, or None if it was not timed.
    percent: float | None
    label: str


def bars(groups: Sequence[Mapping[str, float | None]]) -> list[list[Bar]]:
    """Takes groups of times by their kind, and returns their bars on one scale."""
    longest = max((us or 0 for group in groups for us in group.values()), default=0) or 1.0
    return [
        [
            Bar(kind, None, "not timed") if us is None else Bar(kind, 85 * us / longest, duration(us))
            for kind, us in group.items()
        ]
        for group in groups
    ]


def render(package: str, template: str, **values: Any) -> str:
    templates = Environment(
        loader=ChoiceLoader([PackageLoader(each, ".") for each in (package, "pycudnn._display")]),
        autoescape=True,
        finalize=_as_text,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    return templates.get_template(template).render(values)


def _as_text(value: Any) -> Any:
    """Formats a value for the page. It escapes control characters, which HTML escaping leaves as they are."""
    if isinstance(value, float):
        return f"{value:.2f}"
    return shown(value) if isinstance(value, str) and not isinstance(value, Markup) else value
