"""Computes the causal convolution in plain PyTorch, where the kernels cannot. Arguments come checked."""

from typing import NamedTuple

import torch
from torch.nn import functional

from pycudnn.torch._override import Tensor


class _Line(NamedTuple):
    """Holds each sequence behind its initial state, along one axis."""

    values: Tensor
    # (rows, 1, columns)
    ids: Tensor
    # The columns of x's tokens, and of each sequence's final state.
    tokens: Tensor
    finals: Tensor


def forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    seq_idx: Tensor | None,
    cu_seqlens: Tensor | None,
    initial_states: Tensor | None,
    silu: bool,
    dilation: int,
) -> tuple[Tensor, Tensor]:
    """Returns y and the final states."""
    width, wide = weight.shape[1], torch.promote_types(x.dtype, torch.float32)
    line = _line(x, seq_idx, cu_seqlens, initial_states, (width - 1) * dilation)
    values, own = line.values.to(wide), line.ids[..., line.tokens]
    z = 0 if bias is None else bias.to(wide)[:, None]
    for tap in range(width):
        columns = line.tokens - (width - 1 - tap) * dilation
        counts = (own >= 0) & (line.ids[..., columns] == own)
        z = z + weight[:, tap, None].to(wide) * torch.where(counts, values[..., columns], 0)
    y = torch.where(own >= 0, functional.silu(z) if silu else z, 0).to(x.dtype)
    return _in_layout_of(x, y), _final_states(line)


def _in_layout_of(x: Tensor, y: Tensor) -> Tensor:
    return y.mT.contiguous().mT if x.stride(1) == 1 and x.shape[1] > 1 else y.contiguous()


def last_tokens(x: Tensor, cu_seqlens: Tensor, length: int) -> Tensor:
    return _final_states(_line(x, None, cu_seqlens, None, length))


def _line(x: Tensor, seq_idx: Tensor | None, cu_seqlens: Tensor | None, states: Tensor | None, reach: int) -> _Line:
    batch, channels, length = x.shape
    tokens, columns = torch.arange(length, device=x.device), torch.arange(reach, device=x.device)
    count = batch if cu_seqlens is None else cu_seqlens.shape[0] - 1
    # In compiled code, only the reshaping refuses states of another size.
    states = x.new_zeros(count, channels, reach) if states is None else states.reshape(count, channels, reach)
    if cu_seqlens is None:
        if seq_idx is None or not length:
            ids = x.new_zeros(batch, reach + length, dtype=torch.int32)
        else:
            ids = torch.cat([seq_idx[:, :1].expand(-1, reach), seq_idx], 1)
        return _Line(torch.cat([states, x], 2), ids[:, None], tokens + reach, (columns + length)[None])

    bounds = cu_seqlens.long().clamp(0, length).cummax(0).values
    begun = torch.searchsorted(bounds, tokens, right=True)
    # Every state has its room, and so have the tokens before the first sequence and after the last.
    tokens = tokens + (begun.clamp(max=count) + 1) * reach
    firsts = bounds + torch.arange(1, count + 2, device=x.device) * reach
    heads = (firsts[:-1, None] + columns).flatten()
    size = length + (count + 1) * reach
    values = x.new_zeros(1, channels, size).index_copy(2, tokens, x)
    values = values.index_copy(2, heads, states.transpose(0, 1).reshape(1, channels, count * reach))
    ids = bounds.new_zeros(size).index_copy(0, tokens, torch.where((begun > 0) & (begun <= count), 0, -1))
    return _Line(values, ids[None, None], tokens, firsts[1:, None] - reach + columns)


def _final_states(line: _Line) -> Tensor:
    ids = line.ids[..., line.finals]
    # (rows, channels, sequences, columns), where either the rows or the sequences are only one.
    states = torch.where((ids >= 0) & (ids == ids[..., -1:]), line.values[..., line.finals], 0)
    return states.permute(0, 2, 3, 1).flatten(0, 1).contiguous().mT


def update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    silu: bool,
    cache_seqlens: Tensor | None,
    conv_state_indices: Tensor | None,
) -> Tensor:
    """Runs a decode step. Gradients flow through the state, and the host reads no value, so it can be captured."""
    tokens = x[..., None] if x.dim() == 2 else x
    if conv_state_indices is None:
        y, advanced = _step(tokens, conv_state, weight, bias, silu, cache_seqlens)
    else:
        # The rows that have no slot share a spare one.
        states = functional.pad(conv_state, (0, 0, 0, 0, 0, 1))
        is_active = (conv_state_indices >= 0) & (conv_state_indices < conv_state.shape[0])
        slots, rows = torch.where(is_active, conv_state_indices.long(), conv_state.shape[0]), is_active[:, None, None]
        y, advanced = _step(torch.where(rows, tokens, 0), states[slots], weight, bias, silu, cache_seqlens)
        y, advanced = torch.where(rows, y, 0), states.index_copy(0, slots, advanced)[:-1]
    conv_state.copy_(advanced)
    return y[..., 0].contiguous() if x.dim() == 2 else _in_layout_of(x, y)


def _step(
    x: Tensor, states: Tensor, weight: Tensor, bias: Tensor | None, silu: bool, cursors: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Returns y and the next states, for a state in each row."""
    wide = torch.promote_types(torch.promote_types(x.dtype, states.dtype), torch.float32)
    length, reach = x.shape[2], weight.shape[1] - 1
    # Autograd may save it, and the states are about to be overwritten.
    history = states.to(wide, copy=True)
    line = torch.cat([history if cursors is None else _rotated(history, cursors.long()), x.to(wide)], 2)
    reached = line.narrow(2, states.shape[2] - reach, reach + length)
    z = line.new_zeros(()) if bias is None else bias.to(wide)[:, None]
    for tap in range(reach + 1):
        z = z + weight[:, tap, None].to(wide) * reached[..., tap : tap + length]
    advanced = line[..., length:] if cursors is None else _rotated(line[..., length:], -cursors.long() - length)
    return (functional.silu(z) if silu else z).to(x.dtype), advanced.to(states.dtype)


def _rotated(states: Tensor, firsts: Tensor) -> Tensor:
    """Turns the ring in each row so that it begins at the given column."""
    columns = states.shape[2]
    order = (firsts[:, None, None] + torch.arange(columns, device=states.device)) % max(columns, 1)
    return states.gather(2, order.expand_as(states))
