"""When a call reads a slice in place, and when it copies."""

import warnings
from functools import partial
from unittest import mock

import pytest

torch = pytest.importorskip("torch")

from torch.nn.functional import conv1d, conv2d

import pycudnn.torch
from pycudnn import Options
from pycudnn._engine.calls.binding import CALLS
from pycudnn._gpu.gpu import gpu
from tests.support.specializing import ANY_SIZE, SPECIALISED, cold, keep_calling, whole_numbers


def copies():
    """How many launches of the cached calls repack something."""
    launches = (launch for _, call in CALLS.items() for launch in call.replay.launches)
    return sum(str(launch).startswith(("copy", "transpose")) for launch in launches)


def convolve(x, taps=3, conv=pycudnn.conv, **keywords):
    w = whole_numbers(x.device, x.shape[1], 1, *[taps] * (x.ndim - 2)).to(x.dtype)
    exact = pycudnn.reference.conv(x.double().cpu().numpy(), w.double().cpu().numpy(), padding=1, groups=len(w))
    assert torch.equal(conv(x, w, padding=1, groups=len(w), **keywords).cpu(), torch.tensor(exact).to(x.dtype))


def channel_slice(device):
    return whole_numbers(device, 2, 16, 9, 10)[:, 4:12]


@pytest.mark.quick
def test_a_slice_is_copied_until_it_keeps_coming(device):
    """Under enable()."""
    call = partial(convolve, channel_slice(device), conv=conv2d)
    with cold(period_ns=20_000_000) as chosen, pycudnn.torch.enable():
        call()
        assert (chosen, copies()) == ([ANY_SIZE], 1)
        keep_calling(call, lambda: not copies())
        assert chosen == [ANY_SIZE, SPECIALISED]
        pycudnn.clear_caches()
        call()
        assert (chosen[2:], copies()) == ([SPECIALISED], 0)


def test_the_first_slice_of_a_specialised_shape_waits_for_no_sliced_kernel(device):
    x = channel_slice(device)
    with cold() as chosen:
        convolve(x.contiguous(), options=Options(specialize="now"))
        convolve(x)
        assert (copies(), set(chosen)) == (1, {SPECIALISED})
        pycudnn.wait_for_builds()
        convolve(x)
        assert copies() == 0


def test_what_is_reported_as_a_copy_does_not_depend_on_timing(device):
    x = channel_slice(device)
    with cold(), warnings.catch_warnings(action="error"):
        for policy in ("warn", "error"):
            convolve(x, options=Options(copy=policy))
        assert copies() == 0


def test_some_calls_still_copy(device):
    x = channel_slice(device)
    with cold():
        for operand, options in [
            (x[..., ::2], {}),
            (x[..., :1], {}),
            (x, {"specialize": "never"}),
            (x, {"verify": True}),
            (x, {"algorithm": "depthwise:general"}),
        ]:
            with pytest.raises(ValueError, match="a copy is needed: x has"):
                convolve(operand, options=Options(copy="error", **options))
        convolve(x, options=Options(algorithm="depthwise:general"))
        assert copies() == 1


def test_a_large_filter_copies_a_slice_that_is_misaligned(device):
    wide = whole_numbers(device, 1, 4, 16, 24).bfloat16()
    problem = pycudnn.Problem((1, 4, 16, 16), (4, 1, 7, 7), dtype="bfloat16", padding=1, groups=4)
    with cold():
        ranked = pycudnn.search(problem, Options(algorithm="depthwise"), device=0)
        name = next(each.name for each in ranked if "banded" in each.name)
        for begin, count in ((8, 0), (1, 1)):
            convolve(wide[..., begin : begin + 16], taps=7, options=Options(algorithm=name))
            assert copies() == count


def test_sequences_of_any_length_share_a_sliced_kernel(device):
    with cold(), mock.patch.object(gpu(0), "_load", wraps=gpu(0)._load) as load:
        for batch, length in ((2, 201), (3, 255), (2, 303)):
            sequences = whole_numbers(device, batch, 13, length + 2)
            convolve(sequences[:, 4:10, 1:-1], options=Options(specialize="now"))
        assert (load.call_count, copies()) == (2, 0)


def test_the_gradient_of_a_concatenation_is_read_in_place(device):
    """x is expanded, and so has a stride of 0."""
    for conv, sizes in ((conv1d, (40,)), (conv2d, (6, 8))):
        shapes = (1, 8, *sizes), (8, 1, *[3] * len(sizes)), (8,), (3, 16, *sizes)
        *given, dy = (whole_numbers(device, *shape) for shape in shapes)

        def gradients(x, w, bias, dy, conv=conv):
            leaves = [each.requires_grad_() for each in (x, w, bias)]
            expanded = x.expand(3, *x.shape[1:])
            y = torch.cat([expanded, conv(expanded, w, bias, padding=1, groups=8)], 1)
            return [each.cpu().double() for each in torch.autograd.grad(y, leaves, dy)]

        expected = gradients(*(each.cpu().double() for each in (*given, dy)))
        with cold(), pycudnn.torch.enable(Options(copy="error")):
            assert all(map(torch.equal, gradients(*given, dy), expected))
            assert (len(CALLS), copies()) == (2, 0)
