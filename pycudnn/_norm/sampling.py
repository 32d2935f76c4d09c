"""Works out how far each result of a norm may be from the reference, given the roundings that it goes through."""

import math
from collections.abc import Mapping

import numpy as np

from pycudnn._core.activations import activation_gradient, steepest_slope
from pycudnn._core.dtypes import ROUNDING, accumulator
from pycudnn._engine.operation import Expectation, Sample, Values
from pycudnn._norm import reference
from pycudnn._norm.problem import NEW_RUNNING, RUNNING, NormProblem
from pycudnn._norm.reference import in_groups, mean_of_sets

# Half the gap between float16's numbers near zero. The other types' is far smaller.
_UNDERFLOW = 2.0**-25


def sample(problem: NormProblem, random: Mapping[str, Values]) -> Sample:
    """Takes operands that are random in [-1, 1]. The verifier runs with a momentum of 1."""
    inputs = {name: random[name] for name, operand in problem.operands.items() if operand.is_read}
    # Multiples of a quarter are exact in every dtype.
    given = {name: np.ceil(4 * np.abs(inputs[name]) + 1) / 4 for name in inputs.keys() & {"running_var", "inv_std"}}
    if problem.training and "running_mean" in inputs:
        given["running_mean"] = inputs["running_mean"]
    inputs |= given
    expected = reference.results(problem, inputs, 1.0)
    bound = bounds(problem, inputs, expected)
    return Sample([Expectation(name, None, values, bound[name]) for name, values in expected.items()], given=given)


def bounds(problem: NormProblem, inputs: Mapping[str, Values], expected: Mapping[str, Values]) -> dict[str, Values]:
    """Returns each result's error bound. A result is computed in the type of the sums, and then rounded to its own."""
    if not problem.nbytes:
        return {name: np.zeros_like(values) for name, values in expected.items()}
    errors = (_backward_errors if problem.is_backward else _forward_errors)(problem, in_groups(problem, inputs))
    outputs = problem.operands.outputs
    return {
        name: errors[name].reshape(values.shape)
        + ROUNDING[outputs[name].dtype] * np.abs(values)
        + _UNDERFLOW * (outputs[name].dtype == "float16")
        for name, values in expected.items()
    }


def _unit(problem: NormProblem, terms: int = 0) -> float:
    """Returns the relative error of a few operations and of a sum of so many terms."""
    return ROUNDING[accumulator(problem.dtype)] * (8 + math.sqrt(terms))


def _forward_errors(problem: NormProblem, values: Mapping[str, Values]) -> dict[str, Values]:
    unit, summing = _unit(problem), _unit(problem, problem.set_size)
    if problem.training:
        mean = mean_of_sets(problem, values["x"])
        variance = mean_of_sets(problem, (values["x"] - mean) ** 2)
        # However large the mean is, it is off by a few of its own roundings. Only the spread is summed.
        mean_error = unit / 2 * np.abs(mean) + summing * np.sqrt(variance)
        variance_error = 2 * summing * variance + mean_error * (np.sqrt(variance) + mean_error)
    else:
        mean, variance = values["running_mean"], values["running_var"]
        mean_error = variance_error = np.zeros_like(mean)
    inv_std = 1 / np.sqrt(variance + problem.eps)
    inv_std_error = inv_std * (unit + variance_error * inv_std**2)
    distance, weight = np.abs(values["x"] - mean), np.abs(values.get("weight", 1.0))
    z_error = weight * (inv_std * mean_error + distance * inv_std_error)
    z_error = z_error + _z_rounding(problem, values, distance * inv_std)
    old = {name: unit * np.abs(values.get(name, 0.0)) for name in RUNNING}
    running = mean_error + old["running_mean"], 2 * variance_error + old["running_var"]
    return {
        "y": steepest_slope(problem.activation, problem.negative_slope) * z_error,
        "mean": mean_error,
        "inv_std": inv_std_error,
        **dict(zip((*RUNNING, *NEW_RUNNING), running * 2, strict=True)),
    }


def _z_rounding(problem: NormProblem, values: Mapping[str, Values], normalized: Values) -> Values:
    absolute = {name: np.abs(each) for name, each in values.items()}
    return _unit(problem) * reference.activation_input(absolute, np.abs(normalized))


def _backward_errors(problem: NormProblem, values: Mapping[str, Values]) -> dict[str, Values]:
    unit, activation = _unit(problem), (problem.activation, problem.negative_slope)
    inv_std = values["inv_std"] if "inv_std" in values else 1 / np.sqrt(values["running_var"] + problem.eps)
    normalized = (values["x"] - values["mean" if "mean" in values else "running_mean"]) * inv_std
    dy = np.abs(values["dy"]) + np.abs(values.get("second_dy", 0.0))
    dz = dy * steepest_slope(*activation)
    dz_error = 2 * unit * dz
    if "y" not in values:
        # Within its error z may be on either side of a kink.
        z, z_error = reference.activation_input(values, normalized), _z_rounding(problem, values, normalized)
        below, above = (activation_gradient(z + side * z_error, dy, *activation) for side in (-1, 1))
        dz_error = dz_error + np.abs(above - below) + unit * dz * np.abs(z) * (problem.activation is not None)

    size, scale = np.abs(normalized), inv_std * np.abs(values.get("weight", 1.0))
    # The second sweep reads dresidual back as it was rounded.
    rereads = problem.training and "dresidual" in problem.names
    dx_error = scale * (dz_error + rereads * (ROUNDING[problem.dtype] * dz + _UNDERFLOW * (problem.dtype == "float16")))
    if problem.training:
        terms = scale * (dz_error + _unit(problem, problem.set_size) * dz)
        dx_error = dx_error + mean_of_sets(problem, terms) + size * mean_of_sets(problem, terms * size)
    terms = dz_error + _unit(problem, problem.shape[0] * problem.plane_size) * dz
    return {"dx": dx_error, "dresidual": dz_error, "dbias": terms.sum((0, 3)), "dweight": (terms * size).sum((0, 3))}
