"""Helpers for the tests that watch which kernel a call gets."""

import os
import tempfile
import time
from contextlib import contextmanager
from unittest import mock

import torch

import pycudnn.torch
from pycudnn._engine import tiering
from pycudnn._engine.search import ranking

ANY_SIZE, SPECIALISED = "any_size", "tiled"


@contextmanager
def cold(period_ns=10**14):
    """Empties the caches. Yields the list of what is chosen: the kind of a depthwise kernel, or else the family."""
    chosen, announce = [], ranking._Search._announced

    def noting(*arguments, **keywords):
        choice = announce(*arguments, **keywords)
        family, _, details = choice.name.partition(":")
        chosen.append(details.partition(",")[0] if family == "depthwise" else family)
        return choice

    pycudnn.clear_caches()
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, PYCUDNN_CACHE_DIR=folder),
        mock.patch.object(tiering, "_PERIOD_NS", period_ns),
        mock.patch.object(ranking._Search, "_announced", noting),
    ):
        yield chosen
    pycudnn.clear_caches()


def whole_numbers(device, *shape):
    """Every kernel gives the same bits for these."""
    return torch.randint(-3, 4, shape, device=device, dtype=torch.float32)


def convolve(device, x_shape=(2, 8, 9, 10), conv=pycudnn.conv, **keywords):
    x, w = whole_numbers(device, *x_shape), whole_numbers(device, x_shape[1], 1, 3, 3)
    expected = pycudnn.reference.conv(x.cpu().numpy(), w.cpu().numpy(), padding=1, groups=len(w))
    assert (conv(x, w, padding=1, groups=len(w), **keywords).cpu().numpy() == expected).all()


def keep_calling(call, until):
    deadline = time.monotonic() + 60
    while not until():
        assert time.monotonic() < deadline
        call()
        time.sleep(0.01)
