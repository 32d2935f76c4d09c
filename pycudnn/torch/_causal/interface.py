"""`import causal_conv1d` gives these functions. Like the package's, they leave dtypes alone under autocast.

transformers calls the first two in the place of its own code, so they take whatever that code takes.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch

from pycudnn._causal.functions import SILU
from pycudnn._causal.operation import MOST_WIDTH
from pycudnn._core import torch_private as private
from pycudnn.torch._causal import operators
from pycudnn.torch._causal.functions import convolve, decode
from pycudnn.torch._override import Tensor

# Every model of transformers imports this module.
_TRANSFORMERS = "transformers.activations"


def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    seq_idx: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    final_states_out: Tensor | None = None,
    activation: str | None = None,
    **extensions: Any,
) -> Any:
    """Computes the package's function, and also takes `cu_seqlens` and `dilation`.

    The signature does not name those two, or a model would pass its own keywords of those names.
    """
    afterwards = _activation_of_transformers(activation)
    if seq_idx is not None and _TRANSFORMERS in sys.modules:
        seq_idx = _with_cached_tokens(seq_idx, x)
    states, fused = (initial_states, return_final_states, final_states_out), activation if afterwards is None else None
    use_kernels = _fit_kernels(x, weight, bias)
    results = convolve(x, weight, bias, seq_idx, *states, fused, use_kernels=use_kernels, **extensions)
    if afterwards is None:
        return results
    return (afterwards(results[0]).to(x.dtype), results[1]) if return_final_states else afterwards(results).to(x.dtype)


def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    cache_seqlens: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
) -> Tensor:
    afterwards = _activation_of_transformers(activation)
    fused, use_kernels = activation if afterwards is None else None, _fit_kernels(x, weight, bias, conv_state)
    y = decode(x, conv_state, weight, bias, fused, cache_seqlens, conv_state_indices, use_kernels)
    return y if afterwards is None else afterwards(y).to(x.dtype)


def _activation_of_transformers(name: Any) -> Callable[[Tensor], Tensor] | None:
    """Returns the function of that name, if transformers is in use and has one that the kernels lack."""
    if not isinstance(name, str) or name in SILU or _TRANSFORMERS not in sys.modules:
        return None
    known = sys.modules[_TRANSFORMERS].ACT2FN
    return known[name] if name in known else None  # noqa: SIM401 - Only indexing makes a function of its entry.


def _with_cached_tokens(seq_idx: Any, x: Any) -> Any:
    """Gives each row's first id to the tokens that a model has put before x from its cache, without ids."""
    if not (isinstance(x, torch.Tensor) and isinstance(seq_idx, torch.Tensor) and (x.dim(), seq_idx.dim()) == (3, 2)):
        return seq_idx
    if not 0 < seq_idx.shape[1] < x.shape[2]:
        return seq_idx
    return torch.cat([seq_idx[:, :1].expand(-1, x.shape[2] - seq_idx.shape[1]), seq_idx], 1)


def _fit_kernels(x: Any, weight: Any, *others: Any) -> bool:
    """Returns whether the width and the dtypes, which have yet to be checked, are within the kernels' limits.

    An export gets no kernels, so that it runs without pycudnn.
    """
    are_double = {each.dtype == torch.float64 for each in (x, weight, *others) if isinstance(each, torch.Tensor)}
    is_wide = isinstance(weight, torch.Tensor) and weight.dim() == 2 and weight.shape[1] > MOST_WIDTH
    return len(are_double) == 1 and not is_wide and not private.is_exporting()


# The package's references are plain PyTorch on every device.


def causal_conv1d_ref(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    final_states_out: Tensor | None = None,
    activation: str | None = None,
) -> Any:
    """Computes the convolution in plain PyTorch. The initial states may have any dtype."""
    initial = initial_states.to(x.dtype) if isinstance(initial_states, torch.Tensor) else initial_states
    return convolve(
        x, weight, bias, None, initial, return_final_states, final_states_out, activation, use_kernels=False
    )


def causal_conv1d_update_ref(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    cache_seqlens: Tensor | None = None,
) -> Tensor:
    return decode(x, conv_state, weight, bias, activation, cache_seqlens, None, use_kernels=False)


# These have no autograd. mamba_ssm's fused layers call them.


def causal_conv1d_fwd_function(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    seq_idx: Tensor | None,
    initial_states: Tensor | None,
    final_states_out: Tensor | None,
    silu_activation: bool,
) -> Tensor:
    # mamba_ssm relies on the order of x's axes in memory, whatever that is.
    out = torch.empty_like(x)
    with torch.no_grad():
        if initial_states is not None and final_states_out is not None:
            initial_states = initial_states.clone()  # The two may share their memory.
        operators.forward_into(x, weight, bias, seq_idx, initial_states, out, final_states_out, silu_activation)
    return out


def causal_conv1d_bwd_function(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    dout: Tensor,
    seq_idx: Tensor | None,
    initial_states: Tensor | None,
    dfinal_states: Tensor | None,
    dx: Tensor | None,
    return_dinitial_states: bool,
    silu_activation: bool,
) -> tuple[Tensor | None, ...]:
    dx = torch.empty_like(x) if dx is None else dx
    dweight, dbias = weight.new_empty(weight.shape), None if bias is None else bias.new_empty(bias.shape)
    dinitial = None if initial_states is None else operators.new_states(x, None, initial_states.shape[2])
    inputs = dout, x, weight, bias, seq_idx, initial_states, dfinal_states
    with torch.no_grad():
        operators.backward_into(*inputs, dx, dweight, dbias, dinitial, silu_activation)
    return dx, dweight, dbias, dinitial if return_dinitial_states else None


def causal_conv1d_update_function(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    silu_activation: bool,
    cache_seqlens: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
) -> Tensor:
    activation = "silu" if silu_activation else None
    with torch.no_grad():
        return decode(x, conv_state, weight, bias, activation, cache_seqlens, conv_state_indices)
