"""The benchmark's layers, and the command-line filters that choose cases among them."""

import argparse
import csv
import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import pycudnn
from pycudnn._conv.rewrites import patches
from pycudnn._conv.task import lower, problem_operands
from pycudnn._core.operands import Strided
from pycudnn._core.strides import round_up
from pycudnn._workloads import parse
from pycudnn.problem import DIRECTIONS, PASSES

LAYERS = Path(__file__).with_name("layers.csv")
# Layers that were reported as slow in other libraries. They are left out of every mean that does not ask for them.
REPORTED_LAYERS = LAYERS.with_name("reported_layers.csv")
COLUMNS = ("model", "input", "weight", "stride", "padding", "dilation", "groups", "transposed", "bias")
KINDS = ("mainstream", "other_depthwise", "grouped", "dense")
ROLES = ("narrow groups", "stem", "head", "patchify")
SLICES = ("channel_slice", "crop")
_FEW_CHANNELS = 8
FORMATS = {
    "bf16-last": ("bfloat16", "channels_last"),
    "bf16": ("bfloat16", "contiguous"),
    "fp32": ("float32", "contiguous"),
    "fp16-last": ("float16", "channels_last"),
    "fp16": ("float16", "contiguous"),
    "fp32-last": ("float32", "channels_last"),
}


class Case(NamedTuple):
    layer: str
    kind: str
    format: str
    problem: pycudnn.Problem

    def __str__(self) -> str:
        return f"{self.layer} {self.format} {self.problem.direction}"


def read_layers(path: Path) -> list[tuple[str, pycudnn.Problem]]:
    """Each row's model and problem. Raises ValueError, with the line, for anything else than such a table."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        reader = csv.reader(file, delimiter=max(",;\t", key=file.read().count))
        file.seek(0)
        rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader if any(map(str.strip, row))]
    header = [name.lower() for name in rows[0][1]] if rows else []
    if any(header.count(name) != 1 for name in COLUMNS):
        raise ValueError(f"the first line must name these columns once each: {', '.join(COLUMNS)}")
    layers = []
    for line, cells in rows[1:]:
        try:
            if len(cells) != len(header):
                raise ValueError(f"it has {len(cells)} cells, and the header {len(header)}")
            row = dict(zip(header, cells, strict=True))
            layers.append((row["model"], _problem(row)))
        except (ValueError, pycudnn.Error) as error:
            raise ValueError(f"line {line}: {error}") from None
    return layers


def _problem(row: dict[str, str]) -> pycudnn.Problem:
    x_shape = parse.shape("input", row["input"])
    return pycudnn.Problem(
        x_shape,
        parse.shape("weight", row["weight"]),
        dtype="float32",
        stride=parse.per_axis("stride", row["stride"]),
        padding=parse.per_axis("padding", row["padding"]),
        dilation=parse.per_axis("dilation", row["dilation"]),
        groups=int(row["groups"]),
        transposed=_flag("transposed", row["transposed"]),
        bias=_flag("bias", row["bias"]),
    )


def _flag(name: str, text: str) -> bool:
    if text.lower() not in ("0", "1", "false", "true"):
        raise ValueError(f"{name} {text!r} must be 0 or 1")
    return text.lower() in ("1", "true")


def layer_name(problem: pycudnn.Problem) -> str:
    def joined(values: tuple[int, ...]) -> str:
        return "x".join(map(str, values))

    padding = tuple(before for before, _ in problem.padding)
    geometry = (("s", problem.stride), ("p", padding), ("d", problem.dilation), ("g", (problem.groups,)))
    parts = [letter + joined(values[:1] if len(set(values)) == 1 else values) for letter, values in geometry]
    flags = ["transposed"] * problem.transposed + ["bias"] * problem.bias
    return " ".join([joined(problem.x_shape), "w" + joined(problem.w_shape), *parts, *flags])


def kind_of(problem: pycudnn.Problem) -> str:
    """Mainstream layers are 2-D depthwise with a filter up to 7x7, undilated, and with multiplier 1."""
    if problem.groups == 1 or problem.groups != problem.x_shape[1]:
        return "dense" if problem.groups == 1 else "grouped"
    plain = problem.dilation == (1, 1) and problem.y_shape[1] == problem.groups and not problem.transposed
    return "mainstream" if plain and max(problem.w_shape[2:]) <= 7 else "other_depthwise"


def role_of(problem: pycudnn.Problem) -> str | None:
    """For the layers that cuDNN runs far from the floor. Training needs no data gradient of a layer on the image."""
    channels, filters, has_many_pixels = problem.x_shape[1], problem.y_shape[1], math.prod(problem.x_shape[2:]) > 1
    if problem.groups > 1 or not has_many_pixels:
        return "narrow groups" if kind_of(problem) == "grouped" else None
    if channels < _FEW_CHANNELS and problem.direction == "backward_data":
        return None
    if patches.applies(lower(problem)):
        return "patchify"
    return "stem" if channels < _FEW_CHANNELS else "head" if filters < _FEW_CHANNELS else None


def slice_forms(problem: pycudnn.Problem, kind: str) -> dict[str, Strided]:
    """Those of x and dy, if they are inputs, when cut out of larger tensors whose strides are aligned."""
    forms = {}
    for name, operand in problem_operands(problem).inputs.items():
        if operand.batch_axis is not None:
            batch, channels, *sizes = operand.shape
            larger = (
                (channels, *(round_up(size + 2, 8) for size in sizes)) if kind == "crop" else (2 * channels, *sizes)
            )
            forms[name] = Strided(operand.shape, operand._replace(shape=(batch, *larger)).strides, operand.dtype)
    return forms


def wider_kind(kind: str) -> str:
    return "depthwise" if kind in KINDS[:2] else "dense and grouped"


def add_filters(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("which cases")
    group.add_argument("--layers", type=Path, nargs="+", help="tables like tools/data/layers.csv")
    group.add_argument("--kind", nargs="+", choices=(*KINDS, "depthwise"), default=KINDS)
    group.add_argument(
        "--model", default="", help="only models with this in their name; 'reported' for those of bug reports"
    )
    group.add_argument("--layer", default="", help="only layers with this in their name, such as '56x56 w96x1x7x7'")
    group.add_argument("--role", nargs="+", choices=ROLES, help="only such layers, and their passes in training")
    group.add_argument("--every", type=int, choices=range(1, 100), default=1, metavar="N", help="only every Nth layer")
    group.add_argument("--format", nargs="+", choices=FORMATS, default=list(FORMATS)[:3])
    group.add_argument("--direction", nargs="+", choices=DIRECTIONS, default=PASSES)


def chosen_cases(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> list[Case]:
    problems: dict[pycudnn.Problem, None] = {}
    for path in arguments.layers or [REPORTED_LAYERS if arguments.model.startswith("reported") else LAYERS]:
        try:
            problems |= {problem: None for model, problem in read_layers(path) if arguments.model in model}
        except (OSError, ValueError, csv.Error) as error:
            parser.error(f"{path}: {error}")
    kinds = {*arguments.kind, *(KINDS[:2] if "depthwise" in arguments.kind else ())}
    wanted = [each for each in problems if kind_of(each) in kinds and arguments.layer in layer_name(each)]
    if not wanted:
        parser.error("the filters leave no layer")
    cases = _cases(wanted[:: arguments.every], arguments.format, arguments.direction)
    return [case for case in cases if not arguments.role or role_of(case.problem) in arguments.role]


def _cases(problems: list[pycudnn.Problem], formats: list[str], directions: list[str]) -> Iterator[Case]:
    for name in formats:
        dtype, layout = FORMATS[name]
        for problem in problems:
            for direction in directions:
                posed = replace(problem, dtype=dtype, layout=layout, direction=direction)
                yield Case(layer_name(problem), kind_of(problem), name, posed)
