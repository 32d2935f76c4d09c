"""Computes pycudnn's activations with torch's functions."""

from torch.nn import functional

from pycudnn.torch._override import Tensor


def activated(z: Tensor, activation: str | None, negative_slope: float) -> Tensor:
    if activation == "leaky_relu":
        return functional.leaky_relu(z, negative_slope)
    if activation == "gelu_tanh":
        return functional.gelu(z, approximate="tanh")
    return z if activation is None else getattr(functional, activation)(z)
