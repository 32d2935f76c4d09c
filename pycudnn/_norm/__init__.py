"""Computes batch, group and instance norm, with a residual and an activation. See docs/reference/norms.md."""

from pycudnn._norm.functions import (
    NormGradients,
    NormResult,
    batch_norm,
    batch_norm_backward,
    group_norm,
    group_norm_backward,
)

__all__ = ["NormGradients", "NormResult", "batch_norm", "batch_norm_backward", "group_norm", "group_norm_backward"]
