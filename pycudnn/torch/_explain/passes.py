"""Reads a call of one of aten's convolutions or norms as a `Pass`: what it computes, and the least work for that."""

import math
from contextlib import suppress
from typing import Any, NamedTuple

from pycudnn._conv.operation import Convolution
from pycudnn._core.dtypes import FLOATS, accumulator
from pycudnn._core.strides import is_channels_last
from pycudnn._engine.operation import Operation
from pycudnn._norm.operation import Norm
from pycudnn._norm.problem import STATISTICS, NormProblem
from pycudnn._workloads import describe_layer
from pycudnn._workloads.torch_trace import suggests_channels_last
from pycudnn.errors import ArgumentError, ArgumentTypeError
from pycudnn.problem import LAYOUTS, Problem, variant_of
from pycudnn.torch._explain.watching import Event
from pycudnn.torch._override import Tensor

_KINDS = {
    "aten::convolution": "convolution",
    "aten::native_batch_norm": "batch norm",
    "aten::cudnn_batch_norm": "batch norm",
    "aten::native_group_norm": "group norm",
}


class Pass(NamedTuple):
    """A pass is the forward or the backward half of one layer. Both halves have the same first three fields."""

    module: str
    kind: str
    shape: str
    is_backward: bool
    # None if pycudnn has no such operation.
    operation: Operation | None = None
    dtype: Any = None
    # Each operand counts once.
    nbytes: int = 0
    flops: int = 0


def pass_of(event: Event) -> Pass | None:
    if (kind := _KINDS.get(event.name.removesuffix("_backward"))) is None:
        return None
    named = event.named
    found = Pass(event.module, kind, _described(named["input"]), event.name.endswith("_backward"))
    if _dtype_name(named["input"]) in FLOATS:
        with suppress(ArgumentError, ArgumentTypeError):  # torch may take it all the same, or has its own error.
            return (_convolution if kind == "convolution" else _norm)(found, named)
    return found


def _convolution(found: Pass, named: dict[str, Any]) -> Pass:
    x, w = named["input"], named["weight"]
    is_last = any(suggests_channels_last(tuple(each.shape), each.stride()) for each in (x, w))
    # For torch, a list of one entry stands for every axis.
    per_axis = {
        name: each[0] if len(each := named[name]) == 1 else each
        for name in ("stride", "padding", "dilation", "output_padding")
    }
    layer = Problem(
        x.shape,
        w.shape,
        dtype=_dtype_name(x),
        layout=LAYOUTS[is_last and _dtype_name(x) != "float64"],
        groups=named["groups"],
        transposed=named["transposed"],
        **per_axis,
    )
    x_size, w_size, y_size = x.numel(), w.numel(), math.prod(layer.y_shape)
    products = w_size * (x_size // x.shape[1] if layer.transposed else y_size // layer.y_shape[1])
    # A stride may step over some of x.
    x_read = min(x_size, products * layer.groups // layer.y_shape[1])
    if found.is_backward:
        need = dx, dw, _ = tuple(named["output_mask"])
        problem = variant_of(layer, direction="backward", need=need)
        elements, products = y_size + dx * (w_size + x_size) + dw * (x_read + w_size), (dx + dw) * products
    else:
        problem, elements = variant_of(layer, bias=named["bias"] is not None), x_read + w_size + y_size
    return found._replace(
        shape=describe_layer(layer),
        operation=Convolution(problem),
        dtype=x.dtype,
        nbytes=elements * x.element_size(),
        flops=2 * products,
    )


def _norm(found: Pass, named: dict[str, Any]) -> Pass:
    x, groups = named["input"], named.get("group")
    dtype, shape = _dtype_name(x), tuple(x.shape)
    wide = accumulator(dtype)
    problem = NormProblem(
        ("x", *STATISTICS, *(("dy", "dx") if found.is_backward else ("y",))),
        shape,
        dtype,
        parameter_dtype=wide,
        running_dtype=wide,
        statistic_dtype=wide,
        # On a GPU, torch makes a group norm's input contiguous.
        channels_last=groups is None and is_channels_last(shape, x.stride()),
        groups=groups,
        training=named.get("training", named.get("train", True)),
    )
    words = _described(x), f"groups {groups}" * bool(groups), "channels_last" * problem.channels_last
    nbytes = (2 + found.is_backward) * x.nbytes
    return found._replace(shape=" ".join(filter(None, words)), operation=Norm(problem), nbytes=nbytes)


def _dtype_name(x: Tensor) -> str:
    return str(x.dtype).removeprefix("torch.")


def _described(x: Tensor) -> str:
    return f"{'x'.join(map(str, x.shape))} {_dtype_name(x)}"
