"""Defines plain PyTorch jobs to record. As a program, it runs one step of the one that is named."""

import sys

import torch
from torch import nn


def _bfloat16():
    layers = (
        nn.Conv2d(8, 32, 3, stride=2, padding=1),
        nn.Conv2d(32, 32, 3, padding=1, groups=32),
        nn.Conv2d(32, 16, 1),
        nn.ConvTranspose2d(16, 8, 4, stride=2, padding=1),
    )
    return nn.Sequential(*layers), torch.randn(8, 8, 32, 32).to(torch.bfloat16, memory_format=torch.channels_last)


def _float32():
    layers = nn.Conv2d(8, 16, 3, padding=1), nn.ConvTranspose2d(16, 8, 2, stride=2), nn.Flatten(2), nn.Conv1d(8, 8, 3)
    return nn.Sequential(*layers), torch.randn(8, 8, 16, 16)


def _awkward():
    """Kinds of layer for which cuDNN's first choice is often poor."""
    layers = (
        nn.Conv2d(3, 96, 4, stride=4),
        nn.Conv2d(96, 96, 3, padding=1, groups=4),
        nn.Conv2d(96, 96, 7, padding=3, groups=96),
    )
    return nn.Sequential(*layers), torch.randn(32, 3, 224, 224).to(torch.bfloat16, memory_format=torch.channels_last)


JOBS = {"bfloat16": _bfloat16, "float32": _float32, "awkward": _awkward}


def step(name, device="cuda"):
    """Returns the output and the gradients."""
    torch.manual_seed(0)
    model, x = JOBS[name]()
    y = model.to(device, x.dtype)(x.to(device))
    return y.detach(), *torch.autograd.grad(y.float().square().sum(), list(model.parameters()))


if __name__ == "__main__":
    # torch now and then aborts while it exits, perhaps in autograd's own thread. This starts no such thread.
    with torch.autograd.set_multithreading_enabled(False):
        step(sys.argv[1])
    torch.cuda.synchronize()
