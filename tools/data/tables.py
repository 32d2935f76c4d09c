"""Writes the tables of docs/performance.md and of the README from docs/results.json.

    python -m tools.data.tables            # rewrites whatever stands between <!-- name --> and <!-- end -->
    python -m tools.data.tables --chart    # also draws docs/depthwise.svg; needs Matplotlib
    python -m tools.data.tables --check    # fails if a table is out of date

`--record` makes the measuring tools keep their results in that file.
"""

import argparse
import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from tools.data import results
from tools.data.layers import FORMATS, ROLES
from tools.data.results import Row, layer_speed_ups

ROOT = Path(__file__).resolve().parents[2]
PAGES = (ROOT / "README.md", ROOT / "docs" / "performance.md")
WORKLOADS = {
    "infer1": "Inference, batch 1",
    "infer256": "Inference, batch 256",
    "train16": "Training, batch 16",
    "train128": "Training, batch 128",
}
CONTENDERS = {"enable": "`enable()`", "backend": "The backend", "inductor": "Inductor"}
CLOCKS = {"GPU": "_gpu", "wall": ""}
ROLE_TITLES = dict(zip(ROLES, ("Narrow groups", "Stems", "Heads", "Patchify"), strict=True))

Runs = dict[str, Any]
Measure = Callable[[Sequence[Row]], str]


def table(header: Sequence[str], rows: Iterable[Sequence[str]], sources: Sequence[Any] = ()) -> str:
    lines = [f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *rows)]
    captions = dict.fromkeys(f"- `{run['command']}`: {run['setting']}" for run in sources)
    return "\n".join([*lines, *[""] * bool(captions), *captions])


def row_by_row(run: Any, columns: Mapping[str, str]) -> str:
    """`columns` has a format string for each title."""
    rows = ([spelled(text.format_map(row)) for text in columns.values()] for row in run["rows"])
    return table(list(columns), rows, [run])


def times(ratio: float) -> str:
    return f"{ratio:.2f}x" if ratio < 10 else f"{ratio:.1f}x"


def spelled(text: str) -> str:
    return " ".join(FORMATS.get(text, (text,))).replace("channels_last", "channels-last")


def by_format(lines: Iterable[tuple[str, Sequence[Row], Measure]], sources: Sequence[Any] = ()) -> str:
    """A line has a title, the rows that it is about, and what to make of those of one format."""
    formats = list(FORMATS)[:3]
    cells = (
        [title, *(measure([row for row in rows if row["format"] == name]) for name in formats)]
        for title, rows, measure in lines
    )
    return table(["", *map(spelled, formats)], cells, sources)


def mean_speed_up(rows: Sequence[Row]) -> str:
    return times(geometric_mean(row["torch_us"] / row["us"] for row in rows))


def least_pass(rows: Sequence[Row]) -> str:
    return times(min(row["torch_us"] / row["us"] for row in rows))


def least_layer(rows: Sequence[Row]) -> str:
    return times(min(layer_speed_ups(rows)))


def copies(rows: Sequence[Row]) -> str:
    return f"{geometric_mean(row['us'] / row['copy_us'] for row in rows):.2f}"


def mainstream(runs: Runs) -> list[Row]:
    return [row for row in runs["depthwise"]["rows"] if row["kind"] == "mainstream"]


def with_role(runs: Runs, role: str | None) -> list[Row]:
    """Without a role, it leaves out too the layers that have one in their other passes."""
    rows = runs["dense and grouped"]["rows"]
    special = {row["layer"] for row in rows if "role" in row}
    return [row for row in rows if row.get("role") == role and (role or row["layer"] not in special)]


def layers_in_short(runs: Runs) -> str:
    return by_format(
        [
            ("Depthwise, 2-D up to 7x7", mainstream(runs), mean_speed_up),
            ("All depthwise, with 1-D, 3-D, dilated and up to 31x31", runs["depthwise"]["rows"], mean_speed_up),
            *((ROLE_TITLES[role], with_role(runs, role), mean_speed_up) for role in ROLES),
            ("Other dense layers", with_role(runs, None), mean_speed_up),
        ]
    )


def depthwise(runs: Runs) -> str:
    usual, every = mainstream(runs), runs["depthwise"]["rows"]
    lines = [
        ("Mean speed-up, mainstream layers", usual, mean_speed_up),
        ("Mean speed-up, all layers", every, mean_speed_up),
        ("Least speed-up of a pass", every, least_pass),
        ("Mean time in copies, mainstream layers", usual, copies),
        ("Mean time in copies, all layers", every, copies),
    ]
    return by_format(lines, [runs["depthwise"]])


def depthwise_kinds(runs: Runs) -> str:
    def having(pattern: str) -> list[Row]:
        return [row for row in runs["depthwise"]["rows"] if re.search(rf" w\d+x1x{pattern} ", row["layer"])]

    filters = {"1-D": r"\d+", **{f"{n}x{n}": f"{n}x{n}" for n in (3, 5, 7, 31)}, "3-D": r"\d+x\d+x\d+"}
    return by_format([(title, having(pattern), copies) for title, pattern in filters.items()], [runs["depthwise"]])


def slices(runs: Runs) -> str:
    def against_packed(key: str, pick: Callable[[Iterable[float]], float]) -> Measure:
        return lambda rows: times(pick(row[key] / row["us"] for row in rows))

    run = runs["depthwise, slices"]
    lines = [
        ("Channel slice, mean", run["rows"], against_packed("channel_slice_us", geometric_mean)),
        ("Channel slice, most", run["rows"], against_packed("channel_slice_us", max)),
        ("Crop, mean", run["rows"], against_packed("crop_us", geometric_mean)),
        ("Crop, most", run["rows"], against_packed("crop_us", max)),
    ]
    return by_format(lines, [run])


def dense(runs: Runs) -> str:
    rows, run = with_role(runs, None), runs["dense and grouped"]
    measures = {"Mean speed-up": mean_speed_up, "Least of a layer": least_layer, "Least of a pass": least_pass}
    return by_format([(title, rows, measure) for title, measure in measures.items()], [run])


def narrow(runs: Runs) -> str:
    def cells(role: str, name: str) -> list[str]:
        rows = [row for row in with_role(runs, role) if row["format"] == name]
        floors = (geometric_mean(row[key] / row["floor_us"] for row in rows) for key in ("torch_us", "us"))
        return [ROLE_TITLES[role], spelled(name), *(f"{each:.2f}" for each in floors), least_pass(rows)]

    header = ["Layers", "Format", "PyTorch, in floors", "pycudnn, in floors", "Least speed-up of a pass"]
    return table(
        header, (cells(role, name) for role in ROLES for name in list(FORMATS)[:2]), [runs["dense and grouped"]]
    )


def mean_of(rows: Sequence[Row], key: str) -> str:
    return times(geometric_mean(row[key] for row in rows)) if key in rows[0] else "not run"


def steps_in_short(runs: Runs) -> str:
    cells = (
        [f"{title}, {clock} time", *(mean_of(runs[suite]["rows"], f"{name}{kind}_speed_up") for name in CONTENDERS)]
        for suite, title in {"six": "Six models", "others": "Five others"}.items()
        for clock, kind in CLOCKS.items()
    )
    return table(["", *CONTENDERS.values()], cells)


def _steps(run: Any) -> str:
    names = [name for name in CONTENDERS if f"{name}_ms" in run["rows"][0]]

    def cell(rows: Sequence[Row], name: str) -> str:
        return " / ".join(mean_of(rows, f"{name}{kind}_speed_up") for kind in CLOCKS.values())

    cells = [
        [
            *(row["model"], spelled(row["layout"]), f"{row['torch_gpu_ms']:.1f} / {row['torch_ms']:.1f} ms"),
            *(cell([row], name) for name in names),
        ]
        for row in run["rows"]
    ]
    means = ["Mean", "", "", *(cell(run["rows"], name) for name in names)]
    return table(["Model", "Layout", "Eager PyTorch", *(CONTENDERS[name] for name in names)], [*cells, means], [run])


def six_models(runs: Runs) -> str:
    return _steps(runs["six"])


def other_models(runs: Runs) -> str:
    return _steps(runs["others"])


def compiling(runs: Runs) -> str:
    first = {f"First step, {name}": f"{{{name}_first_s:.0f}} s" for name in ("backend", "inductor")}
    peaks = {"Peak, eager": "torch", "Peak, backend": "backend", "Peak, inductor": "inductor"}
    columns = {title: f"{{{name}_peak_mib:.0f}} MiB" for title, name in peaks.items()}
    return row_by_row(runs["six"], {"Model": "{model}", **first, **columns})


def norms(runs: Runs) -> str:
    def cells(name: str) -> list[str]:
        rows = [row for row in runs["norms"]["rows"] if row["format"] == name]
        floors, ratios = [row["floors"] for row in rows if row["is_large"]], [row["speed_up"] for row in rows]
        return [
            spelled(name.replace("-", " ")),
            *(f"{pick(floors):.2f}" for pick in (geometric_mean, max)),
            *(times(pick(ratios)) for pick in (geometric_mean, min)),
        ]

    header = ["Format", "Large layers, mean floors", "Most floors", "All layers, mean speed-up", "Least speed-up"]
    return table(header, map(cells, dict.fromkeys(row["format"] for row in runs["norms"]["rows"])), [runs["norms"]])


def jax(runs: Runs) -> str:
    def cells(title: str, rows: Sequence[Row]) -> list[str]:
        by_clock = ([row[key] for row in rows] for key in ("gpu_speed_up", "speed_up"))
        return [title, str(len(rows)), *(times(pick(each)) for each in by_clock for pick in (geometric_mean, min))]

    rows = [row for row in runs["jax"]["rows"] if "us" in row]
    kinds = {
        "Depthwise, 2-D up to 7x7": [row for row in rows if row["kind"] == "mainstream"],
        "Other depthwise": [row for row in rows if row["kind"] == "other_depthwise"],
        "Grouped": [row for row in rows if row["kind"] == "grouped"],
        "Stems and heads": [row for row in rows if row["kind"] == "dense" and row["calls"]],
        "Pointwise": [row for row in rows if not row["calls"]],
    }
    header = ["", "Layers", "GPU time, mean", "Least", "Wall time, mean", "Least"]
    return table(header, (cells(*each) for each in kinds.items()), [runs["jax"]])


def models(runs: Runs) -> str:
    def cells(name: str) -> list[str]:
        ratios = [row["enable_speed_up"] for row in runs[name]["rows"]]
        return [WORKLOADS[name], *(times(pick(ratios)) for pick in (geometric_mean, min, max))]

    return table(["", "Mean", "Least", "Most"], map(cells, WORKLOADS), [runs[name] for name in WORKLOADS])


def penalty(runs: Runs) -> str:
    columns = {
        "Input": "{x_shape[0]}x{x_shape[1]}x{x_shape[2]}x{x_shape[3]}",
        "Filter": "{taps}x{taps}",
        "PyTorch": "{torch_ms:.1f} ms",
        "Speed-up under `enable()`": "{enable_speed_up:.1f}x",
        "Through `pycudnn.torch.conv2d`": "{conv2d_speed_up:.1f}x",
    }
    return row_by_row(runs["penalty"], columns)


def host(runs: Runs) -> str:
    routes = {"torch": "`F.conv2d`", "enable": "Under `enable()`", "conv": "`pycudnn.conv`", "plan": "A `Plan`"}
    columns = {title: f"{{{route}:.1f}}" for route, title in routes.items()}
    return row_by_row(runs["host"], {"Layer": "{layer}", "Format": "{format}", **columns})


def any_size(runs: Runs) -> str:
    specialised = {(row["layer"], row["format"], row["direction"]): row["us"] for row in mainstream(runs)}

    def against_specialised(rows: Sequence[Row]) -> str:
        ratios = (row["us"] / specialised[row["layer"], row["format"], row["direction"]] for row in rows)
        return times(geometric_mean(ratios))

    measures = {
        "Mean time, over that of the specialised kernels": against_specialised,
        "Mean speed-up": mean_speed_up,
        "Least speed-up of a pass": least_pass,
    }
    run = runs["depthwise, any size"]
    return by_format([(title, run["rows"], measure) for title, measure in measures.items()], [run])


def fused_models(runs: Runs) -> str:
    run = runs["fused_models"]
    fused, compiled = ([row for row in run["rows"] if row["form"] == form] for form in ("fused", "compiled"))
    cells = (
        [
            ours["model"],
            str(ours["batch"]),
            f"{ours['eager_ms']:.1f} ms",
            times(ours["speed_up"]),
            times(theirs["speed_up"]),
        ]
        for ours, theirs in zip(fused, compiled, strict=True)
    )
    return table(["Model", "Batch", "Eager PyTorch", "`fuse`", "`torch.compile`"], cells, [run])


def fused_depthwise(runs: Runs) -> str:
    ratios = [row["us"] / row["bare_us"] for row in runs["fused_depthwise"]["rows"]]
    cells = [times(pick(ratios)) for pick in (geometric_mean, min, max)]
    return table(["Mean", "Least", "Most"], [cells], [runs["fused_depthwise"]])


def causal_passes(runs: Runs) -> str:
    columns = {
        "Batch, tokens, channels": "{shape[0]}x{shape[1]}x{shape[2]}",
        "Case": "{case}",
        "Library": "{library}",
        "Forward": "{forward:.2f}",
        "Backward": "{backward:.2f}",
    }
    return row_by_row(runs["causal passes"], columns)


def causal_decode(runs: Runs) -> str:
    columns = {
        "State": "{batch}x{channels}x{columns}",
        "GPU": "{us:.1f}",
        "GPU, for a copy of its bytes": "{copy_us:.1f}",
        "Host": "{step_host_us:.1f}",
        "Host, for a tiny `F.conv2d`": "{torch_host_us:.1f}",
    }
    return row_by_row(runs["causal decode"], columns)


def causal_models(runs: Runs) -> str:
    columns = {"Model": "{model}", "With transformers' fallback": "{torch_ms:.1f} ms", "Speed-up": "{speed_up:.2f}x"}
    return row_by_row(runs["causal models"], columns)


TABLES = {
    each.__name__: each
    for each in (
        *(steps_in_short, six_models, other_models, compiling, models, fused_models, penalty, host),
        *(layers_in_short, norms, depthwise, depthwise_kinds, slices, any_size, fused_depthwise, narrow, dense, jax),
        *(causal_passes, causal_decode, causal_models),
    )
}


def filled(text: str, runs: Runs) -> str:
    def with_table(match: re.Match[str]) -> str:
        return f"<!-- {match[1]} -->\n{TABLES[match[1]](runs)}\n<!-- end -->"

    return re.sub(r"(?s)<!-- (\w+) -->\n.*?<!-- end -->", with_table, text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--check", action="store_true")
    parser.add_argument("--chart", action="store_true")
    parser.add_argument("--results", type=Path, default=results.FILE)
    arguments = parser.parse_args()
    try:
        runs = results.read(arguments.results)
        pages = {path: filled(path.read_text(encoding="utf-8"), runs) for path in PAGES}
    except (OSError, TypeError, ValueError) as error:
        parser.error(f"{arguments.results}: {error}")
    except KeyError as error:
        parser.error(f"a table needs {error}, which {arguments.results} lacks")
    for path, text in pages.items():
        if not arguments.check:
            path.write_text(text, encoding="utf-8")
        elif text != path.read_text(encoding="utf-8"):
            sys.exit(f"{path.name} is out of date; run python -m tools.data.tables")
    if arguments.chart:
        from tools.data import chart

        rows = [row for row in runs["depthwise"]["rows"] if FORMATS[row["format"]][0] == "bfloat16"]
        chart.draw(rows, runs["depthwise"]["setting"], ROOT / "docs" / "depthwise.svg")


if __name__ == "__main__":
    main()
