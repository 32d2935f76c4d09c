"""`pycudnn problems` lists the distinct convolutions in some files."""

import json
from typing import Annotated

from typer import Argument, Option

from pycudnn import _workloads
from pycudnn._display.text import Table, print_table, say
from pycudnn._display.units import counted
from pycudnn._workloads import Item, Workload
from pycudnn.cli._json import JsonFlag
from pycudnn.problem import arguments_of

EXAMPLE = "pycudnn problems cudnn.log.gz --json > problems.json"


def problems(
    files: Annotated[
        list[str],
        Argument(
            metavar="FILE...",
            help="A cuDNN log, a cudnn-frontend graph, a PyTorch trace or error, XLA's custom calls, "
            "MIOpenDriver commands, a table, or our own JSON. "
            "It may be gzipped; - is standard input. Several files are merged.",
        ),
    ],
    dtype: Annotated[str | None, Option(help="For a table without that column. Default: float32.")] = None,
    layout: Annotated[str | None, Option(help="For a table without that column. Default: contiguous.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """List the distinct convolutions in files, and how often each occurs. Needs no GPU."""
    workload = _workloads.read(*files, dtype=dtype, layout=layout)
    if as_json:
        _print_json(workload)
    else:
        _print_text(workload)
    for warning in workload.warnings:
        say(f"pycudnn: warning: {warning}", "yellow", stderr=True)


def _print_json(workload: Workload) -> None:
    """Prints one problem to a line, so that the list is easy to edit and to compare."""
    print("[")
    for number, item in enumerate(workload.items, 1):
        entry = json.dumps(arguments_of(item.problem) | {"count": item.count})
        print(f" {entry}{',' if number < len(workload.items) else ''}")
    print("]", flush=True)


def _print_text(workload: Workload) -> None:
    items = workload.items
    calls = sum(item.count for item in items)
    say(f"{workload.kind}: {counted(len(items), 'problem')}, {counted(calls, 'call')}", "bold")
    rows = [
        (f"{item.count:,}", item.problem.direction, _workloads.describe_layer(item.problem), _ran(item), item.label)
        for item in items
    ]
    print_table(Table(("calls", "pass", "problem", "ran", "from"), rows, numeric=1).without_empty_columns())


def _ran(item: Item) -> str:
    if not item.ran:
        return ""
    *earlier, last = item.ran
    return f"{last} (after {counted(len(earlier), 'other')})" if earlier else last
