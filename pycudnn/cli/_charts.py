"""The page's charts: time per pass, and time against workspace."""

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate
from xml.etree.ElementTree import Element

from pycudnn import SearchResult
from pycudnn.cli import _wording
from pycudnn.cli._findings import Finding, is_usable
from pycudnn.cli._markup import element

# The plot's edges within a 640 by 260 picture. No workspace at all has a place of its own, left of the log scale.
_LEFT, _ZERO, _LOG_START, _RIGHT, _TOP, _BOTTOM = 66, 90, 140, 612, 14, 218


def legend(*entries: tuple[str, str]) -> Element:
    keys = (element("span", element("i", class_=f"key {kind}"), text) for kind, text in entries)
    return element("p", *keys, class_="legend")


def time_per_pass(findings: Sequence[Finding]) -> Element:
    """Two bars a pass, for all of its calls: the baseline and the best."""
    longest = max(each.item.count * max(each.baseline_us or 0, each.best_us or 0) for each in findings) or 1.0

    def bar(kind: str, time_us: float | None, count: int) -> Element:
        if time_us is None:
            return element("div", element("span", "not timed"), class_="bar")
        length = element("i", class_=kind, style=f"width:{85 * count * time_us / longest:.2f}%")
        return element("div", length, element("span", _wording.duration(count * time_us)), class_="bar")

    rows = []
    for rank, each in enumerate(findings, 1):
        rows.append(element("a", f"{rank}. {_wording.title(each.item)}", href=f"#pass{rank}"))
        count = each.item.count
        rows.append(element("div", bar("baseline", each.baseline_us, count), bar("best", each.best_us, count)))
    return element("div", *rows, class_="bars")


def time_against_workspace(finding: Finding, limit: int) -> Element | None:
    """Both scales are logarithmic. The line is the best time to be had within each workspace."""
    results = dict.fromkeys([*finding.candidates, *([finding.ran] if finding.ran else [])])
    points = [(result, result.time_us) for result in results if result.time_us]
    if not points:
        return None
    time_ticks = _time_ticks([time_us for _, time_us in points])
    size_ticks = _size_ticks([result.workspace_bytes for result, _ in points])

    def x_of(nbytes: int) -> float:
        return _placed(nbytes, size_ticks, _LOG_START, _RIGHT) if nbytes else _ZERO

    def y_of(time_us: float) -> float:
        return _placed(time_us, time_ticks, _BOTTOM, _TOP)

    parts = [element("text", "workspace", x=(_LEFT + _RIGHT) / 2, y=_BOTTOM + 36, text_anchor="middle")]
    for tick in time_ticks:
        label = f"{tick / 1e3:g} ms" if tick >= 1e3 else f"{tick:g} us"
        parts.append(element("line", x1=_LEFT, x2=_RIGHT, y1=y_of(tick), y2=y_of(tick), class_="grid"))
        parts.append(element("text", label, x=_LEFT - 8, y=y_of(tick) + 4, text_anchor="end"))
    for nbytes in (0, *size_ticks):
        label = _wording.size(nbytes).replace(".0", "")
        parts.append(element("line", x1=x_of(nbytes), x2=x_of(nbytes), y1=_TOP, y2=_BOTTOM, class_="grid"))
        parts.append(element("text", label, x=x_of(nbytes), y=_BOTTOM + 18, text_anchor="middle"))
    if size_ticks[0] <= limit <= size_ticks[-1]:
        parts.append(element("line", x1=x_of(limit), x2=x_of(limit), y1=_TOP, y2=_BOTTOM, class_="limit"))
        parts.append(element("text", "limit", x=x_of(limit) - 4, y=_TOP + 12, text_anchor="end"))
    if usable := sorted((x_of(each.workspace_bytes), y_of(time_us)) for each, time_us in points if is_usable(each)):
        lowest = accumulate((y for _, y in usable), max)
        steps = "".join(f"H{x:.1f}V{y:.1f}" for (x, _), y in zip(usable, lowest, strict=True))
        parts.append(element("path", d=f"M{usable[0][0]:.1f} {usable[0][1]:.1f}{steps}H{_RIGHT}", class_="front"))
    # What matters most is drawn last, on top.
    for kind, radius in (("other", 3.5), ("excluded", 3.5), ("baseline", 7.5), ("best", 5)):
        for result, time_us in points:
            if kind in _kinds(result, finding):
                about = f"{result.name}: {_wording.duration(time_us)}, {_wording.size(result.workspace_bytes)}"
                place = {"cx": x_of(result.workspace_bytes), "cy": y_of(time_us), "r": radius}
                parts.append(element("circle", element("title", about), class_=kind, **place))
    return element("svg", *parts, viewBox="0 0 640 260", role="img", aria_label="Time against workspace")


def _kinds(result: SearchResult, finding: Finding) -> Iterator[str]:
    yield "other" if is_usable(result) else "excluded"
    if result == finding.baseline:
        yield "baseline"
    if result == finding.best:
        yield "best"


def _placed(value: float, ticks: Sequence[float], start: float, end: float) -> float:
    return start + (end - start) * math.log(value / ticks[0]) / math.log(ticks[-1] / ticks[0])


def _time_ticks(times: Sequence[float]) -> list[float]:
    """Round numbers from below the least to above the most."""
    least, most = min(times) / 1.05, max(times) * 1.05
    digits = (1, 2, 5) if most / least < 200 else (1,)
    powers = range(math.floor(math.log10(least)) - 1, math.ceil(math.log10(most)) + 1)
    ticks = [digit * 10.0**power for power in powers for digit in digits]
    first, last = max(tick for tick in ticks if tick <= least), min(tick for tick in ticks if tick >= most)
    return [tick for tick in ticks if first <= tick <= last]


def _size_ticks(sizes: Sequence[int]) -> list[int]:
    """At most seven powers of two that span the sizes other than zero."""
    exponents = [math.log2(nbytes) for nbytes in sizes if nbytes] or [20.0]
    low = math.floor(min(exponents))
    span = max(math.ceil(max(exponents)) - low, 1)
    step = math.ceil(span / 6)
    return [1 << exponent for exponent in range(low, low + span + step, step)]
