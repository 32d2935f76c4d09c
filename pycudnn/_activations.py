"""The activations that may follow a convolution, in float64. epilogue.cuh has a function of each name."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

_Values = NDArray[np.float64]

# No activation magnifies an error by more. It is hardswish's slope just below 3.
STEEPEST_SLOPE = 1.5


def _sigmoid(z: _Values) -> _Values:
    with np.errstate(over="ignore"):
        return np.asarray(1 / (1 + np.exp(-z)))


_erfc = np.vectorize(math.erfc, otypes=[np.float64])

ACTIVATIONS: dict[str, Callable[[_Values], _Values]] = {
    "relu": lambda z: np.maximum(z, 0),
    "relu6": lambda z: np.clip(z, 0, 6),
    "silu": lambda z: z * _sigmoid(z),
    "gelu": lambda z: z / 2 * _erfc(-z / math.sqrt(2)),
    "gelu_tanh": lambda z: z * _sigmoid(math.sqrt(8 / math.pi) * (z + 0.044715 * z**3)),
    "hardswish": lambda z: z * np.clip(z / 6 + 0.5, 0, 1),
}


def activated(values: _Values, activation: str | None) -> _Values:
    return values if activation is None else ACTIVATIONS[activation](values)
