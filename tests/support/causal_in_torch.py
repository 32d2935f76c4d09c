"""Computes the causal convolution with SiLU by F.conv1d."""

import torch
from torch.nn import functional


def alone(x, weight, bias, state=None, dilation=1):
    """Returns y and the final state."""
    reach = (weight.shape[1] - 1) * dilation
    line = functional.pad(x, (reach, 0)) if state is None else torch.cat([state, x], 2)
    # One more token, since conv1d refuses an empty result.
    z = functional.conv1d(functional.pad(line, (0, 1)), weight[:, None], bias, dilation=dilation, groups=len(weight))
    return functional.silu(z[..., :-1]), line[..., line.shape[2] - reach :]
