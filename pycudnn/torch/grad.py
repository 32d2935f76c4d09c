"""Computes the functions of `torch.nn.grad` with pycudnn. Operands may have any strides."""

from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any

from pycudnn.problem import PerAxis
from pycudnn.torch._conv.operators import OURS, count_for_torch, is_integer
from pycudnn.torch._conv.second_derivative import ATEN
from pycudnn.torch._override import Tensor
from pycudnn.torch._routing import are_plain

__all__ = ["conv1d_input", "conv1d_weight", "conv2d_input", "conv2d_weight", "conv3d_input", "conv3d_weight"]


def _input_gradient(
    input_size: Sequence[int],
    weight: Tensor,
    grad_output: Tensor,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Tensor:
    """Returns the gradient of a convolution with respect to its input."""
    return _gradient(0, grad_output, _shaped(grad_output, input_size), weight, (stride, padding, dilation), groups)


def _weight_gradient(
    input: Tensor,
    weight_size: Sequence[int],
    grad_output: Tensor,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Tensor:
    """Returns the gradient of a convolution with respect to its weight."""
    return _gradient(1, grad_output, input, _shaped(grad_output, weight_size), (stride, padding, dilation), groups)


# The tensors show how many spatial axes there are.
conv1d_input = conv2d_input = conv3d_input = _input_gradient
conv1d_weight = conv2d_weight = conv3d_weight = _weight_gradient


def _shaped(like: Tensor, shape: Sequence[int]) -> Tensor:
    """Returns a placeholder for the tensor that a gradient is for, of which only the shape is read."""
    return like.new_empty(()).expand(shape)


def _gradient(which: int, dy: Tensor, x: Tensor, w: Tensor, per_axis: Sequence[Any], groups: int) -> Tensor:
    lists = [list(each) if isinstance(each, Iterable) else [each] for each in per_axis]
    if are_plain(dy, x, w) and all(map(is_integer, chain(*lists, [groups]))):
        backward = OURS.backward
    else:
        backward = ATEN.backward
        count_for_torch(dy)
    return backward(dy, x, w, None, *lists, False, [0], groups, [which == 0, which == 1, False])[which]
