"""Computes convolution in plain NumPy, accumulated and returned in float64.

This is the oracle for the tests and the implementation behind `pycudnn.conv` for arrays in host memory.
It shares nothing with the GPU paths but argument checking. Operands may have any real dtype.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pycudnn._core.activations import NEGATIVE_SLOPE, activated, checked_activation
from pycudnn._core.strides import Shape
from pycudnn.errors import ArgumentError, ArgumentTypeError
from pycudnn.problem import Padding, PerAxis, Problem

__all__ = ["conv", "conv_backward_bias", "conv_backward_data", "conv_backward_filter", "conv_transpose"]

_Array = NDArray[np.float64]
_Index = tuple[Any, ...]


def conv(
    x: ArrayLike,
    w: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    activation: str | None = None,
    negative_slope: float = NEGATIVE_SLOPE,
    residual: ArrayLike | None = None,
) -> _Array:
    """Returns the cross-correlation of x (N, C, ...) with w (K, C/groups, ...), plus bias and residual, activated."""
    x, w = _as_float64("x", x), _as_float64("w", w)
    problem = _problem(x.shape, w.shape, stride, padding, dilation, groups, False, 0)
    return _epilogue(_gather(x, w, problem, problem.y_shape), bias, residual, activation, negative_slope)


def conv_transpose(
    x: ArrayLike,
    w: ArrayLike,
    bias: ArrayLike | None = None,
    output_padding: PerAxis = 0,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    activation: str | None = None,
    negative_slope: float = NEGATIVE_SLOPE,
    residual: ArrayLike | None = None,
) -> _Array:
    """Returns the transposed convolution of x (N, C, ...) with w (C, K/groups, ...), with the epilogue of `conv`."""
    x, w = _as_float64("x", x), _as_float64("w", w)
    problem = _problem(x.shape, w.shape, stride, padding, dilation, groups, True, output_padding)
    return _epilogue(_scatter(x, w, problem, problem.y_shape), bias, residual, activation, negative_slope)


def conv_backward_data(
    dy: ArrayLike,
    w: ArrayLike,
    x_shape: Sequence[int],
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    transposed: bool = False,
    output_padding: PerAxis = 0,
) -> _Array:
    """Returns the gradient with respect to x."""
    dy, w = _as_float64("dy", dy), _as_float64("w", w)
    problem = _problem(x_shape, w.shape, stride, padding, dilation, groups, transposed, output_padding)
    _check_shape("dy", dy, problem.y_shape)
    return (_gather if transposed else _scatter)(dy, w, problem, problem.x_shape)


def conv_backward_filter(
    x: ArrayLike,
    dy: ArrayLike,
    w_shape: Sequence[int],
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    transposed: bool = False,
    output_padding: PerAxis = 0,
) -> _Array:
    """Returns the gradient with respect to w."""
    x, dy = _as_float64("x", x), _as_float64("dy", dy)
    problem = _problem(x.shape, w_shape, stride, padding, dilation, groups, transposed, output_padding)
    _check_shape("dy", dy, problem.y_shape)
    image, features = (dy, x) if transposed else (x, dy)
    dw = np.zeros(problem.w_shape)
    for tap, in_image, in_features in _taps(problem, image.shape, features.shape):
        products = _by_group(features[in_features], groups) @ _by_group(image[in_image], groups).swapaxes(1, 2)
        dw[tap] = products.reshape(problem.w_shape[:2])
    return dw


def conv_backward_bias(dy: ArrayLike) -> _Array:
    """Returns the gradient with respect to the bias: dy summed over all axes but the channels."""
    dy = _as_float64("dy", dy)
    if not 3 <= dy.ndim <= 5:
        raise ArgumentError(f"dy.shape={dy.shape} must be N, K and then one to three spatial axes")
    return np.asarray(dy.sum(axis=(0, *range(2, dy.ndim))))


# Below, the "image" is the tensor that the filter slides over and the "features" hold one value per
# filter position: x and y, or y and x if the convolution is transposed.


def _gather(image: _Array, w: _Array, problem: Problem, shape: Shape) -> _Array:
    features = np.zeros(shape)
    for tap, in_image, in_features in _taps(problem, image.shape, shape):
        matrices = w[tap].reshape(problem.groups, -1, w.shape[1])
        _add_by_group(features[in_features], matrices @ _by_group(image[in_image], problem.groups))
    return features


def _scatter(features: _Array, w: _Array, problem: Problem, shape: Shape) -> _Array:
    image = np.zeros(shape)
    for tap, in_image, in_features in _taps(problem, shape, features.shape):
        matrices = w[tap].reshape(problem.groups, -1, w.shape[1]).swapaxes(1, 2)
        _add_by_group(image[in_image], matrices @ _by_group(features[in_features], problem.groups))
    return image


def _taps(problem: Problem, image: Shape, features: Shape) -> Iterator[tuple[_Index, _Index, _Index]]:
    """Yields, for each filter tap that meets the image, its index and the slices of both tensors that it links."""
    if image[0] == 0:
        return
    for tap in np.ndindex(problem.w_shape[2:]):
        in_image, in_features = [], []
        for axis, k in enumerate(tap):
            stride = problem.stride[axis]
            shift = k * problem.dilation[axis] - problem.padding[axis][0]
            first = max(0, -(shift // stride))
            last = min(features[2 + axis] - 1, (image[2 + axis] - 1 - shift) // stride)
            if first > last:
                break
            in_features.append(slice(first, last + 1))
            in_image.append(slice(first * stride + shift, last * stride + shift + 1, stride))
        else:
            yield (..., *tap), (..., *in_image), (..., *in_features)


def _by_group(tensor: _Array, groups: int) -> _Array:
    """Reshapes (N, C, *spatial) to (groups, C/groups, positions)."""
    return tensor.swapaxes(0, 1).reshape(groups, tensor.shape[1] // groups, -1)


def _add_by_group(target: _Array, grouped: _Array) -> None:
    channels_first = target.swapaxes(0, 1)
    channels_first += grouped.reshape(channels_first.shape)


def _epilogue(
    y: _Array, bias: ArrayLike | None, residual: ArrayLike | None, activation: str | None, negative_slope: float
) -> _Array:
    if bias is not None:
        bias = _as_float64("bias", bias)
        _check_shape("bias", bias, y.shape[1:2])
        y += bias.reshape(-1, *[1] * (y.ndim - 2))
    if residual is not None:
        residual = _as_float64("residual", residual)
        _check_shape("residual", residual, y.shape)
        y += residual
    return activated(y, *checked_activation(activation, negative_slope))


def _problem(
    x_shape: Sequence[int],
    w_shape: Sequence[int],
    stride: PerAxis,
    padding: Padding,
    dilation: PerAxis,
    groups: int,
    transposed: bool,
    output_padding: PerAxis,
) -> Problem:
    return Problem(
        x_shape,
        w_shape,
        dtype="float64",
        stride=stride,
        padding=padding,
        dilation=dilation,
        groups=groups,
        transposed=transposed,
        output_padding=output_padding,
    )


def _as_float64(name: str, values: ArrayLike) -> _Array:
    try:
        return np.asarray(values).astype(np.float64, casting="same_kind", copy=False)
    except (TypeError, ValueError) as error:
        raise ArgumentTypeError(f"{name} is not an array of real numbers: {error}") from None


def _check_shape(name: str, array: _Array, expected: Shape) -> None:
    if array.shape != expected:
        raise ArgumentError(f"{name}.shape={array.shape} must be {expected}")
