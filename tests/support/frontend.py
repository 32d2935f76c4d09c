from contextlib import contextmanager
from unittest import mock

import torch

import pycudnn.torch
from pycudnn.torch import _override
from pycudnn.torch._state import STATE


@contextmanager
def serving(device):
    """Makes `pycudnn.torch` take this device's tensors, with TF32 off on both sides of a comparison."""
    torch.manual_seed(0)
    with mock.patch.object(STATE, "device_type", device), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        try:
            yield device
        finally:
            pycudnn.torch.disable()
            _override.unregister()


@contextmanager
def counting():
    """Yields a dict, which at the end has the counts of the block."""
    before, counts = pycudnn.torch.stats(), {}
    yield counts
    counts.update({name: count - before[name] for name, count in pycudnn.torch.stats().items()})


@contextmanager
def only_pycudnn():
    with counting() as counts:
        yield
    assert counts["pycudnn"] > 0
    assert counts["torch"] == 0


def randn(device, *shapes, dtype=torch.float64):
    return [torch.randn(shape, dtype=dtype, device=device, requires_grad=True) for shape in shapes]


def small_model(device):
    torch.manual_seed(0)
    layers = torch.nn.Conv2d(8, 8, 3, padding=1), torch.nn.Tanh(), torch.nn.Conv2d(8, 8, 3, padding=1, groups=8)
    return torch.nn.Sequential(*layers).to(device)


def small_batch(device):
    return torch.randn(4, 8, 8, 8, generator=torch.Generator().manual_seed(1)).to(device)


def output_and_gradients(run, model, x):
    y = run(x)
    return y.detach(), *torch.autograd.grad(y.float().square().mean(), list(model.parameters()))
