"""Offers the functions of the causal-conv1d package, without its limits. docs/reference/causal.md has the rules."""

from collections.abc import Callable
from typing import Any

import torch

from pycudnn._causal import functions as _causal
from pycudnn._causal.operation import CausalForward, CausalStates, CausalUpdate
from pycudnn._core import checks
from pycudnn.errors import ArgumentError, ArgumentTypeError
from pycudnn.torch._causal import operators, plain
from pycudnn.torch._override import Tensor
from pycudnn.torch._routing import are_plain, are_unobserved, need_gradient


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
    """Computes `pycudnn.causal_conv1d`, with derivatives. Under autocast, x and the initial states take its dtype."""
    states = _autocast(initial_states), return_final_states, _autocast(final_states_out)
    results = convolve(
        _autocast(x), weight, bias, seq_idx, *states, activation, cu_seqlens=cu_seqlens, dilation=dilation
    )
    if return_final_states and final_states_out is not None and final_states_out.dtype != results[1].dtype:
        return results[0], final_states_out.copy_(results[1])
    return results


def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    cache_seqlens: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
) -> Tensor:
    """Computes `pycudnn.causal_conv1d_update`, with derivatives. Under autocast, x takes the dtype of the state."""
    if isinstance(conv_state, torch.Tensor) and getattr(x, "dtype", None) != conv_state.dtype and _is_autocast(x):
        x = x.to(conv_state.dtype)
    return decode(x, conv_state, weight, bias, activation, cache_seqlens, conv_state_indices)


def causal_conv1d_varlen_states(x: Tensor, cu_seqlens: Tensor, state_len: int) -> Tensor:
    """Returns the last `state_len` tokens of each sequence in x, with zeros before a sequence that is shorter.

    x is (tokens, channels), and the result is (sequences, channels, state_len).
    """
    _check_devices({"x": x, "cu_seqlens": cu_seqlens}, required=2)
    if x.dim() != 2:
        raise ArgumentError(f"x.shape={tuple(x.shape)} must be (tokens, channels)")
    x, length = x.mT[None], _causal.checked_state_length(state_len)
    if _are_ours(x) and not need_gradient(x):
        return operators.last_tokens(x, cu_seqlens, length)
    _check_forms(CausalStates, {"x": x, "cu_seqlens": cu_seqlens}, length=length)
    return plain.last_tokens(x, cu_seqlens, length)


def convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    seq_idx: Tensor | None,
    initial_states: Tensor | None,
    return_final_states: bool,
    final_states_out: Tensor | None,
    activation: str | None,
    *,
    cu_seqlens: Tensor | None = None,
    dilation: int = 1,
    use_kernels: bool = True,
) -> Any:
    """Computes `causal_conv1d_fn` without autocast. Without the kernels it is plain PyTorch, free of their limits."""
    silu, dilation = _causal.is_silu(activation), _causal.checked_dilation(dilation)
    with_states = checks.flag("return_final_states", return_final_states)
    final_states_out = final_states_out if with_states else None
    inputs = {"x": x, "weight": weight, "bias": bias, "seq_idx": seq_idx, "cu_seqlens": cu_seqlens}
    tensors = inputs | {"initial_states": initial_states, "final_states_out": final_states_out}
    _check_devices(tensors, required=2)
    is_ours = use_kernels and _are_ours(x, weight, bias, initial_states)
    if not is_ours or final_states_out is not None:
        _check_forms(CausalForward, tensors, dilation=dilation, with_final_states=True, has_limits=use_kernels)
    # The backward pass reads the initial states, which this call or a later one may overwrite.
    if initial_states is not None and need_gradient(x, weight, bias, initial_states):
        is_compiled = is_ours and torch.compiler.is_compiling()
        initial_states = operators.copy(initial_states) if is_compiled else initial_states.clone()
    if is_ours:
        y, states = operators.forward(*inputs.values(), initial_states, silu, dilation, with_states)
    else:
        y, states = plain.forward(x, weight, bias, seq_idx, cu_seqlens, initial_states, silu, dilation)
    if not with_states:
        return y
    # It is filled by a copy, so that it may be the initial states themselves, and has a place in autograd's graph.
    return y, states if final_states_out is None else final_states_out.copy_(states)


def decode(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    cache_seqlens: Tensor | None,
    conv_state_indices: Tensor | None,
    use_kernels: bool = True,
) -> Tensor:
    """Computes `causal_conv1d_update` without autocast. `use_kernels` is as for `convolve`."""
    arguments = x, conv_state, weight, bias, _causal.is_silu(activation), cache_seqlens, conv_state_indices
    # The checks below would cost more than the whole step. The operation makes its own, on the first call of a kind.
    if use_kernels and are_unobserved(x, conv_state, weight, bias, cache_seqlens, conv_state_indices):
        return operators.update.unrecorded(*arguments)
    tensors = {"x": x, "conv_state": conv_state, "weight": weight, "bias": bias}
    tensors |= {"cache_seqlens": cache_seqlens, "conv_state_indices": conv_state_indices}
    _check_devices(tensors, required=3)
    if use_kernels and not need_gradient(x, conv_state, weight, bias) and _are_ours(x, conv_state, weight, bias):
        return operators.update(*arguments)
    _check_forms(CausalUpdate, tensors, has_limits=use_kernels)
    return plain.update(*arguments)


def _are_ours(*tensors: Tensor | None) -> bool:
    """Returns whether the kernels take these. A trace is to hold only torch's operators, so that it runs anywhere."""
    return not torch.jit.is_tracing() and are_plain(*(each for each in tensors if each is not None))


def _is_autocast(tensor: Any) -> bool:
    if not (isinstance(tensor, torch.Tensor) and tensor.is_floating_point() and tensor.dtype != torch.float64):
        return False
    return tensor.device.type != "meta" and bool(torch.is_autocast_enabled(tensor.device.type))


def _autocast(tensor: Any) -> Any:
    return tensor.to(torch.get_autocast_dtype(tensor.device.type)) if _is_autocast(tensor) else tensor


def _check_forms(operation_of: Callable[..., Any], tensors: dict[str, Any], **fields: Any) -> None:
    """Raises as the operation would, unless a compiler or a tracer has put symbols in the place of the sizes."""
    if not (torch.compiler.is_compiling() or torch.jit.is_tracing()):
        operation_of(operators.forms(tensors), **fields)


def _check_devices(tensors: dict[str, Any], required: int) -> None:
    """Raises unless all are tensors on x's device. Those after the first `required` may be None."""
    for place, (name, tensor) in enumerate(tensors.items()):
        if tensor is None and place >= required:
            continue
        if not isinstance(tensor, torch.Tensor):
            raise ArgumentTypeError(f"{name} is a {type(tensor).__name__}, not a torch tensor")
        if tensor.device != tensors["x"].device:
            raise ArgumentError(f"{name} is on device='{tensor.device}' but x is on device='{tensors['x'].device}'")
