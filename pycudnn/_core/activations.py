"""Defines the activations that may follow a convolution, in float64. epilogue.cuh has a function of each name."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pycudnn._core import checks
from pycudnn.errors import ArgumentError

_Values = NDArray[np.float64]

# The default for "leaky_relu", as in PyTorch. Every other activation keeps this value and ignores it.
NEGATIVE_SLOPE = 0.01


def _sigmoid(z: _Values) -> _Values:
    with np.errstate(over="ignore"):
        return np.asarray(1 / (1 + np.exp(-z)))


_erfc = np.vectorize(math.erfc, otypes=[np.float64])

# Each takes the values and the negative slope.
ACTIVATIONS: dict[str, Callable[[_Values, float], _Values]] = {
    "relu": lambda z, _: np.maximum(z, 0),
    "relu6": lambda z, _: np.clip(z, 0, 6),
    "silu": lambda z, _: z * _sigmoid(z),
    "gelu": lambda z, _: z / 2 * _erfc(-z / math.sqrt(2)),
    "gelu_tanh": lambda z, _: z * _sigmoid(math.sqrt(8 / math.pi) * (z + 0.044715 * z**3)),
    "hardswish": lambda z, _: z * np.clip(z / 6 + 0.5, 0, 1),
    "leaky_relu": lambda z, slope: np.where(z > 0, z, z * slope),
}


def _gelu_tanh_slope(z: _Values) -> _Values:
    scaled = math.sqrt(8 / math.pi) * z
    s = _sigmoid(scaled * (1 + 0.044715 * z**2))
    return s * (1 + (1 - s) * scaled * (1 + 3 * 0.044715 * z**2))


# Each takes the input, the gradient of the output and the negative slope. activation_gradients.cuh has the same.
_GRADIENTS: dict[str, Callable[[_Values, _Values, float], _Values]] = {
    "relu": lambda z, dy, _: np.where(z <= 0, 0, dy),
    "relu6": lambda z, dy, _: np.where((z <= 0) | (z >= 6), 0, dy),
    "silu": lambda z, dy, _: dy * _sigmoid(z) * (1 + z * _sigmoid(-z)),
    "gelu": lambda z, dy, _: dy * (_erfc(-z / math.sqrt(2)) / 2 + z * np.exp(-z * z / 2) / math.sqrt(2 * math.pi)),
    "gelu_tanh": lambda z, dy, _: dy * _gelu_tanh_slope(z),
    "hardswish": lambda z, dy, _: np.where(z <= -3, 0, np.where(z >= 3, dy, dy * (z / 3 + 0.5))),
    "leaky_relu": lambda z, dy, slope: np.where(z > 0, dy, dy * slope),
}


def checked_activation(activation: Any, negative_slope: Any) -> tuple[str | None, float]:
    name = None if activation is None else checks.choice("activation", activation, ACTIVATIONS)
    slope = checks.real("negative_slope", negative_slope)
    if not math.isfinite(slope):
        raise ArgumentError(f"negative_slope={slope} must be finite")
    if slope != NEGATIVE_SLOPE and name != "leaky_relu":
        raise ArgumentError(f"negative_slope={slope} needs activation='leaky_relu', not {name!r}")
    return name, slope


def activated(values: _Values, activation: str | None, negative_slope: float) -> _Values:
    return values if activation is None else ACTIVATIONS[activation](values, negative_slope)


def activation_gradient(values: _Values, dy: _Values, activation: str | None, negative_slope: float) -> _Values:
    return dy if activation is None else _GRADIENTS[activation](values, dy, negative_slope)


def steepest_slope(activation: str | None, negative_slope: float) -> float:
    """Returns a bound on how much the activation magnifies an error. Hardswish's slope just below 3 is 1.5."""
    return max(1.5, abs(negative_slope)) if activation else 1.0
