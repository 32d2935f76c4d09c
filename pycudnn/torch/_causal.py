"""The functions of the causal-conv1d package, without its limits. docs/causal.md has the rules."""

from typing import Any

import torch

from pycudnn import _causal, _checks
from pycudnn import _torch_private as private
from pycudnn._ops.causal import CausalForward
from pycudnn.errors import ArgumentError, ArgumentTypeError
from pycudnn.torch import _causal_operators as operators
from pycudnn.torch import _causal_plain as plain
from pycudnn.torch._kernels import Tensor
from pycudnn.torch._operators import are_plain


def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    seq_idx: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    final_states_out: Tensor | None = None,
    activation: str | None = None,
    *,
    cu_seqlens: Tensor | None = None,
    dilation: int = 1,
) -> Any:
    """`pycudnn.causal_conv1d`, differentiable once. Under autocast, x and the initial states take its dtype."""
    silu, dilation = _causal.is_silu(activation), _causal.checked_dilation(dilation)
    with_states = _checks.flag("return_final_states", return_final_states)
    x, initial_states = _autocast(x), _autocast(initial_states)
    final_states_out = final_states_out if with_states else None
    tensors = {"x": x, "weight": weight, "bias": bias, "seq_idx": seq_idx, "cu_seqlens": cu_seqlens}
    tensors |= {"initial_states": initial_states}
    _check_devices(tensors | {"final_states_out": final_states_out}, required=2)
    is_ours = are_plain(*(each for each in (x, weight, bias, initial_states) if each is not None))
    if (not is_ours or final_states_out is not None) and not torch.compiler.is_compiling():
        CausalForward(operators.forms(tensors | {"final_states_out": final_states_out}), True, silu, dilation, True)
    if is_ours:
        y, states = operators.forward(*tensors.values(), silu, dilation, with_states)
    else:
        y, states = plain.forward(x, weight, bias, seq_idx, cu_seqlens, initial_states, silu, dilation)
    if not with_states:
        return y
    # By a copy, so that it may be the initial states themselves, and has a place in autograd's graph.
    return y, states if final_states_out is None else final_states_out.copy_(states)


def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    cache_seqlens: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
) -> Tensor:
    """`pycudnn.causal_conv1d_update`. It has no gradient. Under autocast, x takes the dtype of the state."""
    # The dispatcher would cost more than the whole step.
    is_eager = not torch.compiler.is_compiling() and type(x) is type(conv_state) is torch.Tensor
    if is_eager and x.is_cuda and x.dtype == conv_state.dtype and not private.active_dispatch_modes():
        return _causal.causal_conv1d_update(x, conv_state, weight, bias, activation, cache_seqlens, conv_state_indices)
    indices = {"cache_seqlens": cache_seqlens, "conv_state_indices": conv_state_indices}
    _check_devices({"x": x, "conv_state": conv_state, "weight": weight, "bias": bias, **indices}, required=3)
    with torch.no_grad():
        x = x.to(conv_state.dtype) if _is_autocast(x) else x
        return operators.update(
            x, conv_state, weight, bias, _causal.is_silu(activation), cache_seqlens, conv_state_indices
        )


def causal_conv1d_varlen_states(x: Tensor, cu_seqlens: Tensor, state_len: int) -> Tensor:
    """The last `state_len` tokens of each sequence in x (tokens, channels), as (sequences, channels, state_len).

    Zeros stand before a sequence that is shorter. It has no gradient.
    """
    _check_devices({"x": x, "cu_seqlens": cu_seqlens}, required=2)
    if x.dim() != 2:
        raise ArgumentError(f"x.shape={tuple(x.shape)} must be (tokens, channels)")
    return operators.last_tokens(x.detach().mT[None], cu_seqlens, _causal.checked_state_length(state_len))


def _is_autocast(tensor: Any) -> bool:
    if not (isinstance(tensor, torch.Tensor) and tensor.is_floating_point() and tensor.dtype != torch.float64):
        return False
    return tensor.device.type != "meta" and bool(torch.is_autocast_enabled(tensor.device.type))


def _autocast(tensor: Any) -> Any:
    return tensor.to(torch.get_autocast_dtype(tensor.device.type)) if _is_autocast(tensor) else tensor


def _check_devices(tensors: dict[str, Any], required: int) -> None:
    """So many of them, from the first, cannot be None."""
    for place, (name, tensor) in enumerate(tensors.items()):
        if tensor is None and place >= required:
            continue
        if not isinstance(tensor, torch.Tensor):
            raise ArgumentTypeError(f"{name} is a {type(tensor).__name__}, not a torch tensor")
        if tensor.device != tensors["x"].device:
            raise ArgumentError(f"{name} is on device='{tensor.device}' but x is on device='{tensors['x'].device}'")
