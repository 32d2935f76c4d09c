"""Writes the passes of a pointwise layer as matrix products, which XLA computes itself.

The GPU takes about as long for either form. But XLA leaves a convolution out of its command buffers, so each one costs
the host a call of cuDNN and splits the program's graph in two.
"""

from collections.abc import Sequence
from typing import Any

import jax
from jax import lax

from pycudnn.problem import Problem


def is_product(problem: Problem, precision: Any) -> bool:
    has_one_tap = set(problem.w_shape[2:]) == {1} and problem.groups == 1 and not problem.transposed
    keeps_positions = problem.x_shape[2:] == problem.y_shape[2:] and not any(map(any, problem.padding))
    # `jax.default_matmul_precision` may name an algorithm, which a product would follow and a convolution does not.
    has_same_meaning = precision is None or isinstance(precision, tuple)
    return has_one_tap and keeps_positions and has_same_meaning and problem.layout == "channels_last"


def multiply(
    problem: Problem, precision: Any, inputs: Sequence[jax.Array], shapes: Sequence[Sequence[int]]
) -> list[jax.Array]:
    """Takes x and either w or dy, with their channels last."""
    x, second = (each.reshape(-1, each.shape[-1]) for each in inputs)
    factors = (x, second.T) if problem.direction == "forward" else (second.T, x)
    return [lax.dot(*factors, precision=precision or lax.Precision.DEFAULT).reshape(*shapes)]
