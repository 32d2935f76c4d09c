"""A sequence at a new length reuses an earlier call, in Python and in C."""

import random
from contextlib import contextmanager, suppress
from itertools import cycle
from unittest import mock

import pytest

torch = pytest.importorskip("torch")

import pycudnn.torch
from pycudnn import Options
from pycudnn._conv import resizing
from pycudnn._gpu import native
from pycudnn.torch._conv import kernels
from tests.support.specializing import ANY_SIZE, SPECIALISED, cold, keep_calling, whole_numbers

conv1d = torch.nn.functional.conv1d
counts_calls_in_python = pytest.mark.skipif(native.is_turned_off(), reason="needs the C library")


@contextmanager
def enabled(options=None):
    """Yields a mock that counts the calls which reach Python."""
    with pycudnn.torch.enable(options), mock.patch.object(kernels, "_run", wraps=kernels._run) as in_python:
        yield in_python


def check_step(x, w, bias, **geometry):
    """Forward and backward, against the float64 reference."""
    leaves = [each.detach().requires_grad_() for each in (x, w, bias)]
    y = conv1d(*leaves, **geometry)
    dy = whole_numbers(x.device, *y.shape)
    results = y, *torch.autograd.grad(y, leaves, dy)
    x, w, bias, dy = (each.cpu().double().numpy() for each in (x, w, bias, dy))
    expected = pycudnn.conv(x, w, bias, **geometry), *pycudnn.conv_backward(dy, x, w, (True, True, True), **geometry)
    for result, exact in zip(results, expected, strict=True):
        assert result.is_contiguous()
        assert torch.equal(result.detach().cpu().double(), torch.from_numpy(exact)), (x.shape, geometry)


def test_a_sequence_at_a_new_length_is_not_searched_again(device):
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


def test_every_short_length_is_right(device):
    """The first layer's bias gradient has a kernel of its own, which reads vectors."""
    for filters, taps, geometry in ((4, 4, {"padding": 3}), (8, 7, {}), (4, 3, {"stride": 3, "dilation": 2})):
        w, bias = whole_numbers(device, filters, 1, taps), whole_numbers(device, filters)
        with cold(), enabled():
            for length in random.Random(taps).sample(range(7, 70), 63):
                check_step(whole_numbers(device, 2 + length % 2, 4, length), w, bias, groups=4, **geometry)


def test_long_sequences_are_right_whatever_their_boxes(device):
    w, bias, rng = whole_numbers(device, 2, 1, 4), whole_numbers(device, 2), random.Random(0)
    for options in (None, Options(specialize="now")):
        with cold(), enabled(options):
            for _ in range(10):
                x = whole_numbers(device, rng.randrange(2, 4), 2, rng.randrange(4096, 8192))
                check_step(x, w, bias, padding=1, groups=2)


@counts_calls_in_python
@pytest.mark.quick
def test_new_lengths_and_batches_stay_in_c(device):
    w, bias = whole_numbers(device, 4, 1, 3), whole_numbers(device, 4)
    with cold(), enabled() as in_python:
        for batch, length in ((5, 100), (4, 64), (7, 127), (6, 65), (4, 99)):
            check_step(whole_numbers(device, batch, 4, length), w, bias, padding=1, groups=4)
        assert in_python.call_count == 2


@counts_calls_in_python
def test_what_a_span_does_not_cover_goes_to_python(device):
    w, memory = whole_numbers(device, 4, 1, 3), whole_numbers(device, 8 * 4 * 128)
    sizes = [(3, 4, 100), (8, 4, 100), (4, 4, 63), (4, 4, 128)]
    strides = [(440, 110, 1), (440, 100, 1), (0, 100, 1), (400, 1, 4), (400, 100, 0), (400, 99, 1)]
    others = [whole_numbers(device, *each) for each in sizes] + [memory.as_strided((4, 4, 100), s) for s in strides]
    with cold(), enabled() as in_python:
        conv1d(whole_numbers(device, 5, 4, 90), w, padding=1, groups=4)
        for count, x in enumerate([*others, memory[1:1601].view(4, 4, 100)], 2):
            expected = pycudnn.reference.conv(x.cpu().numpy(), w.cpu().numpy(), padding=1, groups=4)
            assert (conv1d(x, w, padding=1, groups=4).cpu().numpy() == expected).all()
            assert in_python.call_count == count, x.stride()


@counts_calls_in_python
def test_a_span_ends_where_the_arrays_get_too_large(device):
    w, bias = whole_numbers(device, 4, 1, 3), whole_numbers(device, 4)
    with cold(), enabled() as in_python, mock.patch.object(resizing, "_MOST_ELEMENTS", 7 * 4 * 110):
        for length, count in ((105, 2), (109, 2), (110, 4), (111, 6), (111, 6)):
            check_step(whole_numbers(device, 4, 4, length), w, bias, padding=1, groups=4)
            assert in_python.call_count == count, length


@counts_calls_in_python
def test_a_gradient_of_the_wrong_shape_is_left_to_torch(device):
    x, w, room = whole_numbers(device, 5, 4, 100), whole_numbers(device, 4, 1, 3), whole_numbers(device, 4096)

    def backward(batch, length):
        dy = room[: batch * 4 * length].view(batch, 4, length)
        torch.ops.aten.convolution_backward(dy, x, w, None, [1], [1], [1], False, [0], 4, [True, True, False])

    with cold(), enabled() as in_python:
        backward(5, 100)
        left_before = pycudnn.torch.stats()["torch"]
        for count, sizes in enumerate(((5, 99), (5, 101), (4, 100), (5, 0)), 1):
            # On a GPU, torch's own kernel may raise nothing, and read past the end of dy.
            with pytest.raises(RuntimeError) if x.is_cpu else suppress(RuntimeError):
                backward(*sizes)
            assert pycudnn.torch.stats()["torch"] == left_before + count
            assert in_python.call_count == 1 + count


@counts_calls_in_python
def test_lengths_that_never_repeat_are_specialised_together(device):
    w, lengths = whole_numbers(device, 4, 1, 3), cycle(range(4096, 8192))

    def call():
        conv1d(whole_numbers(device, 1, 4, next(lengths)), w, padding=1, groups=4)

    with cold(period_ns=20_000_000) as chosen, enabled() as in_python:
        keep_calling(call, lambda: SPECIALISED in chosen)
        assert chosen == [ANY_SIZE, SPECIALISED]
        in_python.reset_mock()
        call(), call()
        assert not in_python.called
