"""Tests of `pycudnn.torch` that take a `device`. tests/gpu runs them on CUDA, and tests/host on the CPU."""
