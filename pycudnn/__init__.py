"""pycudnn is GPU convolution for framework authors.

Importing it loads no CUDA library, nor any array library but NumPy.
"""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from pycudnn import cudnn, reference
from pycudnn._arrays.raw import Array, View
from pycudnn._causal.functions import CausalGradients, causal_conv1d, causal_conv1d_backward, causal_conv1d_update
from pycudnn._engine.tiering import wait_for_builds
from pycudnn._norm import NormGradients, NormResult, batch_norm, batch_norm_backward, group_norm, group_norm_backward
from pycudnn.errors import (
    ArgumentError,
    ArgumentTypeError,
    CaptureError,
    CopyWarning,
    CudaError,
    Error,
    NotSupportedError,
    OutOfMemoryError,
    StoreError,
    StoreWarning,
    UnavailableError,
)
from pycudnn.functional import (
    DoubleGradients,
    conv,
    conv_backward,
    conv_backward_bias,
    conv_backward_data,
    conv_backward_filter,
    conv_double_backward,
    conv_transpose,
)
from pycudnn.options import Options
from pycudnn.plan import CacheInfo, Gradients, NativePlan, Plan, SearchResult, cache_info, clear_caches, search
from pycudnn.problem import Problem

__version__ = "0.2.0"

__all__ = [
    "ArgumentError",
    "ArgumentTypeError",
    "Array",
    "CacheInfo",
    "CaptureError",
    "CausalGradients",
    "CopyWarning",
    "CudaError",
    "DoubleGradients",
    "Error",
    "Gradients",
    "NativePlan",
    "NormGradients",
    "NormResult",
    "NotSupportedError",
    "Options",
    "OutOfMemoryError",
    "Plan",
    "Problem",
    "SearchResult",
    "StoreError",
    "StoreWarning",
    "UnavailableError",
    "View",
    "batch_norm",
    "batch_norm_backward",
    "cache_info",
    "causal_conv1d",
    "causal_conv1d_backward",
    "causal_conv1d_update",
    "clear_caches",
    "conv",
    "conv_backward",
    "conv_backward_bias",
    "conv_backward_data",
    "conv_backward_filter",
    "conv_double_backward",
    "conv_transpose",
    "cudnn",
    "group_norm",
    "group_norm_backward",
    "reference",
    "search",
    "wait_for_builds",
]


# Hidden from type checkers, which would take any misspelt name for a module.
if not TYPE_CHECKING:

    def __getattr__(name: str) -> ModuleType:
        """Imports `pycudnn.torch` or `pycudnn.jax` on first use, since each imports its framework."""
        if name not in ("torch", "jax"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return importlib.import_module(f"pycudnn.{name}")
