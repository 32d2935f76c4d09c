"""Offers convolution and its gradients as functions of arrays.

All of them take these keywords:

    stride, dilation: an int, or one per spatial axis.
    padding: an int; one entry per axis, each an int or a (before, after) pair; "valid", "same" or "causal".
    groups: how many groups the channels fall into.
    out, alpha, beta: out = alpha * result + beta * out. With beta 0, `out` is never read.
    stream: an int or an object with `__cuda_stream__`. None is the array library's current stream.
    options: a `pycudnn.Options`.

`conv` and `conv_transpose` also take an epilogue, out = activation(alpha * (conv + bias) + residual) + beta * out:

    activation: "relu", "relu6", "silu", "gelu", "gelu_tanh", "hardswish" or "leaky_relu".
    negative_slope: what "leaky_relu" multiplies negative values by.
    residual: an array of the result's shape and dtype.

The caller's arrays are only read: their data, strides, shape and offset never change. `out` alone is written.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from pycudnn._conv.binding import bind_convolution, bind_double_backward, bind_forward
from pycudnn._conv.double_backward import INPUTS, OUTPUTS
from pycudnn._core import checks
from pycudnn._core.activations import NEGATIVE_SLOPE
from pycudnn._engine.calls.dispatch import Function
from pycudnn.options import DEFAULT_OPTIONS, Options, checked_options
from pycudnn.plan import Gradients, triple_of_outputs
from pycudnn.problem import Padding, PerAxis

__all__ = [
    "DoubleGradients",
    "conv",
    "conv_backward",
    "conv_backward_bias",
    "conv_backward_data",
    "conv_backward_filter",
    "conv_double_backward",
    "conv_transpose",
]

_ALL = (True, True, True)


class DoubleGradients(NamedTuple):
    """Holds the results of `conv_double_backward`. One is None where it was not needed, or has no term."""

    ddy: Any
    dx: Any
    dw: Any


def conv(
    x: Any,
    w: Any,
    bias: Any = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    activation: str | None = None,
    negative_slope: float = NEGATIVE_SLOPE,
    residual: Any = None,
    out: Any = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    stream: Any = None,
    options: Options | None = None,
) -> Any:
    """Returns the cross-correlation of x (N, C, ...) with w (K, C/groups, ...), plus bias (K,)."""
    keywords = ("forward", stride, padding, dilation, groups, activation, negative_slope)
    options = DEFAULT_OPTIONS if options is None else checked_options(options)
    _FORWARD.invoke(arrays := [x, w, bias, residual, out], keywords, alpha, beta, stream, options)
    return arrays[-1]


def conv_transpose(
    x: Any,
    w: Any,
    bias: Any = None,
    output_padding: PerAxis = 0,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    activation: str | None = None,
    negative_slope: float = NEGATIVE_SLOPE,
    residual: Any = None,
    out: Any = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    stream: Any = None,
    options: Options | None = None,
) -> Any:
    """Returns the transposed convolution of x (N, C, ...) with w (C, K/groups, ...), plus bias (K,)."""
    keywords = ("forward", stride, padding, dilation, groups, True, output_padding, activation, negative_slope)
    _FORWARD.invoke(arrays := [x, w, bias, residual, out], keywords, alpha, beta, stream, checked_options(options))
    return arrays[-1]


def conv_backward_data(
    dy: Any,
    w: Any,
    x_shape: Sequence[int],
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    transposed: bool = False,
    output_padding: PerAxis = 0,
    out: Any = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    stream: Any = None,
    options: Options | None = None,
) -> Any:
    """Returns the gradient with respect to x."""
    keywords = ("backward_data", stride, padding, dilation, groups, transposed, output_padding, x_shape)
    _BACKWARD_DATA.invoke(arrays := [dy, w, out], keywords, alpha, beta, stream, checked_options(options))
    return arrays[-1]


def conv_backward_filter(
    x: Any,
    dy: Any,
    w_shape: Sequence[int],
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    transposed: bool = False,
    output_padding: PerAxis = 0,
    out: Any = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    stream: Any = None,
    options: Options | None = None,
) -> Any:
    """Returns the gradient with respect to w. For 16-bit operands, `out` may be float32."""
    keywords = ("backward_filter", stride, padding, dilation, groups, transposed, output_padding, w_shape)
    _BACKWARD_FILTER.invoke(arrays := [x, dy, out], keywords, alpha, beta, stream, checked_options(options))
    return arrays[-1]


def conv_backward_bias(
    dy: Any,
    *,
    out: Any = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    stream: Any = None,
    options: Options | None = None,
) -> Any:
    """Returns the gradient with respect to the bias. For a 16-bit dy, `out` may be float32."""
    _BACKWARD_BIAS.invoke(arrays := [dy, out], ("backward_bias",), alpha, beta, stream, checked_options(options))
    return arrays[-1]


def conv_backward(
    dy: Any,
    x: Any,
    w: Any,
    need: Sequence[bool] = _ALL,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    transposed: bool = False,
    output_padding: PerAxis = 0,
    out: Sequence[Any] | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    stream: Any = None,
    options: Options | None = None,
) -> Gradients:
    """Returns those of (dx, dw, db) that `need` asks for. `out` is a triple, with None for any to be allocated."""
    keywords = ("backward", stride, padding, dilation, groups, transposed, output_padding, need)
    arrays = [dy, x, w, *triple_of_outputs(out, need)]
    if need is not _ALL and not any(checks.triple_of_flags("need", need)):
        return Gradients(None, None, None)
    _BACKWARD.invoke(arrays, keywords, alpha, beta, stream, checked_options(options))
    return Gradients(*arrays[3:])


def conv_double_backward(
    dy: Any,
    x: Any,
    w: Any,
    ddx: Any = None,
    ddw: Any = None,
    ddb: Any = None,
    need: Sequence[bool] = (True, True, True),
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    transposed: bool = False,
    output_padding: PerAxis = 0,
    out: Sequence[Any] | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    stream: Any = None,
    options: Options | None = None,
) -> DoubleGradients:
    """Returns the gradients with respect to the dy, x and w of `conv_backward`, given those of its results.

        ddy = conv(ddx, w) + conv(x, ddw) + ddb
        dx = conv_backward_data(dy, ddw)
        dw = conv_backward_filter(ddx, dy)

    None stands for zeros, in arguments and results. `out` is a triple, with None for any to be allocated; one
    to which no term contributes becomes beta * out. The other keywords are those of `conv_backward`.
    """
    need = checks.triple_of_flags("need", need)
    keywords = ("double_backward", stride, padding, dilation, groups, transposed, output_padding, need)
    arrays = [dy, x, w, ddx, ddw, ddb, *triple_of_outputs(out, need)]
    _DOUBLE_BACKWARD.invoke(arrays, keywords, alpha, beta, stream, checked_options(options))
    ddy, dx, dw = arrays[-3:]
    return DoubleGradients(
        None if ddx is None and ddw is None and ddb is None else ddy,
        None if ddw is None else dx,
        None if ddx is None else dw,
    )


_FORWARD = Function(("x", "w"), ("y",), bind_forward, optional=("bias", "residual"))
_BACKWARD_DATA = Function(("dy", "w"), ("dx",), bind_convolution)
_BACKWARD_FILTER = Function(("x", "dy"), ("dw",), bind_convolution)
_BACKWARD_BIAS = Function(("dy",), ("db",), bind_convolution)
_BACKWARD = Function(("dy", "x", "w"), ("dx", "dw", "db"), bind_convolution)
_DOUBLE_BACKWARD = Function(INPUTS[:3], OUTPUTS, bind_double_backward, optional=INPUTS[3:])
