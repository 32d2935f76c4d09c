"""Computes the passes of a norm by their definitions, in float64."""

from collections.abc import Mapping

import numpy as np

from pycudnn._core.activations import activated, activation_gradient
from pycudnn._engine.operation import Values
from pycudnn._norm.problem import OLD_NAMES, NormProblem


def results(problem: NormProblem, inputs: Mapping[str, Values], momentum: float) -> dict[str, Values]:
    """Returns every output. Without data, the running statistics stay as they are and all else is zero."""
    outputs = problem.operands.outputs
    if not problem.nbytes:
        old = {name: inputs.get(OLD_NAMES.get(name, name)) for name in outputs}
        return {name: np.zeros(outputs[name].shape) if each is None else each for name, each in old.items()}
    found = _backward(problem, inputs) if problem.is_backward else _forward(problem, inputs, momentum)
    return {name: found[OLD_NAMES.get(name, name)].reshape(each.shape) for name, each in outputs.items()}


def _forward(problem: NormProblem, inputs: Mapping[str, Values], momentum: float) -> dict[str, Values]:
    values = in_groups(problem, inputs)
    found = {}
    if problem.training:
        mean = mean_of_sets(problem, values["x"])
        variance = mean_of_sets(problem, (values["x"] - mean) ** 2)
        if "running_mean" in values:
            unbiased = variance * problem.set_size / (problem.set_size - 1)
            found["running_mean"] = momentum * mean + (1 - momentum) * values["running_mean"]
            found["running_var"] = momentum * unbiased + (1 - momentum) * values["running_var"]
    else:
        mean, variance = values["running_mean"], values["running_var"]
    inv_std = 1 / np.sqrt(variance + problem.eps)
    z = activation_input(values, (values["x"] - mean) * inv_std)
    return found | {"y": activated(z, problem.activation, problem.negative_slope), "mean": mean, "inv_std": inv_std}


def _backward(problem: NormProblem, inputs: Mapping[str, Values]) -> dict[str, Values]:
    values = in_groups(problem, inputs)
    mean = values["mean" if "mean" in values else "running_mean"]
    inv_std = values["inv_std"] if "inv_std" in values else 1 / np.sqrt(values["running_var"] + problem.eps)
    normalized = (values["x"] - mean) * inv_std
    z = values["y"] if "y" in values else activation_input(values, normalized)
    dz = activation_gradient(z, values["dy"] + values.get("second_dy", 0.0), problem.activation, problem.negative_slope)
    weighted = dz * values.get("weight", 1.0)
    if problem.training:
        along_normalized = normalized * mean_of_sets(problem, weighted * normalized)
        weighted = weighted - mean_of_sets(problem, weighted) - along_normalized
    sums = {"dweight": (dz * normalized).sum((0, 3)), "dbias": dz.sum((0, 3))}
    return {"dx": inv_std * weighted, "dresidual": dz, **sums}


def activation_input(values: Mapping[str, Values], normalized: Values) -> Values:
    return normalized * values.get("weight", 1.0) + values.get("bias", 0.0) + values.get("residual", 0.0)


def in_groups(problem: NormProblem, arrays: Mapping[str, Values]) -> dict[str, Values]:
    """Gives each array the axes (sample, group, channel of the group, position), so that they broadcast."""
    groups = problem.channels // problem.group_size

    def shape_of(name: str) -> tuple[int, ...]:
        if problem.operands[name].batch_axis is not None:
            return problem.shape[0], groups, problem.group_size, -1
        return (-1, groups, 1, 1) if name in ("mean", "inv_std") else (1, groups, problem.group_size, 1)

    return {name: array.reshape(shape_of(name)) for name, array in arrays.items()}


def mean_of_sets(problem: NormProblem, values: Values) -> Values:
    return np.asarray(values.mean((0, 3) if problem.groups is None else (2, 3), keepdims=True))
