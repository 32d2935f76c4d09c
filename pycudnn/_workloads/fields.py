"""This module builds a problem from named values, and describes one in a line of text."""

import difflib
from collections.abc import Iterable, Mapping
from dataclasses import fields
from typing import Any

from pycudnn._core.activations import NEGATIVE_SLOPE
from pycudnn._workloads.messages import printable
from pycudnn.errors import ArgumentError, ArgumentTypeError
from pycudnn.problem import LAYOUTS, Problem

FIELDS = tuple(each.name for each in fields(Problem) if each.init)
_REQUIRED = ("x_shape", "w_shape", "dtype")


def problem_from_fields(values: Any) -> Problem:
    """Builds a problem from values that come from a file. Raises ArgumentError for any fault in them."""
    if not isinstance(values, Mapping):
        raise ArgumentError(printable(f"a problem must be an object with {', '.join(_REQUIRED)}, not {values!r}"))
    for name in values:
        if name not in FIELDS:
            hint = "".join(f"; is {near!r} meant?" for near in difflib.get_close_matches(str(name), FIELDS, 1))
            raise ArgumentError(printable(f"a problem has no field {name!r}{hint}"))
    if missing := [name for name in _REQUIRED if name not in values]:
        raise ArgumentError(f"the problem lacks {' and '.join(missing)}")
    try:
        return Problem(**values)
    except (ArgumentError, ArgumentTypeError) as error:
        raise ArgumentError(printable(str(error))) from None


def layouts(channels_last: bool, w_channels_last: bool) -> dict[str, str | None]:
    """Returns the two layout fields of a problem, with `w_layout` set only where it differs."""
    w_layout = None if w_channels_last == channels_last else LAYOUTS[w_channels_last]
    return {"layout": LAYOUTS[channels_last], "w_layout": w_layout}


def describe(problem: Problem) -> str:
    """Returns a line such as "forward 8x96x56x56 * 96x1x7x7 pad 3 groups 96 bfloat16", without the defaults."""
    return f"{problem.direction} {describe_layer(problem)}"


def describe_layer(problem: Problem) -> str:
    """Returns the line of `describe` without the direction."""
    padding = (before if before == after else f"{before}:{after}" for before, after in problem.padding)
    words = [f"{_joined(problem.x_shape)} * {_joined(problem.w_shape)}"]
    words += ["transposed"] * problem.transposed
    for name, values, default in (
        ("stride", problem.stride, 1),
        ("pad", tuple(padding), 0),
        ("dilation", problem.dilation, 1),
        ("output_pad", problem.output_padding, 0),
        ("groups", (problem.groups,), 1),
    ):
        if set(values) != {default}:
            words.append(f"{name} {values[0] if len(set(values)) == 1 else _joined(values)}")
    words += [name for name in ("bias", "residual", "accumulate", "scaled") if getattr(problem, name)]
    words += filter(None, [problem.activation])
    words += [f"slope {problem.negative_slope}"] * (problem.negative_slope != NEGATIVE_SLOPE)
    words.append(problem.dtype)
    words += [problem.layout] * (problem.layout != "contiguous")
    if problem.w_layout not in (None, problem.layout):
        words.append(f"w {problem.w_layout}")
    words += [f"{name} {wider}" for name in ("dw", "db", "bias") if (wider := getattr(problem, f"{name}_dtype"))]
    if problem.direction == "backward" and not all(problem.need):
        words.append("for " + "+".join(name for name, on in zip(("dx", "dw", "db"), problem.need, strict=True) if on))
    if problem.alignment != 16:
        words.append(f"aligned {problem.alignment}")
    return " ".join(words)


def _joined(values: Iterable[object]) -> str:
    return "x".join(map(str, values))
