"""Small random models of transformers, with its own causal convolution and with pycudnn's. Run as a program."""

import sys

import torch

import pycudnn.torch
from tools.causal import language_model

SMALL = {"hidden_size": 64, "num_hidden_layers": 2, "vocab_size": 101}


def results(model, tokens):
    model.zero_grad()
    output = model(tokens, labels=tokens, use_cache=False)
    output.loss.backward()
    greedy = model.generate(tokens[:, :5], max_new_tokens=6, min_new_tokens=6, do_sample=False)
    return output.logits, [each.grad.clone() for each in model.parameters() if each.grad is not None], greedy


def check(name, device):
    torch.manual_seed(0)
    model, tokens = language_model(name, **SMALL).to(device).eval(), torch.randint(3, 101, (2, 23), device=device)
    expected = results(model, tokens)
    assert pycudnn.torch.install_causal_conv1d()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        found = results(model, tokens)
    # On a CPU only the decode step is an operator, and on a GPU all but that.
    operator = "pycudnn::causal_conv1d_update" if device == "cpu" else "pycudnn::causal_conv1d_backward"
    assert operator in {event.name for event in profile.events()}
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)


def check_packing(device):
    """LFM2's attention sees to packing by the positions, and its convolution by seq_idx."""
    pycudnn.torch.install_causal_conv1d()
    model, lengths = language_model("lfm2", **SMALL).to(device).eval(), [7, 2, 11]
    parts = [torch.randint(3, 101, (1, length), device=device) for length in lengths]
    positions = torch.cat([torch.arange(length, device=device) for length in lengths])[None]
    ids = ((positions == 0).cumsum(1) - 1).int()
    packed = model(torch.cat(parts, 1), position_ids=positions, seq_idx=ids, use_cache=False).logits
    expected = torch.cat([model(part, use_cache=False).logits for part in parts], 1)
    torch.testing.assert_close(packed, expected, rtol=1e-3, atol=1e-5)


if __name__ == "__main__":
    torch.backends.cudnn.allow_tf32 = False
    name, device = sys.argv[1:]
    check_packing(device) if name == "packing" else check(name, device)
