"""Serves PyTorch, with `enable()` for an unmodified model, `fuse()` for inference, and functions like torch's."""

from pycudnn.torch import grad
from pycudnn.torch._causal import (
    causal_conv1d_fn,
    causal_conv1d_update,
    causal_conv1d_varlen_states,
    install_causal_conv1d,
)
from pycudnn.torch._conv.functions import conv1d, conv2d, conv3d, conv_transpose1d, conv_transpose2d, conv_transpose3d
from pycudnn.torch._enable import disable, enable
from pycudnn.torch._explain import explain
from pycudnn.torch._fusion import fuse
from pycudnn.torch._norm import batch_norm, group_norm, instance_norm
from pycudnn.torch._state import stats

__all__ = [
    "batch_norm",
    "causal_conv1d_fn",
    "causal_conv1d_update",
    "causal_conv1d_varlen_states",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "disable",
    "enable",
    "explain",
    "fuse",
    "grad",
    "group_norm",
    "install_causal_conv1d",
    "instance_norm",
    "stats",
]
