"""Checks of `Options.specialize` that run alike on the host and on a GPU. Each takes the name of torch's device."""

import os
import tempfile
import time
from contextlib import contextmanager
from functools import partial
from unittest import mock

import torch

import pycudnn.torch
from pycudnn import Options
from pycudnn._conv.families.grouped import choice as grouped_choice
from pycudnn._engine import tiering
from pycudnn._engine.calls.binding import CALLS
from pycudnn._engine.search import ranking
from pycudnn._gpu import native
from pycudnn._gpu.gpu import gpu

ANY_SIZE, SPECIALISED = "any_size", "tiled"


@contextmanager
def cold(period_ns=10**14):
    """Empty caches. Yields the list of what is chosen: the kind of a depthwise kernel, or else the family."""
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


def one_kernel_serves_every_size(device):
    with cold() as chosen, mock.patch.object(gpu(0), "_load", wraps=gpu(0)._load) as load:
        for x_shape in ((2, 8, 9, 10), (1, 5, 33, 4), (7, 24, 2, 61), (3, 130, 14, 14)):
            convolve(device, x_shape)
        assert (chosen, len({each.args[-1] for each in load.call_args_list})) == ([ANY_SIZE] * 4, 1)


def convolve_narrow(device, side, **keywords):
    x, w = (whole_numbers(device, *shape).bfloat16() for shape in ((2, 16, side, 10), (16, 8, 3, 3)))
    expected = torch.nn.functional.conv2d(x.cpu().double(), w.cpu().double(), groups=2).bfloat16()
    assert torch.equal(pycudnn.conv(x, w, groups=2, **keywords).cpu(), expected)


def a_grouped_layer_guesses_its_box_from_its_fourth_size_until_one_keeps_coming(device):
    def fallbacks_after(side):
        convolve_narrow(device, side)
        return sum(call.upgrade is not None for _, call in CALLS.items())

    with cold(period_ns=0) as chosen:
        convolve_narrow(device, 3, options=Options(specialize="now"))
        assert [fallbacks_after(side) for side in range(4, 8)] == [0, 0, 0, 1]
        with mock.patch.object(grouped_choice, "best_boxing", wraps=grouped_choice.best_boxing) as comparing:
            assert ([fallbacks_after(side) for side in (8, 61)], comparing.call_count) == ([2, 3], 0)
            assert ([fallbacks_after(8) for _ in range(5)], comparing.call_count) == ([3, 3, 2, 2, 2], 1)
        assert set(chosen) == {"grouped"}


def a_guessed_box_joins_no_groups_that_are_to_stay_apart(device):
    x, w = (whole_numbers(device, *shape).bfloat16() for shape in ((1, 8, 12, 9), (8, 4, 3, 3)))
    x[0, 0, 0, 0] = torch.nan
    with cold():
        for allow_banded in (True, False):
            pycudnn.conv(x, w, groups=2, options=Options(specialize="now", allow_banded=allow_banded))
        for rows in range(3, 9):
            y = pycudnn.conv(x[:, :, :rows].contiguous(), w, groups=2, options=Options(allow_banded=False))
            assert y.isnan().sum() == 4
        assert len(tiering.pending_upgrades()) == 3


def another_call_of_a_problem_that_has_its_choice_gets_no_fallback(device):
    """Under capture it could not be given one."""
    x, w = whole_numbers(device, 2, 4, 3, 5), whole_numbers(device, 6, 4, 1, 1)
    with cold() as chosen:
        y = pycudnn.conv(x, w)
        for keywords in ({"out": y}, {"stride": (1, 1)}, {"padding": (0, 0)}, {"dilation": (1, 1)}):
            pycudnn.conv(x, w, **keywords)
        assert (len(CALLS), len(chosen)) == (5, 1)


def a_pointwise_layer_has_a_fallback_from_its_fourth_size_until_one_keeps_coming(device):
    w = whole_numbers(device, 6, 4, 1, 1)

    def convolve_at(side):
        x = whole_numbers(device, 2, 4, side, 5)
        assert (pycudnn.conv(x, w).cpu().numpy() == pycudnn.reference.conv(x.cpu().numpy(), w.cpu().numpy())).all()
        return sum(call.upgrade is not None for _, call in CALLS.items())

    with cold(period_ns=0):
        assert [convolve_at(side) for side in range(3, 8)] == [0, 0, 0, 1, 2]
        assert [convolve_at(7) for _ in range(5)] == [2, 2, 1, 1, 1]
        pycudnn.wait_for_builds()
        assert convolve_at(6) == 0


def waiting_specialises_what_is_cached_and_the_disk_keeps_it(device):
    with cold() as chosen:
        convolve(device)
        pycudnn.wait_for_builds()
        convolve(device)
        assert [call.upgrade for _, call in CALLS.items()] == [None]
        pycudnn.clear_caches()
        chosen.clear()
        convolve(device)
        convolve(device, options=Options(specialize="never"))
        assert chosen == [SPECIALISED, ANY_SIZE]


def what_must_not_change_its_kernel_has_no_fallback(device):
    for options, kind in [
        (Options(specialize="now"), SPECIALISED),
        (Options(deterministic=True), SPECIALISED),
        (Options(specialize="never"), ANY_SIZE),
        (Options(algorithm="depthwise:any_size"), ANY_SIZE),
    ]:
        with cold(period_ns=0) as chosen:
            for _ in range(6):
                convolve(device, options=options)
            pycudnn.wait_for_builds()
            convolve(device, options=options)
            assert chosen == [kind], options


def a_shape_that_keeps_coming_is_specialised(device):
    """Under enable(), where the C replay must hand the call back to Python from time to time."""
    call = partial(convolve, device, conv=torch.nn.functional.conv2d)
    with cold(period_ns=20_000_000) as chosen, pycudnn.torch.enable():
        keep_calling(call, lambda: SPECIALISED in chosen)
        assert chosen == [ANY_SIZE, SPECIALISED]
        call()
        with mock.patch.object(CALLS, "get", wraps=CALLS.get) as in_python:
            call()
        assert in_python.called == native.is_turned_off()


CHECKS = (
    one_kernel_serves_every_size,
    a_grouped_layer_guesses_its_box_from_its_fourth_size_until_one_keeps_coming,
    a_guessed_box_joins_no_groups_that_are_to_stay_apart,
    another_call_of_a_problem_that_has_its_choice_gets_no_fallback,
    a_pointwise_layer_has_a_fallback_from_its_fourth_size_until_one_keeps_coming,
    waiting_specialises_what_is_cached_and_the_disk_keeps_it,
    what_must_not_change_its_kernel_has_no_fallback,
    a_shape_that_keeps_coming_is_specialised,
)
