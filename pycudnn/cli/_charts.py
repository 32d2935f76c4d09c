"""This module lays out the page's two charts: time per pass, and time against workspace."""

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from pycudnn import SearchResult
from pycudnn._display import units
from pycudnn._display.page import Bar, bars
from pycudnn.cli._findings import Finding, is_usable

# The plot's edges within a 640 by 260 picture.
LEFT, RIGHT, TOP, BOTTOM = 66, 612, 14, 218
# No workspace at all has a place of its own, left of the log scale.
_ZERO, _LOG_START = 90, 140
# What matters most is drawn last, on top.
_RADII = {"other": 3.5, "excluded": 3.5, "baseline": 7.5, "best": 5.0}


class Dot(NamedTuple):
    kind: str
    x: float
    y: float
    radius: float
    label: str


class Plot(NamedTuple):
    # Each with its place on its axis.
    time_ticks: list[tuple[float, str]]
    size_ticks: list[tuple[float, str]]
    # Where the workspace limit lies, if that is in the picture.
    limit: float | None
    # The corners of the line that is the best time to be had within each workspace.
    front: list[tuple[float, float]]
    dots: list[Dot]


def time_per_pass(findings: Sequence[Finding]) -> list[tuple[Finding, list[Bar]]]:
    """Returns two bars for each pass, which show all of its calls with the baseline and with the best."""
    times = ({"baseline": each.baseline_us, "best": each.best_us} for each in findings)
    totals = [
        {kind: us and each.item.count * us for kind, us in row.items()}
        for each, row in zip(findings, times, strict=True)
    ]
    return list(zip(findings, bars(totals), strict=True))


def time_against_workspace(finding: Finding, limit: int) -> Plot | None:
    """Plots the timed candidates on logarithmic scales. Returns None if there are none."""
    results = dict.fromkeys([*finding.candidates, *([finding.ran] if finding.ran else [])])
    points = [(result, result.time_us) for result in results if result.time_us]
    if not points:
        return None
    time_ticks = _time_ticks([time_us for _, time_us in points])
    size_ticks = _size_ticks([result.workspace_bytes for result, _ in points])

    def x_of(nbytes: int) -> float:
        return _placed(nbytes, size_ticks, _LOG_START, RIGHT) if nbytes else _ZERO

    def y_of(time_us: float) -> float:
        return _placed(time_us, time_ticks, BOTTOM, TOP)

    def dot(kind: str, result: SearchResult, time_us: float) -> Dot:
        label = f"{result.name}: {units.duration(time_us)}, {units.size(result.workspace_bytes)}"
        return Dot(kind, x_of(result.workspace_bytes), y_of(time_us), _RADII[kind], label)

    usable = sorted((x_of(each.workspace_bytes), y_of(time_us)) for each, time_us in points if is_usable(each))
    return Plot(
        time_ticks=[(y_of(tick), f"{tick / 1e3:g} ms" if tick >= 1e3 else f"{tick:g} us") for tick in time_ticks],
        size_ticks=[(x_of(nbytes), units.size(nbytes).replace(".0", "")) for nbytes in (0, *size_ticks)],
        limit=x_of(limit) if size_ticks[0] <= limit <= size_ticks[-1] else None,
        front=list(accumulate(usable, lambda before, point: (point[0], max(before[1], point[1])))),
        dots=[dot(kind, *point) for kind in _RADII for point in points if kind in _kinds(point[0], finding)],
    )


def _kinds(result: SearchResult, finding: Finding) -> Iterator[str]:
    yield "other" if is_usable(result) else "excluded"
    if result == finding.baseline:
        yield "baseline"
    if result == finding.best:
        yield "best"


def _placed(value: float, ticks: Sequence[float], start: float, end: float) -> float:
    return start + (end - start) * math.log(value / ticks[0]) / math.log(ticks[-1] / ticks[0])


def _time_ticks(times: Sequence[float]) -> list[float]:
    """Returns round numbers from below the shortest time to above the longest."""
    least, most = min(times) / 1.05, max(times) * 1.05
    digits = (1, 2, 5) if most / least < 200 else (1,)
    powers = range(math.floor(math.log10(least)) - 1, math.ceil(math.log10(most)) + 1)
    ticks = [digit * 10.0**power for power in powers for digit in digits]
    first, last = max(tick for tick in ticks if tick <= least), min(tick for tick in ticks if tick >= most)
    return [tick for tick in ticks if first <= tick <= last]


def _size_ticks(sizes: Sequence[int]) -> list[int]:
    """Returns at most seven powers of two that span the sizes other than zero."""
    exponents = [math.log2(nbytes) for nbytes in sizes if nbytes] or [20.0]
    low = math.floor(min(exponents))
    span = max(math.ceil(max(exponents)) - low, 1)
    step = math.ceil(span / 6)
    return [1 << exponent for exponent in range(low, low + span + step, step)]
