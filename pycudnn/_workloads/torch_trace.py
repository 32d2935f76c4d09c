"""This module counts the convolutions among the events of a PyTorch profiler trace."""

import json
import re
from collections import Counter
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from pycudnn._core import checks
from pycudnn._core.strides import Shape, is_channels_last, packed_strides
from pycudnn._workloads import parse, trace_events
from pycudnn._workloads.fields import layouts, problem_from_fields
from pycudnn._workloads.source import CutOffError
from pycudnn._workloads.tally import Tally
from pycudnn.errors import ArgumentError, ArgumentTypeError
from pycudnn.problem import Problem

_FORWARD, _INNER_FORWARD, _BACKWARD = "aten::convolution", "aten::_convolution", "aten::convolution_backward"
# These compute a convolution without passing through any of the three above.
_BYPASSING = re.compile(
    r"aten::(cudnn|miopen)_convolution(_add)?_relu|aten::conv_tbc|(quantized|onednn)::q?conv(_transpose)?[123]d\w*"
    r"|mkldnn::_convolution\w*_pointwise_?"
)
_COLUMNS = ("Input Dims", "Input type", "Concrete Inputs")
_LONGEST_ARGUMENTS = 4096


def read(pieces: Iterable[str], tally: Tally) -> None:
    trace = _Trace(tally)
    try:
        for line, event in trace_events.events(pieces, "conv"):
            if event is None:
                trace = _Trace(tally)
            else:
                trace.add(event, line)
    except CutOffError as error:
        tally.warn(error.line, f"{error}; the events before that are counted", important=True)


class _Trace:
    def __init__(self, tally: Tally) -> None:
        self._tally = tally
        # Per problem, how far one of the two forward operators is ahead of the other.
        self._lead: Counter[Problem] = Counter()

    def add(self, event: Any, line: int) -> None:
        name = event.get("name") if isinstance(event, dict) else None
        if name in (_FORWARD, _INNER_FORWARD, _BACKWARD):
            if event.get("ph") in ("X", "B") and event.get("cat") != "gpu_user_annotation":
                self._add_convolution(name, event.get("args"), line)
        elif isinstance(name, str) and "conv" in name and _BYPASSING.fullmatch(name):
            self._tally.warn(line, f"{name} is not supported, and is not counted")

    def _add_convolution(self, name: str, arguments: Any, line: int) -> None:
        try:
            problems = _problems(name == _BACKWARD, _columns(arguments))
        except (ArgumentError, ArgumentTypeError) as error:
            self._tally.warn(line, f"a convolution is not counted: {error}")
            return
        if not problems:
            self._tally.warn(line, "a backward call for the bias gradient alone is not counted")
        elif not arguments.get("Input Strides"):
            self._tally.warn(line, "this release of PyTorch records no strides, so the contiguous layout is assumed")
        for problem in problems:
            if name == _BACKWARD or self._is_new_call(problem, 1 if name == _FORWARD else -1):
                self._tally.add(problem)

    def _is_new_call(self, problem: Problem, step: int) -> bool:
        """Says whether an event is a new call. An eager call shows as two operators, and a traced one as one."""
        self._lead[problem] += step
        return self._lead[problem] * step > 0


def _columns(arguments: Any) -> str:
    """Returns the description of an event's inputs as JSON text, which can key a cache."""
    if not isinstance(arguments, dict) or not arguments.keys() & {"Input Dims", "Input dims"}:
        raise ArgumentError("it has no shapes; profile with record_shapes=True")
    if not arguments.get("Concrete Inputs"):
        raise ArgumentError(
            "its stride and padding are unknown without 'Concrete Inputs'; use PyTorch 2.1 or later, or a cuDNN log"
        )
    columns = {name: arguments.get(name) for name in _COLUMNS} | {"Input Strides": arguments.get("Input Strides") or []}
    for name, column in columns.items():
        if not isinstance(column, list):
            raise ArgumentError(f"it lacks {name!r}")
    if len(text := json.dumps(list(columns.values()), default=float)) > _LONGEST_ARGUMENTS:
        raise ArgumentError("its inputs are not those of a convolution")
    return text


@lru_cache(2048)
def _problems(is_backward: bool, columns: str) -> tuple[Problem, ...]:
    # Forward: x, w, bias, then the geometry. Backward: dy, x, w, the bias's size, the geometry and a mask.
    shapes, types, scalars, strides = (column[is_backward:] for column in json.loads(columns))
    if min(map(len, (shapes, types, scalars, strides or shapes))) < 9 + is_backward:
        raise ArgumentError("it has too few inputs")
    stride, padding, dilation, transposed, output_padding, groups = map(str, scalars[3:9])
    x_shape, w_shape = (checks.integers("Input Dims", shape) for shape in shapes[:2])
    if types[0] != types[1]:
        raise ArgumentError(f"its input is {types[0]} and its weight {types[1]}")
    is_transposed = parse.flag("transposed", transposed)
    values = {
        "x_shape": x_shape,
        "w_shape": w_shape,
        "dtype": parse.dtype(str(types[0])),
        "stride": parse.per_axis("stride", stride),
        "padding": parse.per_axis("padding", padding),
        "dilation": parse.per_axis("dilation", dilation),
        "groups": parse.integer("groups", groups),
        "transposed": is_transposed,
        "output_padding": parse.per_axis("output_padding", output_padding) if is_transposed else 0,
        "bias": scalars[2] not in ("", "[]", "[0]") if is_backward else bool(shapes[2]),
    }
    # PyTorch copies both operands to channels-last if either is, except in float64.
    is_last = any(map(suggests_channels_last, (x_shape, w_shape), strides)) and values["dtype"] != "float64"
    directions = _gradients(str(scalars[9])) if is_backward else ["forward"]
    return tuple(problem_from_fields(values | layouts(is_last, is_last) | {"direction": each}) for each in directions)


def _gradients(mask: str) -> list[str]:
    if not (wanted := re.fullmatch(r"\[(True|False), (True|False), (?:True|False)\]", mask)):
        raise ArgumentError(f"its output mask {mask!r} is unreadable")
    return [
        name for name, on in zip(("backward_data", "backward_filter"), wanted.groups(), strict=True) if on == "True"
    ]


def suggests_channels_last(shape: Shape, recorded: Any) -> bool:
    strides = checks.integers("Input Strides", recorded)
    if len(strides) != len(shape):
        raise ArgumentError(f"strides {strides} do not go with the shape {shape}")
    if len(shape) < 4:
        return False  # PyTorch makes the input of a 1-D convolution contiguous.
    # Unlike us, it also reads the strides of axes of size 1, as in a depthwise or pointwise filter.
    return is_channels_last(shape, strides) or strides == packed_strides(shape, True) != packed_strides(shape, False)
