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
from pycudnn._calls.binding import CALLS
from pycudnn._runtime.device import CompilingDevice
from pycudnn._runtime.gpu import gpu
from pycudnn._search import builder, demand, lookahead, ranking

ANY_SIZE, SPECIALISED = "any_size", "tiled"


@contextmanager
def cold(period_ns=10**14):
    """Empty caches. Yields the list of the kinds of kernel that are chosen."""
    chosen, announce = [], ranking._Search._announced

    def noting(*arguments, **keywords):
        choice = announce(*arguments, **keywords)
        chosen.append(choice.name.partition(":")[2].partition(",")[0])
        return choice

    pycudnn.clear_caches()
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, PYCUDNN_CACHE_DIR=folder),
        mock.patch.object(demand, "_PERIOD_NS", period_ns),
        mock.patch.object(demand, "_background", demand._Background()),
        mock.patch.object(ranking._Search, "_announced", noting),
    ):
        yield chosen
        demand._background.cancel()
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
        assert demand._background._builder is None


def in_training_the_backward_kernel_compiles_beside_the_forward_one(device):
    x, w = whole_numbers(device, 2, 8, 9, 10), whole_numbers(device, 8, 1, 3, 3).requires_grad_()
    for is_training in (False, True):
        with (
            cold(),
            pycudnn.torch.enable(),
            mock.patch.object(CompilingDevice, "_load", autospec=True, side_effect=CompilingDevice._load) as ahead,
            mock.patch.object(gpu(0), "_load", wraps=gpu(0)._load) as load,
        ):
            y = torch.nn.functional.conv2d(x.requires_grad_(is_training), w, groups=8)
            load.reset_mock()
            torch.autograd.grad(y, (x, w)[not is_training :], y)
        compiled, needed = ({each.args[-1] for each in calls.call_args_list} for calls in (ahead, load))
        assert compiled == (needed if is_training else set())


def the_backward_pass_waits_for_its_kernel_but_the_forward_pass_does_not(device):
    x, w = (whole_numbers(device, *shape).requires_grad_() for shape in ((2, 8, 9, 10), (8, 1, 3, 3)))
    go_on, order, compile_only, load = threading.Event(), [], CompilingDevice._load, gpu(0)._load

    def held_back(compiler, source):
        go_on.wait(60)
        kernel = compile_only(compiler, source)
        order.append("compiled")
        return kernel

    with cold(), pycudnn.torch.enable(), mock.patch.object(CompilingDevice, "_load", held_back):
        y = torch.nn.functional.conv2d(x, w, groups=8)
        assert order == []
        threading.Timer(0.2, go_on.set).start()
        with mock.patch.object(gpu(0), "_load", lambda source: order.append("loaded") or load(source)):
            torch.autograd.grad(y, (x, w), y)
    assert order == ["compiled", "compiled", "loaded", "loaded"]  # The kernel and its fold.


def only_the_first_size_of_a_layer_starts_a_thread(device):
    w, threads = whole_numbers(device, 8, 1, 3, 3), []
    with cold(), pycudnn.torch.enable(), mock.patch.object(lookahead, "compiling_backward") as looking_ahead:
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
        with mock.patch.object(CALLS, "get", side_effect=AssertionError("it stays in C")):
            call()


def an_unwritable_cache_does_not_stop_the_background(device):
    with cold(period_ns=0) as chosen:
        os.environ["PYCUDNN_CACHE_DIR"] = str(Path(__file__, "not a folder"))
        keep_calling(partial(convolve, device), lambda: SPECIALISED in chosen)
        assert chosen == [ANY_SIZE, SPECIALISED]


def a_failed_build_leaves_the_kernel_in_place(device):
    for fault in (mock.patch.object(builder, "_PROGRAM", "raise SystemExit(1)"), mock.patch("sys.executable", "/none")):
        with cold(period_ns=0) as chosen, fault, mock.patch.object(demand._log, "warning") as warning:
            keep_calling(partial(convolve, device), lambda: warning.called)
            for _ in range(8):
                convolve(device)
            assert (chosen, warning.call_count, demand._background._builder) == ([ANY_SIZE], 1, None)


def shapes_that_never_repeat_leave_nothing_behind(device):
    with cold(period_ns=0):
        for height in range(3, 20):
            convolve(device, (1, 4, height, 5))
        assert demand._background._builder is None
        pycudnn.clear_caches()
        assert not demand._background.unmet()


def a_sequence_at_a_new_length_is_not_searched_again(device):
    """Lengths and batches of one power of two share a call. A stride or a vector makes one for each remainder."""
    for stride, channels_last, searches in ((1, False, 1 + 3), (2, True, 2 + 2)):
        w, bias = whole_numbers(device, 6, 1, 4), whole_numbers(device, 6)
        geometry = {"stride": stride, "padding": 2, "groups": 6}
        with cold() as chosen:
            for batch, length in ((2, 70), (3, 71), (2, 120), (3, 90), (2, 66), (3, 65)):
                x = whole_numbers(device, batch, length, 6).mT
                x = x if channels_last else x.contiguous()
                y = pycudnn.conv(x, w, bias, **geometry)
                results = y, *pycudnn.conv_backward(y, x, w, (True, True, True), **geometry)
                leaves = [each.cpu().double().requires_grad_() for each in (x, w, bias)]
                exact = torch.nn.functional.conv1d(*leaves, **geometry)
                expected = exact, *torch.autograd.grad(exact, leaves, exact)
                assert all(map(torch.equal, (each.cpu().double() for each in results), expected))
            assert chosen == [ANY_SIZE] * searches


CHECKS = (
    one_kernel_serves_every_size,
    in_training_the_backward_kernel_compiles_beside_the_forward_one,
    the_backward_pass_waits_for_its_kernel_but_the_forward_pass_does_not,
    only_the_first_size_of_a_layer_starts_a_thread,
    waiting_specialises_what_is_cached_and_the_disk_keeps_it,
    what_must_not_change_its_kernel_has_no_stand_in,
    a_shape_that_keeps_coming_is_specialised_in_the_background,
    an_unwritable_cache_does_not_stop_the_background,
    a_failed_build_leaves_the_kernel_in_place,
    shapes_that_never_repeat_leave_nothing_behind,
    a_sequence_at_a_new_length_is_not_searched_again,
)
