"""Offers the norms as functions of any arrays. `out`, `stream` and `options` are those of `conv`."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from pycudnn._core import checks
from pycudnn._core.activations import NEGATIVE_SLOPE, checked_activation
from pycudnn._engine.calls.dispatch import Function
from pycudnn._norm.binding import Layer, bind_norm
from pycudnn._norm.problem import GRADIENTS, RUNNING, STATISTICS
from pycudnn.errors import ArgumentError
from pycudnn.options import Options, checked_options


class NormResult(NamedTuple):
    """Holds y, and the statistics that the backward pass takes. Those are float32, or float64 for such data."""

    y: Any
    mean: Any
    inv_std: Any


class NormGradients(NamedTuple):
    """A gradient is None where its array was not given."""

    dx: Any
    dweight: Any
    dbias: Any
    dresidual: Any


def batch_norm(
    x: Any,
    weight: Any = None,
    bias: Any = None,
    running_mean: Any = None,
    running_var: Any = None,
    *,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    activation: str | None = None,
    negative_slope: float = NEGATIVE_SLOPE,
    residual: Any = None,
    out: Any = None,
    stream: Any = None,
    options: Options | None = None,
) -> NormResult:
    """Returns y = activation((x - mean) * inv_std * weight + bias + residual), with statistics for each channel.

    x is (N, C, ...) with up to three spatial axes. The other arrays are (C,), but `residual` is like x.
    In training the statistics are those of x, and the running ones move towards them in place by the share
    `momentum`, the variance unbiased. Otherwise the running ones are used. `out` takes y, or is a `NormResult`.
    """
    layer = _layer(NormResult._fields, None, training, eps, activation, negative_slope)
    arrays = [x, weight, bias, residual, running_mean, running_var]
    return _forward(arrays, layer, _finite("momentum", momentum), out, stream, options)


def group_norm(
    x: Any,
    groups: int,
    weight: Any = None,
    bias: Any = None,
    *,
    eps: float = 1e-5,
    activation: str | None = None,
    negative_slope: float = NEGATIVE_SLOPE,
    residual: Any = None,
    out: Any = None,
    stream: Any = None,
    options: Options | None = None,
) -> NormResult:
    """Works like `batch_norm`, with statistics (N, groups) for each group of channels in each sample.

    With as many groups as channels it is an instance norm.
    """
    layer = _layer(NormResult._fields, checks.integer("groups", groups, 1), True, eps, activation, negative_slope)
    return _forward([x, weight, bias, residual, None, None], layer, 1.0, out, stream, options)


def batch_norm_backward(
    dy: Any,
    x: Any,
    mean: Any,
    inv_std: Any,
    weight: Any = None,
    bias: Any = None,
    *,
    training: bool,
    activation: str | None = None,
    negative_slope: float = NEGATIVE_SLOPE,
    residual: Any = None,
    out: Sequence[Any] | None = None,
    stream: Any = None,
    options: Options | None = None,
) -> NormGradients:
    """Returns the gradients of `batch_norm`, from its arguments and the `mean` and `inv_std` that it gave.

    `out` has an array or None for each of the four.
    """
    layer = _layer((), None, training, 0.0, activation, negative_slope)
    return _backward([x, dy, mean, inv_std, weight, bias, residual], layer, out, stream, options)


def group_norm_backward(
    dy: Any,
    x: Any,
    groups: int,
    mean: Any,
    inv_std: Any,
    weight: Any = None,
    bias: Any = None,
    *,
    activation: str | None = None,
    negative_slope: float = NEGATIVE_SLOPE,
    residual: Any = None,
    out: Sequence[Any] | None = None,
    stream: Any = None,
    options: Options | None = None,
) -> NormGradients:
    """Returns the gradients of `group_norm`, as `batch_norm_backward` does those of `batch_norm`."""
    layer = _layer((), checks.integer("groups", groups, 1), True, 0.0, activation, negative_slope)
    return _backward([x, dy, mean, inv_std, weight, bias, residual], layer, out, stream, options)


def _forward(arrays: list[Any], layer: Layer, momentum: float, out: Any, stream: Any, options: Any) -> NormResult:
    y, *statistics = checks.outputs(out, NormResult._fields) if isinstance(out, tuple | list) else (out, None, None)
    arrays += *statistics, y
    _FORWARD.invoke(arrays, layer, momentum, 0.0, stream, checked_options(options))
    return NormResult(arrays[-1], *arrays[-3:-1])


def _backward(arrays: list[Any], layer: Layer, out: Any, stream: Any, options: Any) -> NormGradients:
    targets = checks.outputs(out, GRADIENTS)
    sources = dict(zip(GRADIENTS, (arrays[0], *arrays[-3:]), strict=True))
    for (name, source), target in zip(sources.items(), targets, strict=True):
        if source is None and target is not None:
            raise ArgumentError(f"out has an array for {name}, but {name[1:]} is None")
    arrays += targets
    layer = layer._replace(results=tuple(name for name, source in sources.items() if source is not None))
    _BACKWARD.invoke(arrays, layer, 1.0, 0.0, stream, checked_options(options))
    return NormGradients(*arrays[-4:])


def _layer(results: tuple[str, ...], groups: int | None, training: Any, eps: Any, *activation: Any) -> Layer:
    return Layer(results, groups, checks.flag("training", training), checked_eps(eps), *checked_activation(*activation))


def checked_eps(eps: Any) -> float:
    if (number := _finite("eps", eps)) < 0:
        raise ArgumentError(f"eps={number} must not be negative")
    return number


def _finite(name: str, value: Any) -> float:
    if not math.isfinite(number := checks.real(name, value)):
        raise ArgumentError(f"{name}={number} must be finite")
    return number


_FORWARD = Function(("x",), ("y",), bind_norm, ("weight", "bias", "residual", *RUNNING, *STATISTICS), keyed=True)
_BACKWARD = Function(("x", "dy", *STATISTICS), GRADIENTS, bind_norm, ("weight", "bias", "residual"), keyed=True)
