"""The causal convolution as operators, so that autograd and the compiler can take it.

An operator cannot return None, so an empty tensor stands for a result that is not wanted.
"""

from collections.abc import Callable
from itertools import compress
from typing import Any

import torch

from pycudnn._causal import functions as _causal
from pycudnn._core.dtypes import array_dtype
from pycudnn._core.operands import Strided
from pycudnn._core.strides import is_channels_last
from pycudnn.torch._causal import plain
from pycudnn.torch._override import Tensor
from pycudnn.torch._state import STATE

_ACTIVATIONS = (None, "silu")
_INPUTS = "Tensor x, Tensor weight, Tensor? bias, Tensor? seq_idx, Tensor? cu_seqlens, Tensor? initial_states"
_UNPACKED_INPUTS = "Tensor x, Tensor weight, Tensor? bias, Tensor? seq_idx, Tensor? initial_states"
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


def new_states(x: Tensor, cu_seqlens: Tensor | None, length: int) -> Tensor:
    return x.new_empty(x.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1, length, x.shape[1]).mT


def _forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    x, weight, bias, seq_idx, cu_seqlens, initial, silu, dilation, with_states = arguments
    keywords: dict[str, Any] = {"activation": _ACTIVATIONS[silu], "cu_seqlens": cu_seqlens, "dilation": dilation}
    results = _causal.causal_conv1d(
        x, weight, bias, seq_idx, initial, with_states, **keywords, options=STATE.settings.options
    )
    return results if with_states else (results, x.new_empty(0))


def _fake_forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    x, weight, _, _, cu_seqlens, _, _, dilation, with_states = arguments
    return _like(x), new_states(x, cu_seqlens, (weight.shape[1] - 1) * dilation) if with_states else x.new_empty(0)


def _backward(*arguments: Any) -> tuple[Tensor, ...]:
    dy, dfinal, x, weight, bias, seq_idx, cu_seqlens, initial, silu, dilation = arguments
    inputs = dy, x, weight, bias, seq_idx, initial, dfinal, _ACTIVATIONS[silu]
    gradients = _causal.causal_conv1d_backward(
        *inputs, cu_seqlens=cu_seqlens, dilation=dilation, options=STATE.settings.options
    )
    return tuple(x.new_empty(0) if each is None else each for each in gradients)


def _fake_backward(*arguments: Any) -> tuple[Tensor, ...]:
    _, _, x, weight, bias, _, cu_seqlens, initial, _, _ = arguments
    dbias = x.new_empty(0) if bias is None else bias.new_empty(bias.shape)
    dinitial = x.new_empty(0) if initial is None else new_states(x, cu_seqlens, initial.shape[2])
    return _like(x), weight.new_empty(weight.shape), dbias, dinitial


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.silu, ctx.dilation, ctx.with_states = inputs
    ctx.save_for_backward(*tensors)


def _differentiate(ctx: Any, dy: Tensor, dfinal_states: Tensor) -> tuple[Tensor | None, ...]:
    dfinal = dfinal_states if ctx.with_states else None
    gradients_of = _differentiable_backward if torch.is_grad_enabled() else backward
    dx, dweight, dbias, dinitial = gradients_of(dy, dfinal, *ctx.saved_tensors, ctx.silu, ctx.dilation)
    gradients = dx, dweight, dbias, None, None, dinitial, None, None, None
    return tuple(each if needed else None for each, needed in zip(gradients, ctx.needs_input_grad, strict=True))


def _differentiable_backward(*arguments: Any) -> tuple[Tensor | None, ...]:
    """The gradients in plain PyTorch, for `create_graph=True`."""
    dy, dfinal, x, weight, bias, seq_idx, cu_seqlens, initial, silu, dilation = arguments
    # A view of each keeps the gradients apart where one input was computed from another.
    x, weight, bias, initial = inputs = [
        None if each is None else each.view_as(each) for each in (x, weight, bias, initial)
    ]
    y, states = plain.forward(x, weight, bias, seq_idx, cu_seqlens, initial, silu, dilation)
    outputs = ((y, states), (dy, dfinal)) if dfinal is not None and states.requires_grad else ((y,), (dy,))
    needed = [each is not None and each.requires_grad for each in inputs]
    found = iter(torch.autograd.grad(outputs[0], list(compress(inputs, needed)), outputs[1], create_graph=True))
    return tuple(next(found) if each else None for each in needed)


def _forward_into(*arguments: Any) -> None:
    x, weight, bias, seq_idx, initial, out, final, silu = arguments
    inputs = x, weight, bias, seq_idx, initial, final is not None, final, _ACTIVATIONS[silu]
    _causal.causal_conv1d(*inputs, out=out, options=STATE.settings.options)


def _backward_into(*arguments: Any) -> None:
    dy, x, weight, bias, seq_idx, initial, dfinal, *gradients, silu = arguments
    inputs = dy, x, weight, bias, seq_idx, initial, dfinal, _ACTIVATIONS[silu]
    _causal.causal_conv1d_backward(*inputs, out=gradients, options=STATE.settings.options)


def _update(*arguments: Any) -> Tensor:
    x, conv_state, weight, bias, silu, cursors, slots = arguments
    inputs = x, conv_state, weight, bias, _ACTIVATIONS[silu], cursors, slots
    return _causal.causal_conv1d_update(*inputs, options=STATE.settings.options)


def _last_tokens(x: Tensor, cu_seqlens: Tensor, length: int) -> Tensor:
    return _causal.last_tokens(x, cu_seqlens, length, options=STATE.settings.options)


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
# The compiler would drop a plain clone, and save the original for the backward pass.
copy = _define("copy_states", "(Tensor states) -> Tensor", torch.clone, torch.empty_like)
copy.register_autograd(lambda _, gradient: gradient)
# These two write into tensors of the caller's, and have no derivative.
forward_into = _define(
    "causal_conv1d_into",
    f"({_UNPACKED_INPUTS}, Tensor(a!) out, Tensor(b!)? final_states, bool silu) -> ()",
    _forward_into,
    lambda *_: None,
    "out",
    "final_states",
)
backward_into = _define(
    "causal_conv1d_backward_into",
    f"(Tensor dy, {_UNPACKED_INPUTS}, Tensor? dfinal_states, Tensor(a!) dx, Tensor(b!) dweight, Tensor(c!)? dbias,"
    " Tensor(d!)? dinitial_states, bool silu) -> ()",
    _backward_into,
    lambda *_: None,
    *_causal.CausalGradients._fields,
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
    "causal_conv1d_states", "(Tensor x, Tensor cu_seqlens, int length) -> Tensor", _last_tokens, new_states
)
