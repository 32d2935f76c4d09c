"""`pycudnn search` ranks the candidates of one problem, or of every problem in some files."""

import re
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

import pycudnn
from pycudnn import _workloads
from pycudnn._conv.families.cudnn import errata_file
from pycudnn._core import checks
from pycudnn._core.activations import ACTIVATIONS, NEGATIVE_SLOPE
from pycudnn._core.files import write_file
from pycudnn._workloads import Item, describe, parse
from pycudnn.cli import _errata, _output, _report
from pycudnn.cli._card import find_card
from pycudnn.cli._json import JsonFlag, json_text, print_json
from pycudnn.cli._page import page
from pycudnn.cli._text import print_report
from pycudnn.errors import ArgumentError
from pycudnn.problem import DIRECTIONS, PASSES

EXAMPLE = (
    "pycudnn search --input 128x96x56x56 --weight 96x1x7x7 --groups 96 --padding 3 "
    "--dtype bfloat16 --layout channels_last"
    "\n\nOr: pycudnn search cudnn.log --store tuning --html report.html"
)
_TOP_FOR_A_FILE = 3
_EXIT_INTERRUPTED = 130
_SIZE = re.compile(r"([0-9][0-9_]{0,30}(?:\.[0-9]{1,9})?) ?(?:([kmgt])(i?)(b?)|b?)", re.IGNORECASE)


def _problem_flag(*names: str, about: str, default: str | None = None) -> Any:
    return Option(*names, help=about, show_default=default or False, rich_help_panel="One problem, in place of FILE")


def search(
    files: Annotated[
        list[str] | None,
        Argument(help="cuDNN logs, PyTorch traces, or anything else that `problems` reads.", metavar="[FILE]..."),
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
    activation: Annotated[
        str | None, _problem_flag(about=f"The forward pass ends in one of {', '.join(ACTIVATIONS)}.")
    ] = None,
    negative_slope: Annotated[
        float | None, _problem_flag(about="What leaky_relu multiplies negative values by.", default=str(NEGATIVE_SLOPE))
    ] = None,
    residual: Annotated[
        bool | None, _problem_flag("--residual", about="The forward pass adds a residual, before the activation.")
    ] = None,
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
    workspace_limit: Annotated[str, Option(help="In bytes, or as 512MiB.", metavar="SIZE")] = "1GiB",
    verify: Annotated[bool, Option("--verify", help="Check each candidate's values first.")] = False,
    store: Annotated[Path | None, Option(help="A folder to keep the results in, or to take them from.")] = None,
    device: Annotated[int | None, Option(help="The GPU's index. Default: the first.")] = None,
    top: Annotated[int | None, Option(help="Candidates to list per pass. Default: all, or 3 for FILE.", min=1)] = None,
    as_json: JsonFlag = False,
    save: Annotated[Path | None, Option(help="Also write the JSON to this file, for diff.")] = None,
    html: Annotated[Path | None, Option(help="Also write one self-contained page with charts.")] = None,
    errata: Annotated[
        Path | None, Option(help="Verify, and write a file that keeps PyTorch from wrong and slow engines.")
    ] = None,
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
        "--activation": activation,
        "--negative-slope": negative_slope,
        "--residual": residual or None,
    }
    given = {flag: value for flag, value in flags.items() if value is not None}
    taken = list(map(Path, files or ()))
    save, html, errata = (
        path and _output.checked_file(flag, path, taken)
        for flag, path in (("--save", save), ("--html", html), ("--errata", errata))
    )
    kept_in = _output.checked_store(store)
    errata_file.named_rules()  # A faulty file is refused now, and not once for each pass.
    with tempfile.TemporaryDirectory() as scratch:
        options = pycudnn.Options(
            search="exhaustive",
            algorithm=algorithm,
            allow_tf32=allow_tf32,
            deterministic=deterministic,
            workspace_limit=_bytes("--workspace-limit", workspace_limit),
            verify=verify or errata is not None,
            # A deterministic search insists on a store, although nothing need outlast this one.
            store=kept_in or (scratch if deterministic else None),
        )
        directions = _directions(direction or ())
        items, source = _from_files(files, given, directions) if files else (_from_flags(given, directions), None)
        card = find_card(device)
        if errata and not card.timed:
            raise ArgumentError("--errata needs a GPU, to time and verify the engines on; none was found")
        report = _report.run(_report.Job(items, options, source, kept_in, errata, sys.argv[1:]), card)
    _check_pin(report)
    # The files come first: a closed pipe must not cost them, nor a full disk the text.
    try:
        if save:
            write_file(save, json_text(_report.as_data(report)))
        if html:
            write_file(html, page(report))
        if errata:
            write_file(errata, _errata.file_text(report.blocks))
    finally:
        if as_json:
            print_json(_report.as_data(report))
        else:
            print_report(report, top or (_TOP_FOR_A_FILE if source else None))
    if report.stopped == _report.INTERRUPTED:
        raise Exit(_EXIT_INTERRUPTED)
    raise Exit(1 if any(finding.failure for finding in report.findings) else 0)


def _bytes(flag: str, text: str) -> int:
    """Parses a size as dd does: 1K and 1KiB are 1024 bytes, and 1KB is 1000."""
    if not (size := _SIZE.fullmatch(text.strip().removeprefix("+"))) or ("." in size[1] and not size[2]):
        raise ArgumentError(f"{flag} {text!r} must be a size such as 1048576, 512MiB or 1.5GB")
    number, prefix, binary, unit = size.groups("")
    scale = (1000 if unit and not binary else 1024) ** ("_kmgt".index(prefix.lower() or "_"))
    return int(Fraction(number.replace("_", "")) * scale)


def _directions(typed: Sequence[str]) -> list[str]:
    named = (each for text in typed for each in parse.directions(text))
    return list(dict.fromkeys(checks.choice("direction", each, DIRECTIONS) for each in named))


def _check_pin(report: _report.Report) -> None:
    """Refuses an --algorithm that applies to no pass, since that is likely a typing mistake."""
    pin, findings = report.job.options.algorithm, report.findings
    if not pin or ":" not in pin or report.stopped or any(each.failure for each in findings):
        return
    if all(result.status == "unsupported" for each in findings for result in each.candidates):
        first = findings[0]
        reason = first.candidates[0].reason if first.candidates else first.refusal
        raise ArgumentError(f"--algorithm {pin!r} does not apply to {describe(first.item.problem)}: {reason}")


def _from_flags(given: dict[str, Any], directions: list[str]) -> list[Item]:
    if not {"--input", "--weight"} <= given.keys():
        raise ArgumentError("search needs a FILE, or both --input and --weight")
    sizes = parse.shape("--input", given["--input"])
    problem = pycudnn.Problem(
        sizes,
        parse.shape("--weight", given["--weight"]),
        dtype=parse.dtype(given.get("--dtype", "float32")),
        layout=parse.layout(given.get("--layout", "contiguous")),
        stride=parse.per_axis("--stride", given.get("--stride", "1")),
        padding=parse.padding("--padding", given.get("--padding", "0"), len(sizes) - 2),
        dilation=parse.per_axis("--dilation", given.get("--dilation", "1")),
        groups=given.get("--groups", 1),
        transposed="--transposed" in given,
        output_padding=parse.per_axis("--output-padding", given.get("--output-padding", "0")),
        bias="--bias" in given,
    )
    activation = parse.word(given["--activation"]) if "--activation" in given else None
    slope = given.get("--negative-slope", NEGATIVE_SLOPE)
    forward = replace(problem, activation=activation, negative_slope=slope, residual="--residual" in given)
    if forward != problem and "forward" not in (directions or PASSES):
        raise ArgumentError("--activation and --residual belong to the forward pass, which --direction leaves out")
    return [
        Item(forward if each == "forward" else replace(problem, direction=each), 1) for each in directions or PASSES
    ]


def _from_files(files: list[str], given: dict[str, Any], directions: list[str]) -> tuple[list[Item], _report.Source]:
    names = ", ".join("stdin" if file == "-" else file for file in files)
    if clashing := [flag for flag in given if flag not in ("--dtype", "--layout")]:
        raise ArgumentError(
            f"{', '.join(clashing)} cannot be given with the file {names!r}, which describes the problems"
        )
    workload = _workloads.read(*files, dtype=given.get("--dtype"), layout=given.get("--layout"))
    items = [item for item in workload.items if item.problem.direction in (directions or DIRECTIONS)]
    if not items:
        raise ArgumentError(f"{names!r} has no {' or '.join(directions)} pass")
    return items, _report.Source(names, workload.kind, workload.warnings, workload.cudnn_versions, workload.gpus)
