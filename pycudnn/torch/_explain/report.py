"""A `Report` is what `explain` returns. It shows as text, and as a chart and tables in a notebook."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from pycudnn._core.files import write_file
from pycudnn._display.page import bars, render
from pycudnn._display.text import Table
from pycudnn._display.units import counted, duration, ratio
from pycudnn.options import Options
from pycudnn.torch._explain.rows import Finding, LayoutChange, layers_of
from pycudnn.torch._explain.saving import as_search_report

# A smaller speed-up is within the noise of a few steps.
_LEAST_GAIN = 1.03
# If the eager step changes by more between the start and the end, the report warns of that.
_MOST_DRIFT = 1.25
_LAYERS_IN_CHART = 10
_ENABLE = "pycudnn.torch.enable()"
_COMPILE = 'model = torch.compile(model, backend="pycudnn")'


class Report:
    """Says where one step of a model goes. Every time is in microseconds, and None if it was not measured.

    Attributes:
        layers: a row for each convolution and norm, in the order in which they ran.
        layout_changes: a row for each place where an image changed its layout.
        eager_us, enabled_us: the whole step by the wall clock, without and with `enable()`.
    """

    def __init__(
        self,
        device: str,
        has_backward: bool,
        options: Options,
        findings: Sequence[Finding],
        layout_changes: Sequence[LayoutChange],
        eager_us: float | None = None,
        enabled_us: float | None = None,
        first_eager_us: float | None = None,
    ) -> None:
        self.device, self.has_backward = device, has_backward
        self.layers, self.layout_changes = layers_of(findings), list(layout_changes)
        self.eager_us, self.enabled_us, self._first_eager_us = eager_us, enabled_us, first_eager_us
        self._taken = [each for each in findings if each.choice]
        self._findings, self._options = findings, options

    @property
    def untouched_share(self) -> float | None:
        """Returns the share of the eager step that is not spent in the kernels that `enable()` replaces."""
        taken_us = sum(each.calls * (each.torch_us or 0) for each in self._taken)
        return max(1 - taken_us / self.eager_us, 0.0) if self.eager_us else None

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the convolutions as a workload that `pycudnn search` and `pycudnn diff` read."""
        data = as_search_report(self._findings, self.device, self.eager_us is not None, self._options)
        write_file(Path(os.path.realpath(Path(path).expanduser())), json.dumps(data, indent=1) + "\n")

    def __repr__(self) -> str:
        lines = [self._setting()]
        for title, table in self._tables():
            lines += ["", title, *table.lines()]
        lines += ["", *self._totals()]
        for text, line in self._advice():
            lines += ["", text, *([f"  {line}"] if line else [])]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        timed = (each for each in self.layers if each.torch_us)
        longest = sorted(timed, key=lambda each: each.torch_us or 0, reverse=True)[:_LAYERS_IN_CHART]
        times = [{"baseline": each.torch_us, "best": each.pycudnn_us, "floor": each.floor_us} for each in longest]
        return render(
            "pycudnn.torch._explain",
            "report.html",
            setting=self._setting(),
            figures=self._figures(),
            chart=list(zip(longest, bars(times), strict=True)),
            tables=self._tables(),
            totals=list(self._totals()),
            advice=self._advice(),
        )

    def _setting(self) -> str:
        step = "forward and backward" if self.has_backward else "forward only"
        if self.eager_us is None:
            return f"One step, {step}, planned for {self.device}. Nothing was timed: the model is not on a GPU."
        return f"One step, {step}, on {self.device}"

    def _figures(self) -> dict[str, str]:
        if self.untouched_share is None:
            return {}
        return {
            "eager step": duration(self.eager_us),
            "under enable()": duration(self.enabled_us),
            "speed-up": ratio(self.eager_us, self.enabled_us),
            "not touched": f"{self.untouched_share:.0%}",
        }

    def _tables(self) -> Iterator[tuple[str, Table]]:
        if self.layers:
            headings = "torch", "pycudnn", "floor", "speed-up", "calls", "module", "kind", "shape", "algorithm"
            repeats = any(each.calls > 1 for each in self.layers)
            rows = [
                (
                    *map(duration, (each.torch_us, each.pycudnn_us, each.floor_us)),
                    ratio(each.torch_us, each.pycudnn_us),
                    str(each.calls) * repeats,
                    *(each.name, each.kind, each.shape),
                    " / ".join(map(_brief, filter(None, (each.algorithm, each.backward_algorithm)))),
                )
                for each in self.layers
            ]
            yield "Layers", Table(headings, rows, 5).without_empty_columns()
        if self.layout_changes:
            changes = [
                (
                    *(duration(each.cost_us), str(each.calls), each.name, each.operator, each.direction),
                    *("x".join(map(str, each.shape)), each.layout),
                )
                for each in self.layout_changes
            ]
            titles = "cost", "calls", "module", "operator", "pass", "shape", "becomes"
            yield "Changes of layout", Table(titles, changes, 2).without_empty_columns()

    def _totals(self) -> Iterator[str]:
        if not self.layers:
            yield "The model ran no convolution, and no batch, group or instance norm."
        for kind in dict.fromkeys(each.kind for each in self.layers):
            layers = [each for each in self.layers if each.kind == kind]
            times = ((each.torch_us, each.pycudnn_us, each.floor_us) for each in layers)
            timed = [row for row in times if None not in row]
            sums = (duration(sum(filter(None, column))) for column in zip(*timed, strict=True))
            figures = ": torch {}, pycudnn {}, floor {}".format(*sums) if timed else ""
            yield counted(len(timed or layers), kind) + figures
        if changes := self.layout_changes:
            cost = f": {duration(sum(each.cost_us or 0 for each in changes))}" if self.eager_us else ""
            yield counted(sum(each.calls for each in changes), "change of layout", "changes of layout") + cost
        if figures_of_step := self._figures():
            eager, enabled, speed_up, share = figures_of_step.values()
            yield f"Whole step: eager {eager}, under enable() {enabled}, {speed_up}"
            yield f"pycudnn does not touch {share} of the eager step: other kernels, and waiting for the host."

    def _advice(self) -> Iterator[tuple[str, str]]:
        """Yields sentences, each with the line to type if there is one."""
        if not self.layers:
            yield "Nothing would be gained.", ""
            return
        first, last = self._first_eager_us, self.eager_us
        if first and last and max(first / last, last / first) > _MOST_DRIFT:
            drift = f"the eager step took {duration(first)} at first, and {duration(last)} later"
            yield f"These times are unsteady: {drift}. Is another program using the GPU or the CPU?", ""
        if not (self.eager_us and self.enabled_us):
            yield "To learn what would be gained, move the model and its inputs to a GPU, and call explain again.", ""
        elif self._taken and self.eager_us >= _LEAST_GAIN * self.enabled_us:
            yield f"To save {duration(self.eager_us - self.enabled_us)} in each step, as measured here:", _ENABLE
        else:
            yield "Nothing would be gained from enable(): the step is not measurably faster.", ""
        if self.layout_changes or any(each.kind != "convolution" for each in self.layers):
            yield "The backend also fuses norms and picks the layout. It was not measured here:", _COMPILE


def _brief(algorithm: str) -> str:
    """Leaves out the settings that follow an algorithm's name."""
    return re.sub(r",[^ +|)\]]*", "", algorithm)
