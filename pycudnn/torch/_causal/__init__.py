"""Offers the functions of the causal-conv1d package for PyTorch, and a module that takes its place."""

from pycudnn.torch._causal.functions import causal_conv1d_fn, causal_conv1d_update, causal_conv1d_varlen_states
from pycudnn.torch._causal.package import install_causal_conv1d

__all__ = ["causal_conv1d_fn", "causal_conv1d_update", "causal_conv1d_varlen_states", "install_causal_conv1d"]
