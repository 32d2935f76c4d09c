"""This module reads the graphs that cudnn-frontend prints as JSON, in its log or in a caller's error message."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from pycudnn._core import checks
from pycudnn._core.operands import MAX_ALIGNMENT
from pycudnn._core.strides import is_channels_last, packed_strides
from pycudnn._workloads import json_values, parse, source
from pycudnn._workloads.source import LONGEST_UNIT, Block
from pycudnn._workloads.tally import Tally
from pycudnn._workloads.tensors import FLIPPED, FUSED, HALF_SUMS, Tensor, problem_of
from pycudnn.errors import ArgumentError, ArgumentTypeError
from pycudnn.problem import Problem

# Each tag has its pass, and the node's names for x, w and y.
_NODES = {
    "CONV_FPROP": ("forward", ("X", "W", "Y")),
    "CONV_DGRAD": ("backward_data", ("DX", "W", "DY")),
    "CONV_WGRAD": ("backward_filter", ("X", "DW", "DY")),
}
_TAG = re.compile(r'"CONV_(?:FPROP|DGRAD|WGRAD)\\?"')
# A graph that is printed over many lines may have a logger's prefix on each. A tensor may be named "context".
_START = re.compile(
    r'"tensors"\s*:\s*\{|(?P<start>\{)(?:\s*+|[ \t]*\n(?P<prefix>[^\n"{]{1,200}))'
    r'"(?:context|cudnn_(?:backend|frontend)_version|gid|json_version|nodes|tensors)"(?=\s*:)'
)
_LONGEST_START = 300


def occurs_in(text: str) -> bool:
    return bool(_TAG.search(text))


def read(text: Iterable[Block], tally: Tally) -> None:
    for line, section in _sections(text, tally):
        if not occurs_in(section):
            continue
        try:
            graph = _decoded(section)
        except ArgumentError as error:
            tally.warn(line, f"a graph is not counted: {error}", important=True)
        else:
            _add_graph(line, graph, tally)


def _sections(text: Iterable[Block], tally: Tally) -> Iterator[Block]:
    """Splits the text where each graph starts. A section also holds the other output that follows its graph."""
    line, rest = 1, ""
    try:
        for block in text:
            line, added = line if rest else block.line, source.uncoloured(block.text)
            if '\\"tag\\"' in added:  # The graph is quoted in a string.
                added = added.replace('\\"', '"').replace("\\n", " ")
            searched, rest = max(len(rest) - _LONGEST_START, 0), rest + added
            cuts = [match.start() for match in _START.finditer(rest, searched) if match["start"] and match.start()]
            if len(rest) - max(cuts, default=0) > LONGEST_UNIT:
                cuts.append(len(rest) - _LONGEST_START)
            start = 0
            for cut in cuts:
                yield Block(line, rest[start:cut])
                line, start = line + rest.count("\n", start, cut), cut
            rest = rest[start:]
    except source.CutOffError as error:
        tally.warn(error.line, f"{error}; the graphs before that are counted", important=True)
    yield Block(line, rest)


def _decoded(section: str) -> dict[str, Any]:
    if not (start := _START.match(section)) or not start["start"]:
        raise ArgumentError("its beginning is missing")
    first, *others = section.split("\n")
    prefix = len((start["prefix"] or "").rstrip())
    # Joining the lines also mends a graph that a terminal has wrapped.
    graph = json_values.first_value(first + "".join(line[prefix:] for line in others))
    if not isinstance(nodes := graph.get("nodes"), list) or not all(isinstance(node, dict) for node in nodes):
        raise ArgumentError("it lacks a list of nodes")
    return dict(graph)


def _add_graph(line: int, graph: dict[str, Any], tally: Tally) -> None:
    for node in graph["nodes"]:
        if str(node.get("tag")) not in _NODES:
            continue
        try:
            problem, warnings = _problem(node, graph)
        except KeyError as error:
            tally.warn(line, f"a convolution is not counted: its graph lacks {error}")
        except (ArgumentError, ArgumentTypeError, AttributeError, TypeError, RecursionError) as error:
            tally.warn(line, f"a convolution is not counted: {error}")
        else:
            # A graph is printed each time that it is built or fails, which does not say how often it runs.
            tally.mention(problem)
            for warning in (*warnings, *[FUSED] * (len(graph["nodes"]) > 1)):
                tally.warn(line, warning)


def _problem(node: dict[str, Any], graph: dict[str, Any]) -> tuple[Problem, tuple[str, ...]]:
    direction, ports = _NODES[node["tag"]]
    context, tensors = graph.get("context", {}), graph["tensors"]
    # Version 1.0 of the JSON keys the tensors by name, and 2.0 lists them with their uids.
    if isinstance(tensors, list):
        tensors = {str(tensor["uid"]): tensor for tensor in tensors}
    keys = [str((node["inputs"] | node["outputs"])[port]) for port in ports]
    if len(set(keys)) < len(keys):
        raise ArgumentError("two of its tensors have the same name, so only one of them is shown")
    x, w, y = (_tensor(tensors[key], context) for key in keys)
    before, after = (checks.integers(key, node[key]) for key in ("pre_padding", "post_padding"))
    if len(before) != len(after):
        raise ArgumentError("pre_padding and post_padding differ in length")
    geometry = {"stride": node["stride"], "dilation": node["dilation"], "padding": [*zip(before, after, strict=True)]}
    if not y.shape and len(x.shape) == len(w.shape) > 2:  # The graph has not been validated yet.
        groups = x.shape[1] // w.shape[1]
        y = y._replace(shape=Problem(x.shape, w.shape, dtype="float32", groups=groups, **geometry).y_shape)
    # A virtual tensor is never stored, so it follows the layout of one that is.
    stored = next((each for each in (x, y, w) if each.dtype and len(each.strides) == len(each.shape) > 2), None)
    is_last = stored is None or is_channels_last(stored.shape, stored.strides)
    x, w, y = (_with_strides(each, is_last) for each in (x, w, y))
    problem, warnings = problem_of(x, w, y, direction, **geometry)
    if node.get("math_mode") == "CONVOLUTION":
        warnings += (FLIPPED,)
    if (node.get("compute_data_type") or context.get("compute_data_type")) == "HALF":
        warnings += (HALF_SUMS,)
    return problem, warnings


def _tensor(fields: dict[str, Any], context: dict[str, Any]) -> Tensor:
    shape, strides = checks.integers("dim", fields["dim"], low=1), checks.integers("stride", fields["stride"])
    if fields.get("is_virtual"):
        return Tensor(shape, strides, None)
    if (reordering := fields.get("reordering_type")) not in (None, "NONE"):
        raise ArgumentError(f"reordering_type {reordering} is not supported")
    dtype = parse.dtype(str(fields["data_type"] or context["io_data_type"]))
    return Tensor(shape, strides, dtype, checks.integer("alignment", fields.get("alignment", MAX_ALIGNMENT)))


def _with_strides(tensor: Tensor, is_last: bool) -> Tensor:
    """Packs a virtual tensor in this layout. Any other without strides is channels-last, as in cudnn-frontend."""
    if len(tensor.shape) < 3 or (tensor.dtype and tensor.strides):
        return tensor
    return tensor._replace(strides=packed_strides(tensor.shape, is_last or bool(tensor.dtype)))
