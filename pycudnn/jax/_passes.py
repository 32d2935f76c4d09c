"""Recognises one of lax's convolutions as a pass of a layer.

lax writes every pass as a forward convolution. The data gradient of a strided layer dilates its left operand, and is
a transposed convolution. A filter gradient exchanges the batch with the channels, and has dy as its filter.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from pycudnn._core.dtypes import FLOATS
from pycudnn.errors import ArgumentError
from pycudnn.problem import Problem

# The axes of an array that hold N, C and the spatial axes, or K, C/groups and the filter's.
Spec = tuple[int, ...]
# It takes a problem's inputs and the shapes of its outputs, all with their axes in the order of memory.
Run = Callable[[Sequence[jax.Array], Sequence[Sequence[int]]], Sequence[jax.Array]]


class Pass(NamedTuple):
    problem: Problem
    # These are for the left operand, the right one and the result.
    specs: tuple[Spec, Spec, Spec]

    @property
    def is_depthwise_layer(self) -> bool:
        problem = self.problem
        return problem.direction == "forward" and not problem.transposed and 1 < problem.groups == problem.x_shape[1]

    def compute(self, run: Run, lhs: Any, rhs: Any) -> Any:
        """Arranges lax's operands for `run`, and its result for lax."""
        problem, (lhs_spec, rhs_spec, result_spec) = self
        is_forward = problem.direction == "forward"
        lhs, rhs = lax.transpose(lhs, lhs_spec), lax.transpose(rhs, rhs_spec)
        if problem.transposed and is_forward:
            rhs = _mirrored(rhs, problem.groups)
        (result,) = self._in_its_layout(run, (lhs, rhs), [problem.y_shape if is_forward else problem.w_shape])
        if problem.transposed and not is_forward:
            result = _mirrored(result, problem.groups)
        return lax.transpose(result, np.argsort(result_spec))

    def gradients(self, run: Run, dy: Any, x: Any, w: Any) -> list[Any]:
        """Does the same for both gradients of a forward pass that is not transposed."""
        x_spec, w_spec, y_spec = self.specs
        inputs = lax.transpose(dy, y_spec), lax.transpose(x, x_spec), lax.transpose(w, w_spec)
        dx, dw = self._in_its_layout(run, inputs, [self.problem.x_shape, self.problem.w_shape])
        return [lax.transpose(dx, np.argsort(x_spec)), lax.transpose(dw, np.argsort(w_spec))]

    def _in_its_layout(self, run: Run, inputs: Sequence[Any], shapes: Sequence[Sequence[int]]) -> list[Any]:
        rank = len(self.problem.x_shape)
        order = (0, *range(2, rank), 1) if self.problem.layout == "channels_last" else tuple(range(rank))
        results = run([lax.transpose(each, order) for each in inputs], [[each[at] for at in order] for each in shapes])
        return [lax.transpose(each, np.argsort(order)) for each in results]


def recognize(arrays: Sequence[Any], params: Mapping[str, Any]) -> Pass | None:
    """Takes the types of both operands and the result, and lax's parameters. Returns None if no `Problem` fits."""
    dtype = arrays[0].dtype
    # A size may be symbolic.
    if not all(isinstance(size, int | np.integer) and size for each in arrays for size in each.shape):
        return None
    if dtype.name not in FLOATS or any(each.dtype != dtype for each in arrays):
        return None

    specs = lhs_spec, rhs_spec, result_spec = tuple(map(tuple, params["dimension_numbers"]))
    stride, dilation, groups = params["window_strides"], params["rhs_dilation"], params["feature_group_count"]
    # With one group either reading is right, and the one that has the batch first needs no copy.
    is_forward = params["batch_group_count"] == 1 and (groups > 1 or lhs_spec[0] < lhs_spec[1])
    if not is_forward:
        specs = lhs_spec, rhs_spec, result_spec = tuple((spec[1], spec[0], *spec[2:]) for spec in specs)
        stride, dilation, groups = dilation, stride, params["batch_group_count"]
    x, second, third = (tuple(each.shape[axis] for axis in spec) for each, spec in zip(arrays, specs, strict=True))
    w, y = (second, third) if is_forward else (third, second)

    before = [low for low, _ in params["padding"]]
    reach = [step * (taps - 1) + 1 for taps, step in zip(w[2:], dilation, strict=True)]
    if all(step == 1 for step in params["lhs_dilation"]):
        geometry = _ordinary(x, w, y, stride, before, reach)
    elif all(step == 1 for step in stride):
        geometry = _transposed(x, (x[1], w[0] // groups, *w[2:]), y, params["lhs_dilation"], before, reach)
    else:
        return None
    try:
        problem = Problem(
            x,
            **geometry,
            dilation=dilation,
            groups=groups,
            dtype=dtype.name,
            layout="channels_last" if lhs_spec[1] == len(x) - 1 else "contiguous",
            direction="forward" if is_forward else "backward_filter",
        )
    except ArgumentError:
        # It crops its input, or has no spatial axis or more than three.
        return None
    return Pass(problem, (lhs_spec, rhs_spec, result_spec)) if problem.y_shape == y else None


def _ordinary(x: Spec, w: Spec, y: Spec, stride: Spec, before: Sequence[int], reach: Sequence[int]) -> dict[str, Any]:
    axes = zip(x[2:], y[2:], stride, before, reach, strict=True)
    padding = [(low, max((outputs - 1) * step + span - low - size, 0)) for size, outputs, step, low, span in axes]
    return {"w_shape": w, "stride": stride, "padding": padding}


def _transposed(x: Spec, w: Spec, y: Spec, stride: Spec, before: Sequence[int], reach: Sequence[int]) -> dict[str, Any]:
    """Returns the geometry of a transposed convolution, whose padding is what it cuts from the full result."""
    padding, output_padding = [], []
    for size, outputs, step, low, span in zip(x[2:], y[2:], stride, before, reach, strict=True):
        after = (size - 1) * step + 1 + low - outputs
        padding.append((span - 1 - low, max(after, 0)))
        output_padding.append(max(-after, 0))
    return {"w_shape": w, "stride": stride, "padding": padding, "output_padding": output_padding, "transposed": True}


def _mirrored(w: jax.Array, groups: int) -> jax.Array:
    """Turns the filter of a convolution over a dilated input into that of the transposed one, or back."""
    filters, depth, *taps = w.shape
    by_group = lax.rev(w, range(2, w.ndim)).reshape(groups, filters // groups, depth, *taps)
    return by_group.swapaxes(1, 2).reshape(groups * depth, filters // groups, *taps)
