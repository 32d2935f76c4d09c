"""Works out what a pass must give at some positions, by the definition of convolution, in float64.

It knows only the `Problem`: none of the lowering and rewriting that the candidates went through.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from pycudnn._core.activations import activated, steepest_slope
from pycudnn._core.dtypes import ROUNDING, accumulator
from pycudnn._core.operands import Operands
from pycudnn._engine.operation import Expectation, Positions, Readable, Sample, Values
from pycudnn._engine.positions import sample_positions
from pycudnn.problem import Problem

# A reader works like `Readable.read`.
Reader = Callable[[Positions], Values]

# Each of the two factors may be truncated to TF32's ten bits.
_TF32_ERROR = 2.0**-9


class Sums(NamedTuple):
    """Describes elements of an output before the epilogue, each a sum of `terms` products."""

    output: str
    # None is the whole output.
    positions: Positions | None
    sums: Values
    # The same sums over absolute values, which bound the rounding errors.
    magnitudes: Values
    terms: int
    # The bias and the residual.
    addend: Values | float = 0.0


def samples(problem: Problem, operands: Operands, inputs: Mapping[str, Readable], is_brief: bool) -> Iterator[Sample]:
    """Yields a sample for y or dx, and one for dw and db.

    y and dx are compared at sampled positions. dw and db are compared whole, for a dy that is zero elsewhere. That
    keeps the reference cheap, and a fault at one border is not lost in a sum over millions of terms.
    """
    outputs = operands.outputs

    def sample(sums: list[Sums], sparse: Mapping[str, Positions]) -> Sample:
        def after(runs: int) -> list[Expectation]:
            return [_expectation(each, problem, outputs[each.output].dtype, runs) for each in sums]

        return Sample(after(1), sparse, accumulated=after(2) if operands.accumulates else ())

    if not problem.x_shape[0]:
        yield Sample([Expectation(name, None, 0.0) for name in outputs])
        return
    for name, source in (("y", "x"), ("dx", "dy")):
        if name in outputs:
            positions = sample_positions(outputs[name].shape, math.prod(problem.w_shape), is_brief)
            expected = sums_at(problem, name, positions, inputs[source].read, inputs["w"].read_all())
            bias = inputs["bias"].read_all() if "bias" in inputs else 0.0
            residual = inputs["residual"].read(positions) if problem.residual else 0.0
            yield sample([expected._replace(addend=bias + residual)], {})
    if outputs.keys() & {"dw", "db"}:
        positions = sample_positions(problem.y_shape, math.prod(problem.w_shape), is_brief)
        dy = inputs["dy"].read(positions)
        sums = [filter_gradient(problem, positions, dy, inputs["x"].read)] if "dw" in outputs else []
        sums += [Sums("db", None, dy.sum(0), np.abs(dy).sum(0), len(dy))] * ("db" in outputs)
        yield sample(sums, {"dy": positions})


def _expectation(given: Sums, problem: Problem, dtype: str, runs: int) -> Expectation:
    """Returns what an output of this dtype must be after so many runs. Each run after the first adds to it."""
    output, positions, sums, magnitudes, terms, addend = given
    activation = problem.activation, problem.negative_slope
    once, slope = activated(sums + addend, *activation), steepest_slope(*activation)
    # The sum may be rounded on its own, after beta and after the bias.
    roundings = (2 * runs - 1) * (slope * np.abs(sums) + runs * np.abs(once)) + (runs - 1) * np.abs(once)
    # FFT and Winograd spread the error of summing evenly, so every element is allowed that of the largest.
    largest = runs * slope * (magnitudes.max() + 1)
    summing = ROUNDING[accumulator(problem.dtype)] * (8 + 2 * math.sqrt(terms))
    bound = ROUNDING[dtype] * roundings + summing * largest
    return Expectation(output, positions, runs * once, bound, max(_TF32_ERROR - summing, 0.0) * largest)


def sums_at(problem: Problem, name: str, positions: Positions, read: Reader, w: Values) -> Sums:
    """Computes y or dx at `positions`, from the input that `read` reads."""
    to_features = (name == "y") != problem.transposed
    grouped = w.reshape(problem.groups, -1, *w.shape[1:])
    sums: Any = 0.0
    for tap, linked in _links(problem, positions, from_features=to_features):
        rows = _by_group(read(linked), problem.groups)
        matrices = grouped[tap].swapaxes(1, 2) if to_features else grouped[tap]
        sums = sums + np.stack([rows @ matrices, np.abs(rows) @ np.abs(matrices)])
    values, magnitudes = sums.swapaxes(1, 2).reshape(2, len(positions), -1)
    return Sums(name, positions, values, magnitudes, w.size // values.shape[1])


def filter_gradient(problem: Problem, positions: Positions, dy: Values, read_x: Reader) -> Sums:
    """Computes all of dw, for a dy that is zero but at `positions`."""
    sums = np.zeros((2, *problem.w_shape))
    for tap, linked in _links(problem, positions, from_features=not problem.transposed):
        pair = _by_group(dy, problem.groups), _by_group(read_x(linked), problem.groups)
        features, image = pair[::-1] if problem.transposed else pair
        products = [features.swapaxes(1, 2) @ image, np.abs(features).swapaxes(1, 2) @ np.abs(image)]
        sums[tap] = np.reshape(products, (2, *problem.w_shape[:2]))
    return Sums("dw", None, sums[0], sums[1], len(positions))


def _by_group(rows: Values, groups: int) -> Values:
    return rows.reshape(len(rows), groups, -1).swapaxes(0, 1)


def _links(problem: Problem, positions: Positions, from_features: bool) -> Iterator[tuple[Any, Positions]]:
    """Yields each tap's index in w, and the positions in the other tensor. The filter slides over the image."""
    image, features = (problem.y_shape, problem.x_shape) if problem.transposed else (problem.x_shape, problem.y_shape)
    for tap in np.ndindex(problem.w_shape[2:]):
        shift = np.multiply(tap, problem.dilation) - [before for before, _ in problem.padding]
        if from_features:
            at, between = np.divmod(positions[:, 1:] * problem.stride + shift, 1)
        else:
            at, between = np.divmod(positions[:, 1:] - shift, problem.stride)
        inside = ((between == 0) & (at >= 0) & (at < (image if from_features else features)[2:])).all(axis=1)
        yield (..., *tap), np.where(inside[:, None], np.hstack([positions[:, :1], at]), -1)
