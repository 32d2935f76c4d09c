"""Runs pycudnn's kernels under `jax.jit`, `grad`, `vmap` and `shard_map`."""

from pycudnn.jax._primitive import conv_general_dilated

__all__ = ["conv_general_dilated"]
