"""This module reads the columns of a table that has one for each axis, as in N,C,H,W,K,R,S."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from pycudnn._workloads import parse
from pycudnn.errors import ArgumentError
from pycudnn.problem import Problem

_AXES = ("depth", "height", "width")
_GEOMETRY = {"stride": 1, "padding": 0, "dilation": 1, "output_padding": 0}
_LETTERS = {"depth": "d|depth", "height": "h|height", "width": "w|width|l|length"}
# Patterns for names without their separators. {} stands for the axis.
_PER_AXIS = {
    "input": "(in?|input|image)?{}|{}(in?|input)",
    "filter": "(k|f|fil|filter|kernel)(size)?{}|{}(k|f|filter|kernel)",
    "output": "(o|out|output){}|{}(o|out|output)",
    "stride": "(s|stride|convstride){}|{}stride",
    "padding": "(p|pad|padding){}|{}(pad|padding)",
    "dilation": "(d|dil|dilation){}|{}dilation",
    "output_padding": "(out|output)(pad|padding){}",
}
_PATTERNS = {
    "batch size": "n|b|bs|mb|(mini)?batch(size)?",
    "input channels": "c|ci|ic|cin|inc|channels?(in)?|(in|input)(ch|channels?)",
    "output channels": "k|co|oc|cout|outc|channels?out|(out|output)(ch|channels?)|(num)?filters",
    "filter size": "kernel|ks|(k|kernel|filter)size",
    "groups": "g",
    "filter depth": "t",
    "filter height": "r",
    "filter width": "s",
    "stride height": "u",
    "stride width": "v",
    "output height": "p",
    "output width": "q",
}
_NAMED = [
    *_PATTERNS.items(),
    *(
        (f"{stem} {axis}", pattern.replace("{}", f"({letters})"))
        for stem, pattern in _PER_AXIS.items()
        for axis, letters in _LETTERS.items()
    ),
]
_ANY = re.compile("|".join(pattern for _, pattern in _NAMED))
COLUMNS = {name for name, _ in _NAMED}
_NEEDS = {
    "input": {"N": ["batch size"], "C": ["input channels"], "W": ["input width", "input height"]},
    "weight": {"K": ["output channels"], "S": ["filter width", "filter height", "filter size"]},
}


def renamed(columns: list[str]) -> list[str]:
    """Returns the columns under their standard names.

    Beside whole shapes, a name such as n or k may mean anything, so only those such as pad_h are renamed.
    """
    names = [_name(column) for column in columns]
    if not {"input", "weight"} <= set(columns):
        return names
    open_stems = _GEOMETRY.keys() - set(columns)
    pairs = zip(columns, names, strict=True)
    return [name if len(column) > 2 and name.split(" ")[0] in open_stems else column for column, name in pairs]


def _name(column: str) -> str:
    plain = column.partition("(")[0].replace("_", "")  # As in "Filter width (S)".
    if not _ANY.fullmatch(plain):
        return column
    return next(name for name, pattern in _NAMED if re.fullmatch(pattern, plain))


def missing(columns: Collection[str]) -> list[str]:
    """Returns the columns that a header still needs to give both shapes."""
    needs = (need for whole, parts in _NEEDS.items() if whole not in columns for need in parts.items())
    return [f"{letter} ({names[0]})" for letter, names in needs if not any(name in columns for name in names)]


def shapes_and_geometry(row: Mapping[str, str], whole: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the fields that a row gives by axis. `whole` holds the values of its other cells."""
    sizes = {name: parse.integer(name, cell) for name, cell in row.items() if name in COLUMNS - {"filter size"}}
    values: dict[str, Any] = {}
    if "input" in whole:
        axes = list(_AXES[-max(len(whole["input"]) - 2, 1) :])
    else:
        axes = [axis for axis in _AXES if f"input {axis}" in sizes] or ["width"]
        values["input"] = _cells(sizes, "batch size", "input channels", *(f"input {axis}" for axis in axes))
    x_shape = whole.get("input") or values["input"]
    if "weight" not in whole:
        values["weight"] = (*_filter_channels(sizes, x_shape, whole), *_filter_size(row, sizes, axes))
    for stem, default in _GEOMETRY.items():
        if any(f"{stem} {axis}" in sizes for axis in axes):
            if stem in row:
                raise ArgumentError(f"the {stem} is given both as a whole and for single axes")
            values[stem] = [sizes.get(f"{stem} {axis}", default) for axis in axes]
    return values


def _cells(sizes: Mapping[str, int], *names: str) -> tuple[int, ...]:
    if absent := [name for name in names if name not in sizes]:
        raise ArgumentError(f"the row lacks the {absent[0]}")
    return tuple(sizes[name] for name in names)


def _filter_channels(sizes: Mapping[str, int], x_shape: tuple[int, ...], whole: Mapping[str, Any]) -> tuple[int, int]:
    (filters,), groups = _cells(sizes, "output channels"), whole.get("groups", 1)
    channels = x_shape[1] if len(x_shape) > 1 else 1
    if groups < 1 or channels % groups or filters % groups:
        raise ArgumentError(f"{groups} groups do not divide both {channels} input and {filters} output channels")
    return (channels, filters // groups) if whole.get("transposed") else (filters, channels // groups)


def _filter_size(row: Mapping[str, str], sizes: Mapping[str, int], axes: list[str]) -> tuple[int, ...]:
    given = [axis for axis in _AXES if f"filter {axis}" in sizes]
    if "filter size" in row:
        if given:
            raise ArgumentError(f"both the filter size and the filter {given[0]} are given; S is the filter's width")
        size = parse.shape("filter size", row["filter size"])
        return size * len(axes) if len(size) == 1 else size
    if extra := [axis for axis in given if axis not in axes and sizes[f"filter {axis}"] != 1]:
        raise ArgumentError(f"the row has a filter {extra[0]}, but lacks the input {extra[0]}")
    return _cells(sizes, *(f"filter {axis}" for axis in axes))


def check_output(row: Mapping[str, str], problem: Problem) -> None:
    """Checks the output's size against the row, since P and Q mean that to cuDNN but the padding to MIOpen."""
    axes = [axis for axis in _AXES if f"input {axis}" in row] or _AXES[-len(problem.stride) :]
    for axis, size in zip(axes, problem.y_shape[2:], strict=True):
        if (name := f"output {axis}") in row and parse.integer(name, row[name]) != size:
            raise ArgumentError(
                f"the {name} is {row[name]}, but the other cells make it {size}; "
                "if P or Q means the padding, name it pad, pad_h or pad_w"
            )
