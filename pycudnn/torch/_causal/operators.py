"""Defines the causal convolution as operators, so that autograd and the compiler can take it.

An operator cannot return None, so an empty tensor stands for a result that is not wanted.
"""

from itertools import compress
from typing import Any

import torch

from pycudnn._causal import functions as _causal
from pycudnn._causal.operation import INDICES, CausalBackward, CausalForward, CausalStates, CausalUpdate
from pycudnn._core.dtypes import array_dtype
from pycudnn._core.operands import Strided
from pycudnn._core.strides import is_channels_last
from pycudnn.errors import ArgumentError
from pycudnn.torch._causal import plain
from pycudnn.torch._custom_op import CustomOp, Derivative
from pycudnn.torch._override import Kernel, Operator, Outcome, Tensor
from pycudnn.torch._state import Flags, Settings

_INPUTS = "Tensor x, Tensor weight, Tensor? bias, Tensor? seq_idx, Tensor? cu_seqlens, Tensor? initial_states"
_UNPACKED_INPUTS = "Tensor x, Tensor weight, Tensor? bias, Tensor? seq_idx, Tensor? initial_states"
_SETTINGS = "bool silu, int dilation"
_GRADIENTS = _causal.CausalGradients._fields
# A tensor fills the slot of its own name, but for the final states of `causal_conv1d_into`.
_TENSORS = "x", "weight", "bias", "initial_states", "conv_state", "dy", "dfinal_states", "out", *INDICES, *_GRADIENTS
_SLOTS = {name: name for name in _TENSORS} | {"final_states": "final_states_out"}


def forms(tensors: dict[str, Tensor | None]) -> tuple[tuple[str, Strided], ...]:
    """Describes tensors for an operation to check, where its kernels will not run."""
    return tuple(
        (name, Strided(tuple(tensor.shape), tuple(tensor.stride()), array_dtype(f"{name}.dtype", tensor.dtype)))
        for name, tensor in tensors.items()
        if tensor is not None
    )


def _like(x: Tensor, *_: Any) -> Tensor:
    """Returns an empty tensor like x, in the layout that pycudnn gives y and dx."""
    if x.dim() == 3 and is_channels_last(x.shape, x.stride()):
        return x.new_empty(x.shape[0], x.shape[2], x.shape[1]).mT
    return x.new_empty(x.shape)


def new_states(x: Tensor, cu_seqlens: Tensor | None, length: int) -> Tensor:
    return x.new_empty(x.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1, length, x.shape[1]).mT


def _or_empty(x: Tensor, results: list[Tensor | None]) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(0) if each is None else each for each in results)


def _forward(settings: Settings, _flags: Flags, *arguments: Any) -> Outcome:
    *inputs, silu, dilation, with_states = arguments
    arrays, fields = [*inputs, None, None], (silu, _causal.checked_dilation(dilation), with_states)
    call = _causal.run(CausalForward, arrays, fields, settings.options)
    return Outcome(_or_empty(arrays[0], arrays[-2:]), call)


def _fake_forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    x, weight, _, _, cu_seqlens, _, _, dilation, with_states = arguments
    return _like(x), new_states(x, cu_seqlens, (weight.shape[1] - 1) * dilation) if with_states else x.new_empty(0)


def _backward(settings: Settings, _flags: Flags, *arguments: Any) -> Outcome:
    dy, dfinal, x, weight, *others, silu, dilation = arguments
    arrays = [x, weight, dy, *others, dfinal, *[None] * len(_GRADIENTS)]
    call = _causal.run(CausalBackward, arrays, (silu, _causal.checked_dilation(dilation)), settings.options)
    return Outcome(_or_empty(x, arrays[-len(_GRADIENTS) :]), call)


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
    """Computes the gradients in plain PyTorch, for `create_graph=True`."""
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


def _forward_into(settings: Settings, _flags: Flags, *arguments: Any) -> Outcome:
    x, weight, bias, seq_idx, initial, out, final, silu = arguments
    arrays = [x, weight, bias, seq_idx, None, initial, out, final]
    return Outcome((), _causal.run(CausalForward, arrays, (silu, 1, final is not None), settings.options))


def _backward_into(settings: Settings, _flags: Flags, *arguments: Any) -> Outcome:
    dy, x, weight, bias, seq_idx, initial, dfinal, *gradients, silu = arguments
    if [each is None for each in gradients[2:]] != [bias is None, initial is None]:
        raise ArgumentError("dbias and dinitial_states must be given just where bias and initial_states are")
    arrays = [x, weight, dy, bias, seq_idx, None, initial, dfinal, *gradients]
    return Outcome((), _causal.run(CausalBackward, arrays, (silu, 1), settings.options))


def _update(settings: Settings, _flags: Flags, *arguments: Any) -> Outcome:
    x, conv_state, weight, bias, silu, cursors, slots = arguments
    arrays = [x, conv_state, weight, bias, cursors, slots, None]
    call = _causal.run(CausalUpdate, arrays, (silu,), settings.options)
    return Outcome(arrays[-1], call)


def _last_tokens(settings: Settings, _flags: Flags, x: Tensor, cu_seqlens: Tensor, length: int) -> Outcome:
    call = _causal.run(CausalStates, arrays := [x, cu_seqlens, None], (False, 1, length), settings.options)
    return Outcome(arrays[-1], call)


def _operator(name: str, kernel: Kernel, *results: str) -> Operator:
    return Operator(f"pycudnn::{name}", kernel, _SLOTS, results)


forward = CustomOp(
    _operator("causal_conv1d", _forward, "out", "final_states_out"),
    f"({_INPUTS}, {_SETTINGS}, bool with_states) -> (Tensor, Tensor)",
    _fake_forward,
    Derivative(_save, _differentiate),
)
backward = CustomOp(
    _operator("causal_conv1d_backward", _backward, *_GRADIENTS),
    f"(Tensor dy, Tensor? dfinal_states, {_INPUTS}, {_SETTINGS}) -> (Tensor, Tensor, Tensor, Tensor)",
    _fake_backward,
)
# These two write into tensors of the caller's, and have no derivative.
forward_into = CustomOp(
    _operator("causal_conv1d_into", _forward_into),
    f"({_UNPACKED_INPUTS}, Tensor(a!) out, Tensor(b!)? final_states, bool silu) -> ()",
    lambda *_: None,
)
backward_into = CustomOp(
    _operator("causal_conv1d_backward_into", _backward_into),
    f"(Tensor dy, {_UNPACKED_INPUTS}, Tensor? dfinal_states, Tensor(a!) dx, Tensor(b!) dweight, Tensor(c!)? dbias,"
    " Tensor(d!)? dinitial_states, bool silu) -> ()",
    lambda *_: None,
)
update = CustomOp(
    _operator("causal_conv1d_update", _update, "out"),
    "(Tensor x, Tensor(a!) conv_state, Tensor weight, Tensor? bias, bool silu, Tensor? cache_seqlens,"
    " Tensor? conv_state_indices) -> Tensor",
    _like,
)
last_tokens = CustomOp(
    _operator("causal_conv1d_states", _last_tokens, "final_states_out"),
    "(Tensor x, Tensor cu_seqlens, int length) -> Tensor",
    new_states,
)

# The compiler would drop a plain clone, and save the original for the backward pass.
copy = torch.library.custom_op("pycudnn::copy_states", torch.clone, mutates_args=(), schema="(Tensor states) -> Tensor")
copy.register_fake(torch.empty_like)
copy.register_autograd(lambda _, gradient: gradient)
