"""Defines small models for the tests of `fuse`, and compares a fused model with its original."""

import warnings

import torch
from torch import nn

import pycudnn.torch


class Block(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.depthwise, self.norm = nn.Conv2d(8, 8, 3, padding="same", groups=8, bias=False), nn.BatchNorm2d(8)
        self.project = nn.Sequential(nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8), nn.Dropout(), nn.Identity())
        self.activation = activation

    def forward(self, x):
        y = self.project(self.activation(self.norm(self.depthwise(x))))
        y += x
        return self.activation(y)


class Wired(nn.Module):
    """Has two convolutions with their norms, and a number for each channel. It uses them as `wiring` says."""

    def __init__(self, wiring):
        super().__init__()
        self.a, self.b = (nn.Conv2d(8, 8, 3, padding=1) for _ in range(2))
        self.m, self.n, self.wiring = nn.BatchNorm2d(8), nn.BatchNorm2d(8), wiring
        self.register_buffer("calls", torch.zeros(()))
        self.register_buffer("gain", torch.rand(8, 1, 1) + 0.5)

    def forward(self, *arguments, **keywords):
        return self.wiring(self, *arguments, **keywords)


def prepared(model, device, dtype=torch.float64):
    """A new norm does next to nothing, which would hide a wrong fold."""
    for name, tensor in model.state_dict().items():
        if tensor.dim() == 1:
            tensor.uniform_(0.5, 2) if name.endswith("var") else tensor.normal_()
    return model.to(device, dtype).eval()


def images(device, shape=(2, 8, 6, 6), dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, device=device)


def fuse(model, *inputs, **keywords):
    """Fuses a model, for tests that check themselves whether anything is fused."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fuse found nothing")
        return pycudnn.torch.fuse(model, *inputs, **keywords)


def listed(fused):
    return list(map(str, fused.fusions))


def assert_same(fused, model, *tensors, **keywords):
    """Compares two calls of each, since a model may have state, and also what they do to their inputs."""
    for _ in range(2):
        ours, theirs = ([each.clone() for each in tensors] for _ in range(2))
        with torch.no_grad():
            actual, expected = (fused(*ours, **keywords), ours), (model(*theirs, **keywords), theirs)
        torch.testing.assert_close(actual, expected, rtol=1e-11, atol=1e-11)
