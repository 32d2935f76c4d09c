"""Checks of `Options.specialize` that run alike on the host and on a GPU. Each takes the name of torch's device."""

import os
import tempfile
import threading
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

import torch

import pycudnn.torch
from pycudnn import Options
from pycudnn._conv.families.grouped import choice as grouped_choice
from pycudnn._engine import builder, tiering
from pycudnn._engine.calls.binding import CALLS
from pycudnn._engine.search import lookahead, ranking
from pycudnn._gpu import native
from pycudnn._gpu.device import CompilingDevice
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
        mock.patch.object(tiering, "_background", tiering._Background()),
        mock.patch.object(ranking._Search, "_announced", noting),
    ):
        yield chosen
        tiering._background.cancel()
        lookahead.wait()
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
        assert (chosen, load.call_count) == ([ANY_SIZE] * 4, 1)
        assert tiering._background._builder is None


def in_training_the_backward_kernel_compiles_beside_the_forward_one(device):
    x, w = whole_numbers(device, 2, 8, 9, 10), whole_numbers(device, 8, 1, 3, 3).requires_grad_()
    for is_training in (False, True):
        with (
            cold(),
            pycudnn.torch.enable(),
            mock.patch.object(CompilingDevice, "_load", autospec=True, side_effect=CompilingDevice._load) as ahead,
            mock.patch.object(gpu(0), "_load", wraps=gpu(0)._load) as load,
        ):
            y = torch.nn.functional.conv2d(x.requires_grad_(is_training), w, stride=2, groups=8)
            load.reset_mock()
            torch.autograd.grad(y, (x, w)[not is_training :], y)
            lookahead.wait()
        compiled, needed = ({each.args[-1] for each in calls.call_args_list} for calls in (ahead, load))
        assert compiled == (needed if is_training else set())


def with_cores_to_spare_the_strided_kernels_compile_too(device):
    x, w = (whole_numbers(device, *shape).requires_grad_() for shape in ((2, 8, 9, 10), (8, 1, 3, 3)))
    with cold(), pycudnn.torch.enable(), mock.patch.object(os, "sched_getaffinity", return_value=range(8)):
        with mock.patch.object(CompilingDevice, "_load", autospec=True, side_effect=CompilingDevice._load) as ahead:
            torch.nn.functional.conv2d(x, w, groups=8)
            lookahead.wait()
        with mock.patch.object(gpu(0), "_load", wraps=gpu(0)._load) as load:
            y = torch.nn.functional.conv2d(x, w, stride=2, groups=8)
            torch.autograd.grad(y, (x, w), y)
    compiled, needed = ({each.args[-1] for each in calls.call_args_list} for calls in (ahead, load))
    assert len(needed) == 3
    assert needed < compiled


def the_forward_pass_does_not_wait_for_the_backward_kernel(device):
    x, w = (whole_numbers(device, *shape).requires_grad_() for shape in ((2, 8, 9, 10), (8, 1, 3, 3)))
    go_on, compiled, compile_only = threading.Event(), [], CompilingDevice._load

    def held_back(compiler, source):
        go_on.wait(60)
        compiled.append(source.name)
        return compile_only(compiler, source)

    with cold(), pycudnn.torch.enable(), mock.patch.object(CompilingDevice, "_load", held_back):
        torch.nn.functional.conv2d(x, w, stride=2, groups=8)
        assert compiled == []
        go_on.set()
        lookahead.wait()
    assert compiled == ["depthwise_tiled", "fold"]


def convolve_narrow(device, side, **keywords):
    x, w = (whole_numbers(device, *shape).bfloat16() for shape in ((2, 16, side, 10), (16, 8, 3, 3)))
    expected = torch.nn.functional.conv2d(x.cpu().double(), w.cpu().double(), groups=2).bfloat16()
    assert torch.equal(pycudnn.conv(x, w, groups=2, **keywords).cpu(), expected)


def a_library_stands_in_for_a_grouped_kernel_which_then_serves_every_size(device):
    """No size comes twice, but the layer does."""
    sides = iter(range(3, 10_000))
    with cold(period_ns=0) as chosen, mock.patch.object(gpu(0), "_load", wraps=gpu(0)._load) as load:
        convolve_narrow(device, next(sides))
        assert chosen != ["grouped"]
        assert "grouped_output" not in [each.args[-1].name for each in load.call_args_list]
        keep_calling(lambda: (convolve_narrow(device, next(sides)), time.sleep(0.1)), lambda: "grouped" in chosen)
        load.reset_mock()
        convolve_narrow(device, next(sides))
        assert (chosen[-1], load.call_count) == ("grouped", 0)


def a_grouped_layer_guesses_its_box_from_its_fourth_size_until_one_keeps_coming(device):
    def stand_ins_after(side):
        convolve_narrow(device, side)
        return sum(call.demand is not None for _, call in CALLS.items())

    with cold(period_ns=0) as chosen:
        convolve_narrow(device, 3, options=Options(specialize="now"))
        assert [stand_ins_after(side) for side in range(4, 8)] == [0, 0, 0, 1]
        with mock.patch.object(grouped_choice, "best_boxing", wraps=grouped_choice.best_boxing) as comparing:
            assert ([stand_ins_after(side) for side in (8, 61)], comparing.call_count) == ([2, 3], 0)
            assert ([stand_ins_after(8) for _ in range(5)], comparing.call_count) == ([3, 3, 3, 2, 2], 1)
        assert (set(chosen), tiering._background._builder) == ({"grouped"}, None)


def a_guessed_box_joins_no_groups_that_are_to_stay_apart(device):
    x, w = (whole_numbers(device, *shape).bfloat16() for shape in ((1, 8, 12, 9), (8, 4, 3, 3)))
    x[0, 0, 0, 0] = torch.nan
    with cold():
        for allow_banded in (True, False):
            pycudnn.conv(x, w, groups=2, options=Options(specialize="now", allow_banded=allow_banded))
        for rows in range(3, 9):
            y = pycudnn.conv(x[:, :, :rows].contiguous(), w, groups=2, options=Options(allow_banded=False))
            assert y.isnan().sum() == 4
        assert len(tiering._background.unmet()) == 3


def another_call_of_a_problem_that_has_its_choice_gets_no_stand_in(device):
    """Under capture it could not be given one."""
    x, w = whole_numbers(device, 2, 4, 3, 5), whole_numbers(device, 6, 4, 1, 1)
    with cold() as chosen:
        y = pycudnn.conv(x, w)
        for keywords in ({"out": y}, {"stride": (1, 1)}, {"padding": (0, 0)}, {"dilation": (1, 1)}):
            pycudnn.conv(x, w, **keywords)
        assert (len(CALLS), len(chosen)) == (5, 1)


def a_pointwise_layer_has_a_stand_in_from_its_fourth_size_until_one_keeps_coming(device):
    w = whole_numbers(device, 6, 4, 1, 1)

    def convolve_at(side):
        x = whole_numbers(device, 2, 4, side, 5)
        assert (pycudnn.conv(x, w).cpu().numpy() == pycudnn.reference.conv(x.cpu().numpy(), w.cpu().numpy())).all()
        return sum(call.demand is not None for _, call in CALLS.items())

    with cold(period_ns=0):
        assert [convolve_at(side) for side in range(3, 8)] == [0, 0, 0, 1, 2]
        assert [convolve_at(7) for _ in range(5)] == [2, 2, 2, 1, 1]
        pycudnn.wait_for_builds()
        assert (convolve_at(6), tiering._background._builder) == (0, None)


def only_the_first_size_of_a_layer_starts_a_thread(device):
    w, threads = whole_numbers(device, 8, 1, 3, 3), []
    with cold(), pycudnn.torch.enable(), mock.patch.object(lookahead, "compiling_ahead") as looking_ahead:
        for batch, side, stride in ((2, 9, 1), (2, 12, 1), (5, 7, 1), (2, 9, 2), (2, 12, 2)):
            x = whole_numbers(device, batch, 8, side, side).requires_grad_()
            torch.nn.functional.conv2d(x, w, stride=stride, groups=8)
            threads.append(looking_ahead.call_count)
    assert threads == [1, 1, 1, 2, 2]


def waiting_specialises_what_is_cached_and_the_disk_keeps_it(device):
    with cold() as chosen:
        convolve(device)
        pycudnn.wait_for_builds()
        convolve(device)
        assert [call.demand for _, call in CALLS.items()] == [None]
        pycudnn.clear_caches()
        chosen.clear()
        convolve(device)
        convolve(device, options=Options(specialize="never"))
        assert chosen == [SPECIALISED, ANY_SIZE]


def what_must_not_change_its_kernel_has_no_stand_in(device):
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


def a_shape_that_keeps_coming_is_specialised_in_the_background(device):
    """Under enable(), where the C replay must hand the call back to Python from time to time."""
    call = partial(convolve, device, conv=torch.nn.functional.conv2d)
    with cold(period_ns=20_000_000) as chosen, pycudnn.torch.enable():
        keep_calling(call, lambda: SPECIALISED in chosen)
        assert chosen == [ANY_SIZE, SPECIALISED]
        call()
        with mock.patch.object(CALLS, "get", wraps=CALLS.get) as in_python:
            call()
        assert in_python.called == native.is_turned_off()


def an_unwritable_cache_does_not_stop_the_background(device):
    with cold(period_ns=0) as chosen:
        os.environ["PYCUDNN_CACHE_DIR"] = str(Path(__file__, "not a folder"))
        keep_calling(partial(convolve, device), lambda: SPECIALISED in chosen)
        assert chosen == [ANY_SIZE, SPECIALISED]


def a_failed_build_leaves_the_kernel_in_place(device):
    for fault in (mock.patch.object(builder, "_PROGRAM", "raise SystemExit(1)"), mock.patch("sys.executable", "/none")):
        with cold(period_ns=0) as chosen, fault, mock.patch.object(tiering._log, "warning") as warning:
            keep_calling(partial(convolve, device), lambda: warning.called)
            for _ in range(8):
                convolve(device)
            assert (chosen, warning.call_count, tiering._background._builder) == ([ANY_SIZE], 1, None)


def shapes_that_never_repeat_leave_nothing_behind(device):
    with cold(period_ns=0):
        for height in range(3, 20):
            convolve(device, (1, 4, height, 5))
        assert tiering._background._builder is None
        pycudnn.clear_caches()
        assert not tiering._background.unmet()


CHECKS = (
    one_kernel_serves_every_size,
    in_training_the_backward_kernel_compiles_beside_the_forward_one,
    with_cores_to_spare_the_strided_kernels_compile_too,
    the_forward_pass_does_not_wait_for_the_backward_kernel,
    a_library_stands_in_for_a_grouped_kernel_which_then_serves_every_size,
    a_grouped_layer_guesses_its_box_from_its_fourth_size_until_one_keeps_coming,
    a_guessed_box_joins_no_groups_that_are_to_stay_apart,
    another_call_of_a_problem_that_has_its_choice_gets_no_stand_in,
    a_pointwise_layer_has_a_stand_in_from_its_fourth_size_until_one_keeps_coming,
    only_the_first_size_of_a_layer_starts_a_thread,
    waiting_specialises_what_is_cached_and_the_disk_keeps_it,
    what_must_not_change_its_kernel_has_no_stand_in,
    a_shape_that_keeps_coming_is_specialised_in_the_background,
    an_unwritable_cache_does_not_stop_the_background,
    a_failed_build_leaves_the_kernel_in_place,
    shapes_that_never_repeat_leave_nothing_behind,
)
