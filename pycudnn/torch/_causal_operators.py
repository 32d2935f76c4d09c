"""The causal convolution as operators, so that autograd and the compiler can take it.

An operator cannot return None, so an empty tensor stands for a result that is not wanted.
"""

from collections.abc import Callable
from typing import Any

import torch

from pycudnn import _causal
from pycudnn._dtypes import array_dtype
from pycudnn._operands import Strided
from pycudnn._ops.causal import CausalStates, CausalUpdate
from pycudnn._strides import is_channels_last
from pycudnn.torch import _causal_plain as plain
from pycudnn.torch._kernels import Tensor
from pycudnn.torch._state import STATE

_ACTIVATIONS = (None, "silu")
_INPUTS = "Tensor x, Tensor weight, Tensor? bias, Tensor? seq_idx, Tensor? cu_seqlens, Tensor? initial_states"
_SETTINGS = "bool silu, int dilation"


def forms(tensors: dict[str, Tensor | None]) -> tuple[tuple[str, Strided], ...]:
    """For an operation to check, where its kernels will not run."""
    return tuple(
        (name, Strided(tuple(tensor.shape), tuple(tensor.stride()), array_dtype(f"{name}.dtype", tensor.dtype)))
        for name, tensor in tensors.items()
        if tensor is not None
    )


def _like(x: Tensor, *_: Any) -> Tensor:
    """In the layout that pycudnn gives y and dx."""
    if x.dim() == 3 and is_channels_last(x.shape, x.stride()):
        return x.new_empty(x.shape[0], x.shape[2], x.shape[1]).mT
    return x.new_empty(x.shape)


def _new_states(x: Tensor, cu_seqlens: Tensor | None, length: int) -> Tensor:
    return x.new_empty(x.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1, length, x.shape[1]).mT


def _forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    x, weight, bias, seq_idx, cu_seqlens, initial, silu, dilation, with_states = arguments
    keywords: dict[str, Any] = {"activation": _ACTIVATIONS[silu], "cu_seqlens": cu_seqlens, "dilation": dilation}
    results = _causal.causal_conv1d(x, weight, bias, seq_idx, initial, with_states, **keywords)
    return results if with_states else (results, x.new_empty(0))


def _fake_forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    x, weight, _, _, cu_seqlens, _, _, dilation, with_states = arguments
    return _like(x), _new_states(x, cu_seqlens, (weight.shape[1] - 1) * dilation) if with_states else x.new_empty(0)


def _backward(*arguments: Any) -> tuple[Tensor, ...]:
    dy, dfinal, x, weight, bias, seq_idx, cu_seqlens, initial, silu, dilation = arguments
    gradients = _causal.causal_conv1d_backward(
        dy, x, weight, bias, seq_idx, initial, dfinal, _ACTIVATIONS[silu], cu_seqlens=cu_seqlens, dilation=dilation
    )
    return tuple(x.new_empty(0) if each is None else each for each in gradients)


def _fake_backward(*arguments: Any) -> tuple[Tensor, ...]:
    _, _, x, weight, bias, _, cu_seqlens, initial, _, _ = arguments
    dbias = x.new_empty(0) if bias is None else bias.new_empty(bias.shape)
    dinitial = x.new_empty(0) if initial is None else _new_states(x, cu_seqlens, initial.shape[2])
    return _like(x), weight.new_empty(weight.shape), dbias, dinitial


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.silu, ctx.dilation, ctx.with_states = inputs
    ctx.save_for_backward(*tensors)


def _differentiate(ctx: Any, dy: Tensor, dfinal_states: Tensor) -> tuple[Tensor | None, ...]:
    dfinal = dfinal_states if ctx.with_states else None
    dx, dweight, dbias, dinitial = backward(dy, dfinal, *ctx.saved_tensors, ctx.silu, ctx.dilation)
    gradients = dx, dweight, dbias, None, None, dinitial, None, None, None
    return tuple(each if needed else None for each, needed in zip(gradients, ctx.needs_input_grad, strict=True))


def _update(*arguments: Any) -> Tensor:
    x, conv_state, weight, bias, silu, cursors, slots = arguments
    if x.device.type == STATE.device_type:
        return _causal.causal_conv1d_update(x, conv_state, weight, bias, _ACTIVATIONS[silu], cursors, slots)
    tensors = {"x": x, "conv_state": conv_state, "weight": weight, "bias": bias}
    CausalUpdate(forms(tensors | {"cache_seqlens": cursors, "conv_state_indices": slots}))
    plain.update(x, conv_state, weight, bias, silu, cursors, slots, out := _like(x))
    return out


def _last_tokens(x: Tensor, cu_seqlens: Tensor, length: int) -> Tensor:
    if x.device.type == STATE.device_type:
        return _causal.last_tokens(x, cu_seqlens, length)
    CausalStates(forms({"x": x, "cu_seqlens": cu_seqlens}), length=length)
    return plain.last_tokens(x, cu_seqlens, length)


def _define(name: str, schema: str, kernel: Callable[..., Any], fake: Callable[..., Any], *mutated: str) -> Any:
    operator = torch.library.custom_op(f"pycudnn::{name}", kernel, mutates_args=mutated, schema=schema)
    operator.register_fake(fake)
    return operator


forward = _define(
    "causal_conv1d", f"({_INPUTS}, {_SETTINGS}, bool with_states) -> (Tensor, Tensor)", _forward, _fake_forward
)
forward.register_autograd(_differentiate, setup_context=_save)
backward = _define(
    "causal_conv1d_backward",
    f"(Tensor dy, Tensor? dfinal_states, {_INPUTS}, {_SETTINGS}) -> (Tensor, Tensor, Tensor, Tensor)",
    _backward,
    _fake_backward,
)
update = _define(
    "causal_conv1d_update",
    "(Tensor x, Tensor(a!) conv_state, Tensor weight, Tensor? bias, bool silu, Tensor? cache_seqlens,"
    " Tensor? conv_state_indices) -> Tensor",
    _update,
    _like,
    "conv_state",
)
last_tokens = _define(
    "causal_conv1d_states", "(Tensor x, Tensor cu_seqlens, int length) -> Tensor", _last_tokens, _new_states
)
