"""What a pass must give at some positions, by the definition of convolution, in float64.

It knows only the `Problem`: none of the lowering and rewriting that the candidates went through.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from pycudnn._operands import Operands
from pycudnn._ops.operation import Expectation, Positions, Readable, Sample, Values
from pycudnn._strides import Shape
from pycudnn.problem import Problem

# As `Readable.read`.
Reader = Callable[[Positions], Values]

_MOST_POSITIONS = 4096
_FEWEST_POSITIONS = 256
_MOST_PRODUCTS = 2**31


def samples(problem: Problem, operands: Operands, inputs: Mapping[str, Readable]) -> Iterator[Sample]:
    """y and dx are compared at sampled positions. dw and db are compared whole, for a dy that is zero elsewhere:
    that keeps the reference cheap, and a fault at one border is not drowned in a sum over millions of terms.
    """
    outputs = operands.outputs
    for name, source in (("y", "x"), ("dx", "dy")):
        if name in outputs:
            positions = sample_positions(outputs[name].shape, problem)
            expected = sums_at(problem, name, positions, inputs[source].read, inputs["w"].read_all())
            bias = inputs["bias"].read_all() if "bias" in inputs else 0.0
            residual = inputs["residual"].read(positions) if problem.residual else 0.0
            expected = expected._replace(activation=problem.activation, negative_slope=problem.negative_slope)
            yield Sample([expected._replace(addend=bias + residual)])
    if outputs.keys() & {"dw", "db"}:
        positions = sample_positions(problem.y_shape, problem)
        dy = inputs["dy"].read(positions)
        sums = [filter_gradient(problem, positions, dy, inputs["x"].read)] if "dw" in outputs else []
        sums += [Expectation("db", None, dy.sum(0), np.abs(dy).sum(0), len(dy))] * ("db" in outputs)
        yield Sample(sums, {"dy": positions})


def sample_positions(shape: Shape, problem: Problem) -> Positions:
    """All if they are few. Else the corners of the first and last sample, many near borders, and others at random."""
    sizes = (shape[0], *shape[2:])
    count = int(np.clip(_MOST_PRODUCTS // math.prod(problem.w_shape), _FEWEST_POSITIONS, _MOST_POSITIONS))
    if math.prod(sizes) <= count:
        return np.indices(sizes).reshape(len(sizes), -1).T
    rng = np.random.default_rng(0)
    drawn = rng.integers(sizes, size=(count, len(sizes)))
    inward = np.minimum(rng.geometric(0.5, drawn.shape) - 1, np.subtract(sizes, 1))
    near_border = np.where(rng.random(drawn.shape) < 0.5, inward, np.subtract(sizes, 1) - inward)
    corners = list(itertools.product(*((0, size - 1) for size in sizes)))
    return np.unique(np.vstack([corners, np.where(rng.random(drawn.shape) < 0.3, near_border, drawn)]), axis=0)


def sums_at(problem: Problem, name: str, positions: Positions, read: Reader, w: Values) -> Expectation:
    """y or dx at `positions`, from the input that `read` reads."""
    to_features = (name == "y") != problem.transposed
    grouped = w.reshape(problem.groups, -1, *w.shape[1:])
    sums: Any = 0.0
    for tap, linked in _links(problem, positions, from_features=to_features):
        rows = _by_group(read(linked), problem.groups)
        matrices = grouped[tap].swapaxes(1, 2) if to_features else grouped[tap]
        sums = sums + np.stack([rows @ matrices, np.abs(rows) @ np.abs(matrices)])
    values, magnitudes = sums.swapaxes(1, 2).reshape(2, len(positions), -1)
    return Expectation(name, positions, values, magnitudes, w.size // values.shape[1])


def filter_gradient(problem: Problem, positions: Positions, dy: Values, read_x: Reader) -> Expectation:
    """All of dw, for a dy that is zero but at `positions`."""
    sums = np.zeros((2, *problem.w_shape))
    for tap, linked in _links(problem, positions, from_features=not problem.transposed):
        pair = _by_group(dy, problem.groups), _by_group(read_x(linked), problem.groups)
        features, image = pair[::-1] if problem.transposed else pair
        products = [features.swapaxes(1, 2) @ image, np.abs(features).swapaxes(1, 2) @ np.abs(image)]
        sums[tap] = np.reshape(products, (2, *problem.w_shape[:2]))
    return Expectation("dw", None, sums[0], sums[1], len(positions))


def _by_group(rows: Values, groups: int) -> Values:
    return rows.reshape(len(rows), groups, -1).swapaxes(0, 1)


def _links(problem: Problem, positions: Positions, from_features: bool) -> Iterator[tuple[Any, Positions]]:
    """Per tap, its index in w and the positions in the other tensor. The filter slides over the image."""
    image, features = (problem.y_shape, problem.x_shape) if problem.transposed else (problem.x_shape, problem.y_shape)
    for tap in np.ndindex(problem.w_shape[2:]):
        shift = np.multiply(tap, problem.dilation) - [before for before, _ in problem.padding]
        if from_features:
            at, between = np.divmod(positions[:, 1:] * problem.stride + shift, 1)
        else:
            at, between = np.divmod(positions[:, 1:] - shift, problem.stride)
        inside = ((between == 0) & (at >= 0) & (at < (image if from_features else features)[2:])).all(axis=1)
        yield (..., *tap), np.where(inside[:, None], np.hstack([positions[:, :1], at]), -1)
