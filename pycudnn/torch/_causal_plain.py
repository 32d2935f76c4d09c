"""The causal convolution in plain PyTorch, for tensors that pycudnn's kernels do not take. Arguments come checked."""

from typing import NamedTuple

import torch
from torch.nn import functional

from pycudnn.torch._kernels import Tensor


class _Line(NamedTuple):
    """Each sequence behind its initial state, along one axis."""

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
    """y and the final states."""
    width, wide = weight.shape[1], torch.promote_types(x.dtype, torch.float32)
    line = _line(x, seq_idx, cu_seqlens, initial_states, (width - 1) * dilation)
    values, own = line.values.to(wide), line.ids[..., line.tokens]
    z = 0 if bias is None else bias.to(wide)[:, None]
    for tap in range(width):
        columns = line.tokens - (width - 1 - tap) * dilation
        counts = (own >= 0) & (line.ids[..., columns] == own)
        z = z + weight[:, tap, None].to(wide) * torch.where(counts, values[..., columns], 0)
    y = torch.where(own >= 0, functional.silu(z) if silu else z, 0).to(x.dtype)
    is_last = x.stride(1) == 1 and x.shape[1] > 1
    return y.mT.contiguous().mT if is_last else y.contiguous(), _final_states(line)


def last_tokens(x: Tensor, cu_seqlens: Tensor, length: int) -> Tensor:
    return _final_states(_line(x, None, cu_seqlens, None, length))


def _line(x: Tensor, seq_idx: Tensor | None, cu_seqlens: Tensor | None, states: Tensor | None, reach: int) -> _Line:
    batch, channels, length = x.shape
    tokens, columns = torch.arange(length, device=x.device), torch.arange(reach, device=x.device)
    if states is None:
        states = x.new_zeros(batch if cu_seqlens is None else len(cu_seqlens) - 1, channels, reach)
    if cu_seqlens is None:
        if seq_idx is None or not length:
            ids = x.new_zeros(batch, reach + length, dtype=torch.int32)
        else:
            ids = torch.cat([seq_idx[:, :1].expand(-1, reach), seq_idx], 1)
        return _Line(torch.cat([states, x], 2), ids[:, None], tokens + reach, (columns + length)[None])

    count = len(states)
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
    out: Tensor,
) -> None:
    if x.dim() == 2:
        x, out = x[..., None], out[..., None]
    slots = torch.arange(len(x), device=x.device) if conv_state_indices is None else conv_state_indices.long()
    active = (slots >= 0) & (slots < len(conv_state))
    x, slots, (_, channels, columns) = x[active], slots[active], conv_state.shape
    cursors = torch.zeros_like(slots) if cache_seqlens is None else cache_seqlens[active].long()

    def oldest_first(cursors: Tensor) -> Tensor:
        order = (cursors[:, None] + torch.arange(columns, device=x.device)) % max(columns, 1)
        return order[:, None].expand(-1, channels, -1)

    history = conv_state[slots].gather(2, oldest_first(cursors))
    y, _ = forward(x, weight, bias, None, None, history[..., columns - weight.shape[1] + 1 :], silu, 1)
    out.zero_()[active] = y
    shifted = torch.cat([history, x], 2)[..., x.shape[2] :]
    advanced = cursors if cache_seqlens is None else cursors + x.shape[2]
    conv_state[slots] = torch.empty_like(shifted).scatter_(2, oldest_first(advanced), shifted)
