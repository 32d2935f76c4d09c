"""`Options.specialize`: which kernel a call gets, and when that changes."""

from functools import partial
from unittest import mock

import pytest

torch = pytest.importorskip("torch")

import pycudnn
import pycudnn.torch
from pycudnn import Options
from pycudnn._conv.families.grouped import choice as grouped_choice
from pycudnn._engine import tiering
from pycudnn._engine.calls import call
from pycudnn._engine.calls.binding import CALLS
from pycudnn._gpu import native
from pycudnn._gpu.gpu import gpu
from tests.support.frontend import serving
from tests.support.specializing import ANY_SIZE, SPECIALISED, cold, convolve, keep_calling, whole_numbers
from tests.support.torch_on_host import on_the_host_device


@pytest.mark.quick
def test_one_kernel_serves_every_size(device):
    with cold() as chosen, mock.patch.object(gpu(0), "_load", wraps=gpu(0)._load) as load:
        for x_shape in ((2, 8, 9, 10), (1, 5, 33, 4), (7, 24, 2, 61), (3, 130, 14, 14)):
            convolve(device, x_shape)
        assert (chosen, len({each.args[-1] for each in load.call_args_list})) == ([ANY_SIZE] * 4, 1)


def convolve_narrow(device, side, **keywords):
    x, w = (whole_numbers(device, *shape).bfloat16() for shape in ((2, 16, side, 10), (16, 8, 3, 3)))
    expected = torch.nn.functional.conv2d(x.cpu().double(), w.cpu().double(), groups=2).bfloat16()
    assert torch.equal(pycudnn.conv(x, w, groups=2, **keywords).cpu(), expected)


def test_a_grouped_layer_guesses_its_box_from_its_fourth_size_until_one_keeps_coming(device):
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


def test_a_guessed_box_joins_no_groups_that_are_to_stay_apart(device):
    x, w = (whole_numbers(device, *shape).bfloat16() for shape in ((1, 8, 12, 9), (8, 4, 3, 3)))
    x[0, 0, 0, 0] = torch.nan
    with cold():
        for allow_banded in (True, False):
            pycudnn.conv(x, w, groups=2, options=Options(specialize="now", allow_banded=allow_banded))
        for rows in range(3, 9):
            y = pycudnn.conv(x[:, :, :rows].contiguous(), w, groups=2, options=Options(allow_banded=False))
            assert y.isnan().sum() == 4
        assert len(tiering.pending_upgrades()) == 3


def test_another_call_of_a_problem_that_has_its_choice_gets_no_fallback(device):
    """Under capture it could not be given one."""
    x, w = whole_numbers(device, 2, 4, 3, 5), whole_numbers(device, 6, 4, 1, 1)
    with cold() as chosen:
        y = pycudnn.conv(x, w)
        for keywords in ({"out": y}, {"stride": (1, 1)}, {"padding": (0, 0)}, {"dilation": (1, 1)}):
            pycudnn.conv(x, w, **keywords)
        assert (len(CALLS), len(chosen)) == (5, 1)


def test_a_pointwise_layer_has_a_fallback_from_its_fourth_size_until_one_keeps_coming(device):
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


def test_waiting_specialises_what_is_cached_and_the_disk_keeps_it(device):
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


def test_what_must_not_change_its_kernel_has_no_fallback(device):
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


def test_a_shape_that_keeps_coming_is_specialised(device):
    """Under enable(), where the C replay must hand the call back to Python from time to time."""
    call = partial(convolve, device, conv=torch.nn.functional.conv2d)
    with cold(period_ns=20_000_000) as chosen, pycudnn.torch.enable():
        keep_calling(call, lambda: SPECIALISED in chosen)
        assert chosen == [ANY_SIZE, SPECIALISED]
        call()
        with mock.patch.object(CALLS, "get", wraps=CALLS.get) as in_python:
            call()
        assert in_python.called == native.is_turned_off()


def test_specialize_takes_three_values():
    with pytest.raises(ValueError, match="specialize='later'"):
        pycudnn.Options(specialize="later")


def _capture_after_eviction():
    def captured(side):
        with mock.patch.object(gpu(0), "is_capturing", bool), mock.patch.object(call, "hold_with_graph"):
            convolve("cpu", (2, 8, side, 10), stream=7)

    with on_the_host_device(), cold() as chosen, mock.patch.object(CALLS, "limit", 2):
        convolve("cpu")
        with pytest.raises(pycudnn.CaptureError):
            captured(5)
        for side in (6, 7):
            convolve("cpu", (2, 8, side, 10))
        captured(9)
        assert chosen == [ANY_SIZE] * 3 + [SPECIALISED]


def test_a_capture_refuses_a_new_call_but_binds_one_that_was_evicted(sanitized):
    sanitized(_capture_after_eviction)


@pytest.mark.gpu
@pytest.mark.quick_when(route="enable", x_shape=((4, 16, 100),))
@pytest.mark.parametrize("route", ["function", "enable"])
@pytest.mark.parametrize("x_shape", [(4, 16, 12, 13), (4, 16, 100)])
def test_a_capture_takes_the_specialised_kernel(torch, route, x_shape):
    x, w = whole_numbers("cuda", *x_shape), whole_numbers("cuda", 16, 1, *[3] * len(x_shape[2:]))
    conv = pycudnn.conv if route == "function" else getattr(torch.nn.functional, f"conv{x.ndim - 2}d")
    with serving("cuda"), cold() as chosen, pycudnn.torch.enable():
        expected = conv(x, w, groups=16)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            captured = conv(x, w, groups=16)
        assert chosen == [ANY_SIZE, SPECIALISED]
    graph.replay()
    assert torch.equal(captured, expected)


@pytest.mark.gpu
@pytest.mark.quick
def test_cublas_is_the_fallback_of_a_pointwise_layer_of_many_sizes_until_one_keeps_coming(torch):
    w = whole_numbers("cuda", 24, 16, 1, 1)

    def convolve_at(side):
        x = whole_numbers("cuda", 2, 16, side, 8)
        expected = pycudnn.reference.conv(x.cpu().numpy(), w.cpu().numpy())
        assert (torch.nn.functional.conv2d(x, w).cpu().numpy() == expected).all()
        return x

    with serving("cuda"), cold(period_ns=20_000_000) as chosen, pycudnn.torch.enable():
        *_, x = map(convolve_at, range(4, 9))
        assert chosen == ["graph"] * 3 + ["matmul"] * 2
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            captured = torch.nn.functional.conv2d(x, w)
        graph.replay()
        assert torch.equal(captured, torch.nn.functional.conv2d(x, w))
        assert chosen[5:] == ["graph"]
        keep_calling(lambda: convolve_at(7), lambda: len(chosen) > 6)
        assert chosen[6:] == ["graph"]
        assert not any(call.upgrade for _, call in CALLS.items())
