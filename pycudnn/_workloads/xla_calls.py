"""This module finds the problem and the engine of one of XLA's custom calls."""

import json
import re
from typing import Any

from pycudnn._conv.families.cudnn import graph
from pycudnn._workloads import parse
from pycudnn._workloads.messages import printable
from pycudnn._workloads.tensors import FLIPPED, FUSED, Tensor, problem_of
from pycudnn.errors import ArgumentError
from pycudnn.problem import Problem

# As in bf16[4,20,20,24]{3,2,1,0}. The braces list the axes from the fastest to the slowest, and may be left out.
SHAPE = r"\b[a-z]\w{1,15}\[[^\[\]]{0,120}\](?:\{[^{}]{0,80}\})?"
_FUSED_CALL = "__cudnn$convBiasActivationForward"
# The pass, and the places of x, w and y among the result and the first two operands.
_TARGETS = {
    "__cudnn$convForward": ("forward", (1, 2, 0)),
    "__cudnn$convBackwardInput": ("backward_data", (0, 2, 1)),
    "__cudnn$convBackwardFilter": ("backward_filter", (1, 0, 2)),
    _FUSED_CALL: ("forward", (1, 2, 0)),
}
_WINDOW_DEFAULTS = {"stride": "1", "pad": "0_0", "lhs_dilate": "1", "rhs_dilate": "1", "rhs_reversal": "0"}


def call_of(target: str, result: str, operands: list[str], text: str) -> tuple[Problem, str | None, tuple[str, ...]]:
    """Returns a call's problem, algorithm and warnings. `text` is what follows "custom-call("."""
    if target not in _TARGETS:
        raise ArgumentError(f"{target} is not supported")
    direction, places = _TARGETS[target]
    attributes = re.split("metadata=|backend_config=", text, maxsplit=1)[0]  # JAX's metadata repeats some names.
    if not (labels := re.search(r"dim_labels=(\w{1,9})_(\w{1,9})-(?:>|&gt;)(\w{1,9})", attributes)):
        raise ArgumentError("it lacks dim_labels")
    shapes = [result, *operands]
    x, w, y = map(_tensor, (shapes[place] for place in places), labels.groups(), ("bf", "oi", "bf"))
    window = _window(attributes, w)
    if _count(attributes, "batch_group_count") != 1:
        raise ArgumentError("batch_group_count is not supported")
    warnings: tuple[str, ...] = (FLIPPED,) if any(window["rhs_reversal"]) else ()
    if set(window["lhs_dilate"]) != {1}:
        if direction != "forward":
            raise ArgumentError("lhs_dilate is not supported in a gradient")
        x = _tensor(shapes[1], labels[1], "bf", window["lhs_dilate"])
        warnings += ("a call with lhs_dilate is counted with the zeros in its input, as XLA passes it to cuDNN",)
    problem, layout_warnings = problem_of(
        x,
        w,
        y,
        direction,
        stride=window["stride"],
        padding=window["pad"],
        dilation=window["rhs_dilate"],
        groups=_count(attributes, "feature_group_count"),
        bias=target == _FUSED_CALL,
        accumulate=target == _FUSED_CALL and len(operands) > 3,
    )
    if target == _FUSED_CALL:
        return problem, None, (*layout_warnings, *warnings, FUSED)
    try:
        return problem, _engine_name(text), layout_warnings + warnings
    except ArgumentError as error:
        return problem, None, (*layout_warnings, *warnings, f"the engine is not named: {error}")


def _tensor(printed: str, labels: str, leading: str, spread: tuple[int, ...] = ()) -> Tensor:
    """Parses a shape into pycudnn's order of axes. `spread` is the input's dilation along each spatial axis."""
    dtype, dimensions, layout = re.split(r"[\[\]]", printed, maxsplit=2)
    sizes = list(parse.shape("a shape", dimensions))
    order = leading + "012"[: max(len(sizes) - 2, 0)]
    if sorted(labels) != sorted(order) or len(sizes) != len(order):
        raise ArgumentError(f"the labels {labels} do not describe {printed} as a 1-D, 2-D or 3-D tensor")
    axes = [labels.index(label) for label in order]
    for axis, distance in zip(axes[2:], spread, strict=False):
        sizes[axis] = (sizes[axis] - 1) * distance + 1
    fastest_first = parse.shape("a layout", layout.strip("{}").partition(":")[0]) if layout else sorted(axes)[::-1]
    if sorted(fastest_first) != sorted(axes):
        raise ArgumentError(f"the layout of {printed} does not list its axes")
    strides, extent = {}, 1
    for axis in fastest_first:
        strides[axis], extent = extent, extent * max(sizes[axis], 1)
    return Tensor(tuple(sizes[axis] for axis in axes), tuple(strides[axis] for axis in axes), parse.dtype(dtype))


def _window(attributes: str, w: Tensor) -> dict[str, Any]:
    if not (found := re.search(r"window=\{([^{}]{1,400})\}", attributes)):
        raise ArgumentError("it lacks a window")
    rank = len(w.shape) - 2
    printed = {key: "x".join([value] * rank) for key, value in _WINDOW_DEFAULTS.items()}
    printed |= {key: value for key, _, value in (entry.partition("=") for entry in found[1].split())}
    window: dict[str, Any] = {
        "pad": [parse.shape("pad", pair.replace("_", ",")) for pair in printed.pop("pad").split("x")]
    }
    window |= {key: tuple(parse.integer(key, each) for each in value.split("x")) for key, value in printed.items()}
    if window.keys() != {"size", *_WINDOW_DEFAULTS} or any(len(values) != rank for values in window.values()):
        raise ArgumentError(f"its window {found[1]!r} is unreadable")
    if window["size"] != w.shape[2:]:
        raise ArgumentError(f"its window has the size {window['size']}, but its filter {w.shape[2:]}")
    return window


def _count(attributes: str, name: str) -> int:
    found = re.search(rf"{name}=([^\s,]*)", attributes)
    return parse.integer(name, found[1]) if found else 1


def _engine_name(text: str) -> str | None:
    """Returns the name of the engine that XLA chose, or None if it has not chosen yet."""
    if not (start := re.search(r'"algorithm": ?(?=\{)', text)):
        return None
    try:
        algorithm, _ = json.JSONDecoder().raw_decode(text, start.end())
        index = int(algorithm.get("algo_id", 0))
        knobs = sorted((int(kind), int(value)) for kind, value in algorithm.get("tuning_knobs", {}).items())
    except (ValueError, TypeError, AttributeError, OverflowError, RecursionError):
        raise ArgumentError("its algorithm is cut off or unreadable") from None
    # Releases that nest the configuration use the graph API, and the latest of them no longer say so.
    if not (algorithm.get("is_cudnn_frontend") or knobs or "cudnn_conv_backend_config" in text):
        raise ArgumentError("the number may be that of a fixed-function algorithm")
    return printable(graph.engine_name(index, knobs)) if index >= 0 else None
