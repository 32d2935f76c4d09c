"""`pycudnn search`: the ranked candidates of one problem, or of every problem in a file."""

import os
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

import pycudnn
from pycudnn import _checks, _workloads
from pycudnn._workloads import Item, spelling
from pycudnn.cli import _output, _report
from pycudnn.cli._card import find_card
from pycudnn.cli._page import page
from pycudnn.cli._terminal import JsonFlag, json_text, print_json
from pycudnn.cli._text import print_report
from pycudnn.errors import ArgumentError
from pycudnn.options import DEFAULT_OPTIONS
from pycudnn.problem import DIRECTIONS, PASSES

EXAMPLE = (
    "pycudnn search --input 128x96x56x56 --weight 96x1x7x7 --groups 96 --padding 3 "
    "--dtype bfloat16 --layout channels_last"
    "\n\nOr: pycudnn search cudnn.log --verify --html report.html"
)
_TOP_FOR_A_FILE = 3
_EXIT_INTERRUPTED = 130


def _problem_flag(*names: str, about: str, default: str | None = None) -> Any:
    return Option(*names, help=about, show_default=default or False, rich_help_panel="One problem, in place of FILE")


def search(
    file: Annotated[
        str | None,
        Argument(help="A cuDNN log, PyTorch trace, MIOpenDriver lines, table or JSON; - is stdin.", metavar="FILE"),
    ] = None,
    x_shape: Annotated[str | None, _problem_flag("--input", about="NxCx... with one to three spatial axes.")] = None,
    w_shape: Annotated[
        str | None, _problem_flag("--weight", about="Kx(C/groups)x..., or Cx(K/groups)x... if transposed.")
    ] = None,
    stride: Annotated[str | None, _problem_flag(about="One number, or one per axis: 2x1.", default="1")] = None,
    padding: Annotated[
        str | None, _problem_flag(about="Like --stride; 1:2 is before:after. Or same, valid, causal.", default="0")
    ] = None,
    dilation: Annotated[str | None, _problem_flag(about="Like --stride.", default="1")] = None,
    groups: Annotated[int | None, _problem_flag(about="How many groups the channels fall into.", default="1")] = None,
    dtype: Annotated[
        str | None, _problem_flag(about="float16, bfloat16, float32 or float64. Also for a table.", default="float32")
    ] = None,
    layout: Annotated[
        str | None, _problem_flag(about="contiguous or channels_last. Also for a table.", default="contiguous")
    ] = None,
    transposed: Annotated[bool | None, _problem_flag("--transposed", about="A transposed convolution.")] = None,
    output_padding: Annotated[
        str | None, _problem_flag(about="Like --stride; needs --transposed.", default="0")
    ] = None,
    bias: Annotated[bool | None, _problem_flag("--bias", about="The forward pass adds a bias.")] = None,
    direction: Annotated[
        list[str] | None,
        Option(
            help="forward, backward_data, backward_filter or backward; repeatable. "
            "Default: the first three, or all of FILE's."
        ),
    ] = None,
    algorithm: Annotated[str | None, Option(help="Only this family or candidate.")] = None,
    allow_tf32: Annotated[bool, Option("--allow-tf32", help="Let float32 be rounded to TF32.")] = False,
    deterministic: Annotated[bool, Option("--deterministic", help="Only candidates that repeat bit for bit.")] = False,
    workspace_limit: Annotated[int, Option(help="In bytes.")] = DEFAULT_OPTIONS.workspace_limit,
    verify: Annotated[bool, Option("--verify", help="Check each candidate's values first.")] = False,
    store: Annotated[Path | None, Option(help="A folder to keep the results in, or to take them from.")] = None,
    device: Annotated[int | None, Option(help="The GPU's index. Default: the first.")] = None,
    top: Annotated[int | None, Option(help="Candidates to list per pass. Default: all, or 3 for FILE.", min=1)] = None,
    as_json: JsonFlag = False,
    save: Annotated[Path | None, Option(help="Also write the JSON to this file, for diff.")] = None,
    html: Annotated[Path | None, Option(help="Also write one self-contained page with charts.")] = None,
) -> None:
    """Rank the algorithms for one convolution or for a workload. With no GPU, list an H100's, untimed."""
    flags = {
        "--input": x_shape,
        "--weight": w_shape,
        "--stride": stride,
        "--padding": padding,
        "--dilation": dilation,
        "--groups": groups,
        "--dtype": dtype,
        "--layout": layout,
        "--transposed": transposed or None,
        "--output-padding": output_padding,
        "--bias": bias or None,
    }
    given = {flag: value for flag, value in flags.items() if value is not None}
    read = [Path(file)] if file else []
    save = save and _output.checked_file("--save", save, read)
    html = html and _output.checked_file("--html", html, [*read, save] if save else read)
    with tempfile.TemporaryDirectory() as scratch:
        # A deterministic search insists on a store, although nothing need outlast this one.
        needs_scratch = deterministic and store is None and not os.environ.get("PYCUDNN_STORE")
        if store is not None:
            _output.check_folder("--store", store.expanduser())
        options = pycudnn.Options(
            search="exhaustive",
            algorithm=algorithm,
            allow_tf32=allow_tf32,
            deterministic=deterministic,
            workspace_limit=workspace_limit,
            verify=verify,
            store=scratch if needs_scratch else store,
        )
        items, source = (_from_flags(given, direction), None) if file is None else _from_file(file, given, direction)
        report = _report.run(items, options, find_card(device), source)
    # The files come first: a closed pipe must not cost them, nor a full disk the text.
    try:
        if save:
            _output.write_file(save, json_text(_report.as_data(report)))
        if html:
            _output.write_file(html, page(report))
    finally:
        if as_json:
            print_json(_report.as_data(report))
        else:
            print_report(report, top or (_TOP_FOR_A_FILE if source else None))
    if report.stopped == _report.INTERRUPTED:
        raise Exit(_EXIT_INTERRUPTED)
    raise Exit(1 if any(finding.failure for finding in report.findings) else 0)


def _from_flags(given: dict[str, Any], directions: list[str] | None) -> list[Item]:
    if not {"--input", "--weight"} <= given.keys():
        raise ArgumentError("search needs a FILE, or both --input and --weight")
    sizes = spelling.shape("--input", given["--input"])
    problem = pycudnn.Problem(
        sizes,
        spelling.shape("--weight", given["--weight"]),
        dtype=spelling.dtype(given.get("--dtype", "float32")),
        layout=given.get("--layout", "contiguous"),
        stride=spelling.per_axis("--stride", given.get("--stride", "1")),
        padding=spelling.padding("--padding", given.get("--padding", "0"), len(sizes) - 2),
        dilation=spelling.per_axis("--dilation", given.get("--dilation", "1")),
        groups=given.get("--groups", 1),
        transposed="--transposed" in given,
        output_padding=spelling.per_axis("--output-padding", given.get("--output-padding", "0")),
        bias="--bias" in given,
    )
    return [Item(replace(problem, direction=each), 1) for each in dict.fromkeys(directions or PASSES)]


def _from_file(file: str, given: dict[str, Any], directions: list[str] | None) -> tuple[list[Item], _report.Source]:
    if clashing := [flag for flag in given if flag not in ("--dtype", "--layout")]:
        raise ArgumentError(
            f"{', '.join(clashing)} cannot be given with the file {file!r}, which describes the problems"
        )
    for each in directions or ():
        _checks.choice("direction", each, DIRECTIONS)
    workload = _workloads.read(file, dtype=given.get("--dtype"), layout=given.get("--layout"))
    items = [item for item in workload.items if item.problem.direction in (directions or DIRECTIONS)]
    if not items:
        raise ArgumentError(f"{file!r} has no {' or '.join(directions or ['convolution'])} pass")
    return items, _report.Source("stdin" if file == "-" else file, workload.kind, tuple(workload.notes))
