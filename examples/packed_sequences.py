"""Prefills three packed prompts through a causal convolution, and then decodes a token for each.

It runs on a GPU if there is one.
"""

import torch
from torch.nn import functional

from pycudnn.torch import causal_conv1d_fn, causal_conv1d_update

device = "cuda" if torch.cuda.is_available() else "cpu"
channels, width, lengths = 96, 4, [5, 2, 9]
weight, bias = torch.randn(channels, width, device=device), torch.randn(channels, device=device)

# x is a slice of a wider projection, with the channels innermost. Nothing is copied.
projection = torch.randn(1, sum(lengths), 2 * channels, device=device)
x = projection[..., :channels].mT
cu_seqlens = torch.tensor([0, *lengths], device=device).cumsum(0)
y, states = causal_conv1d_fn(x, weight, bias, activation="silu", cu_seqlens=cu_seqlens, return_final_states=True)

tokens = torch.randn(len(lengths), channels, device=device)
decoded = causal_conv1d_update(tokens, states, weight, bias, "silu")

# Each prompt on its own, with its new token, gives the same.
for prompt, prefilled, token, output in zip(x.split(lengths, 2), y.split(lengths, 2), tokens, decoded, strict=True):
    whole = functional.pad(torch.cat([prompt, token[None, :, None]], 2), (width - 1, 0))
    expected = functional.silu((whole.unfold(2, width, 1) * weight[:, None]).sum(3) + bias[:, None])
    torch.testing.assert_close(torch.cat([prefilled, output[None, :, None]], 2), expected)
print(f"prefilled {sum(lengths)} tokens of {len(lengths)} prompts, and decoded one more for each")
