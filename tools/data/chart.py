"""The README's chart: for each layer, the time of pycudnn, of PyTorch and of a copy."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullLocator

from tools.data.layers import FORMATS
from tools.data.results import layer_totals

# The key of a time in a benchmark's row: its label, and how it is marked.
_SERIES: dict[str, tuple[str, dict[str, Any]]] = {
    "copy_us": ("a copy of the same bytes", {"marker": "|", "color": "#222222", "s": 70, "zorder": 4}),
    "us": ("pycudnn", {"marker": "o", "color": "#1b7837", "s": 24, "zorder": 3}),
    "torch_us": ("PyTorch", {"marker": "D", "color": "#e66101", "s": 18, "zorder": 3}),
}


def draw(rows: Sequence[dict[str, Any]], setting: str, path: Path) -> None:
    """One panel per format. A layer's passes are added up, and the layers with most to gain come last."""
    formats = dict.fromkeys(row["format"] for row in rows)
    totals = {name: layer_totals([row for row in rows if row["format"] == name]) for name in formats}
    first = next(iter(totals.values()))
    layers = sorted(first, key=lambda layer: first[layer]["torch_us"] / first[layer]["us"])

    figure = Figure(figsize=(2.6 + 3.7 * len(totals), 1.3 + 0.17 * len(layers)), layout="constrained")
    panels = figure.subplots(1, len(totals), sharex=True, sharey=True, squeeze=False)[0]
    for panel, (name, of_format) in zip(panels, totals.items(), strict=True):
        times = {key: [of_format[layer][key] for layer in layers] for key in _SERIES}
        places = range(len(layers))
        panel.hlines(places, times["us"], times["torch_us"], color="#cccccc", linewidth=2)
        for key, (label, style) in _SERIES.items():
            panel.scatter(times[key], places, label=label, **style)
        panel.set(xscale="log", ylim=(len(layers) - 0.3, -0.7))
        panel.set_title(" ".join(FORMATS[name]).replace("_", "-"), fontsize=10)
        panel.set_yticks(places, [_short(layer) for layer in layers])
        panel.xaxis.set_major_formatter(
            FuncFormatter(lambda us, _: f"{us / 1000:g} ms" if us >= 1000 else f"{us:g} µs")
        )
        panel.xaxis.set_minor_locator(NullLocator())
        panel.tick_params(length=0, labelsize=8)
        panel.grid(axis="x", color="#e8e8e8")
        panel.set_axisbelow(True)
        panel.spines[:].set_visible(False)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False)
    figure.supxlabel(f"Device time of each layer's passes together. {setting}", fontsize=8)
    with matplotlib.rc_context({"svg.hashsalt": "pycudnn"}):  # The same rows give the same file.
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def _short(layer: str) -> str:
    """The input and the filter's taps, with the geometry that is not the usual one."""
    x_shape, w_shape, *rest = layer.split()
    unusual = (part for part in rest if part[0] in "sdt" and part not in ("s1", "d1"))
    return " ".join([x_shape, "k" + w_shape.split("x", 2)[2], *unusual])
