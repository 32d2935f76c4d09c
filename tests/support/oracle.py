"""Provides random operands, what the float64 reference makes of them, and how far off each element may be."""

import math
from contextlib import contextmanager
from unittest import mock

import numpy as np

from pycudnn import reference
from pycudnn._conv import resizing
from pycudnn._conv.task import lower, problem_operands
from pycudnn._core.activations import activated, steepest_slope
from pycudnn._core.dtypes import ROUNDING
from pycudnn._engine import tiering
from pycudnn._engine.calls.binding import CALLS

TF32_ROUNDING = 2.0**-10  # The tensor cores may truncate.
SMALLEST_FLOAT16 = 2.0**-24
LIBRARY_FAMILIES = ("graph", "fixed", "loop", "matmul")


@contextmanager
def chosen_algorithms():
    """Yields a list, which gains the name of each algorithm that a function runs on a device."""
    names, choose = [], tiering.choose_for_call

    def noting(*arguments):
        choice, upgrade = choose(*arguments)
        names.append(choice.name)
        return choice, upgrade

    CALLS.clear()
    resizing._layers.clear()
    with mock.patch.object(tiering, "choose_for_call", noting):
        yield names


def encode(values, dtype):
    """NumPy has no bfloat16, so that is stored as its bits, here by truncation."""
    if dtype == "bfloat16":
        return (values.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)
    return values.astype(dtype)


def decode(stored):
    if stored.dtype == np.uint16:
        stored = (stored.astype(np.uint32) << 16).view(np.float32)
    with np.errstate(invalid="ignore"):
        return stored.astype(np.float64)


def geometry_of(problem):
    return {name: getattr(problem, name) for name in ("stride", "padding", "dilation", "groups")}


def evaluate(problem, output, values):
    geometry = geometry_of(problem)
    if output == "y" and problem.transposed:
        return reference.conv_transpose(
            values["x"], values["w"], values.get("bias"), problem.output_padding, **geometry
        )
    if output == "y":
        return reference.conv(values["x"], values["w"], values.get("bias"), **geometry)
    geometry |= {"transposed": problem.transposed, "output_padding": problem.output_padding}
    if output == "dx":
        return reference.conv_backward_data(values["dy"], values["w"], problem.x_shape, **geometry)
    if output == "dw":
        return reference.conv_backward_filter(values["x"], values["dy"], problem.w_shape, **geometry)
    return reference.conv_backward_bias(values["dy"])


def plant_non_finite(values, rng):
    """Puts NaN and Inf in about half of the channels, mostly one or two at an edge, where tiles overhang."""
    batch, channels, *sizes = values.shape
    for channel in range(channels if values.size else 0):
        for _ in range(rng.choice((0, 0, 0, 0, 1, 1, 2, 12))):
            place = (rng.choice((0, size - 1, size - 1, rng.integers(size))) for size in sizes)
            values[(rng.integers(batch), channel, *place)] = rng.choice((np.nan, np.inf, -np.inf))


def is_within(actual, expected, bound):
    """A NaN or an infinity must be met by the same."""
    with np.errstate(invalid="ignore"):
        is_same = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
        return np.where(np.isfinite(expected), np.abs(actual - expected) <= bound, is_same)


def finite_magnitudes(values):
    return np.where(np.isfinite(values), np.abs(values), 0)


class Oracle:
    """`values` holds every operand before the call; an output is NaN unless beta is going to read it.

    The inputs that `non_finite` names hold some NaN and Inf.
    """

    @np.errstate(invalid="ignore")
    def __init__(self, problem, seed=0, alpha=1.0, beta=0.0, non_finite=()):
        self.problem, self.alpha, self.beta = problem, alpha, beta
        self.tensors = problem_operands(problem)
        self.inputs, self.outputs = self.tensors.inputs, self.tensors.outputs
        rng = np.random.default_rng(seed)
        self.values = {
            name: decode(encode(rng.standard_normal(tensor.shape), tensor.dtype))
            if beta or name in self.inputs
            else np.full(tensor.shape, np.nan)
            for name, tensor in self.tensors.items()
        }
        for name in filter(self.inputs.__contains__, non_finite):
            plant_non_finite(self.values[name], rng)
        magnitudes = {name: finite_magnitudes(self.values[name]) for name in self.inputs}
        self._results = {name: alpha * evaluate(problem, name, self.values) for name in self.outputs}
        self._magnitudes = {name: abs(alpha) * evaluate(problem, name, magnitudes) for name in self.outputs}
        self._residual = self.values.get("residual", 0.0)

    @np.errstate(invalid="ignore")
    def assert_right(self, name, actual, algorithm="", tf32=False):
        """One rounding and each element's own sum are allowed for, unless `algorithm` names a library's family.

        A library's result may be rounded again after alpha, beta and the bias, and cuDNN's FFT and Winograd
        algorithms spread the error of the sums evenly over the elements.
        """
        old = self.beta * self.values[name] if self.beta else 0.0
        activation = self.problem.activation, self.problem.negative_slope
        expected = activated(self._results[name] + self._residual, *activation) + old
        slope = steepest_slope(*activation)
        magnitude = slope * (self._magnitudes[name] + np.abs(self._residual)) + np.abs(old)
        rounded = np.abs(expected)
        if any(part.partition(":")[0] in LIBRARY_FAMILIES for part in algorithm.split("+")):
            magnitude = magnitude.max(initial=0.0)
            scaled_sums = self._results[name] - self._scaled_bias(expected.ndim)
            if lower(self.problem).has_epilogue:
                rounded = rounded + slope * np.abs(scaled_sums) * (1 + (self.alpha != 1))
            elif self.beta or self.alpha != 1 or "bias" in self.inputs:
                rounded = rounded + np.abs(scaled_sums + old) + np.abs(scaled_sums)
        summing = ROUNDING["float64" if self.problem.dtype == "float64" else "float32"]
        per_sum = 2 * TF32_ROUNDING if tf32 else summing * (8 + 2 * math.sqrt(self._terms(name)))
        bound = 1.01 * ROUNDING[self.outputs[name].dtype] * rounded + per_sum * magnitude
        if self.outputs[name].dtype == "float16":
            bound = bound + SMALLEST_FLOAT16 * max(1, abs(self.alpha))

        assert actual.shape == expected.shape
        wrong = ~is_within(actual, expected, bound)
        if wrong.any():
            at = tuple(map(int, np.argwhere(wrong)[0]))
            worst = np.max(np.abs(actual - expected)[wrong] / np.maximum(bound[wrong], 1e-300))
            raise AssertionError(
                f"{algorithm}: {wrong.sum()} of {wrong.size} elements of {name} are wrong, by up to {worst:.3g} times "
                f"the bound; {name}{at} is {actual[at]}, not {expected[at]}, for {self.problem}"
            )

    def _scaled_bias(self, rank):
        return self.alpha * self.values["bias"].reshape(-1, *[1] * (rank - 2)) if "bias" in self.inputs else 0.0

    def _terms(self, name):
        problem = self.problem
        if name in ("dw", "db"):
            return max(math.prod(shape) // shape[1] for shape in (problem.x_shape, problem.y_shape))
        return math.prod(problem.w_shape) // (problem.y_shape if name == "y" else problem.x_shape)[1]
