"""override.c as torch's kernel, under AddressSanitizer. CPU tensors pass for those of a GPU, which the host plays."""

import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from unittest import mock

import pytest

torch = pytest.importorskip("torch")

import pycudnn.torch
from pycudnn import Options
from pycudnn.torch._causal import interface
from pycudnn.torch._conv import kernels
from pycudnn.torch._override import Operator, entries
from tests.support.causal_in_torch import alone
from tests.support.frontend import counting, output_and_gradients, randn
from tests.support.frontend import small_batch as batch
from tests.support.frontend import small_model as model
from tests.support.host_device import host_device
from tests.support.torch_on_host import on_the_host_device

conv2d = torch.nn.functional.conv2d


def _check_repeats():
    net, x = model("cpu"), batch("cpu").requires_grad_()
    with on_the_host_device() as in_python:
        expected = output_and_gradients(net, net, x)
        runs = []
        for _ in range(3):
            with pycudnn.torch.enable(), counting() as counts:
                runs.append(output_and_gradients(net, net, x))
            assert (counts, in_python.call_count) == ({"pycudnn": 4, "torch": 0}, 4)
    torch.testing.assert_close(runs[0], expected)
    torch.testing.assert_close(runs[1:], runs[:1] * 2, rtol=0, atol=0)


def test_a_repeated_call_stays_in_c_and_gives_the_same_bits(sanitized):
    sanitized(_check_repeats)


def _check_keys():
    memory, w, bias = torch.randn(2 * 4 * 36 + 1), torch.randn(4, 1, 3, 3), torch.randn(4)
    x = memory[:-1].view(2, 4, 6, 6)
    calls = [
        lambda: conv2d(x, w, groups=4),
        lambda: conv2d(x, w, bias, groups=4),
        lambda: conv2d(x, w, padding=(0, 1), groups=4),
        lambda: conv2d(x, w, stride=(1, 2), groups=4),
        lambda: conv2d(x, w, dilation=(1, 2), groups=4),
        lambda: conv2d(x.transpose(2, 3), w, groups=4),
        lambda: conv2d(memory[1:].view_as(x), w, groups=4),
        lambda: conv2d(x.double(), w.double(), groups=4),
        lambda: torch.nn.functional.conv_transpose2d(x, w, groups=4),
    ]
    with on_the_host_device() as in_python:
        expected = [call() for call in calls]
        pycudnn.torch.enable()
        for _ in range(2):
            torch.testing.assert_close([call() for call in calls], expected)
            assert in_python.call_count == len(calls)
        for flag, value in (("deterministic", True), ("allow_tf32", True), ("enabled", False)):
            in_python.reset_mock()
            with torch.backends.cudnn.flags(**{"enabled": True, "allow_tf32": False, flag: value}):
                torch.testing.assert_close([calls[0](), calls[0]()], expected[:1] * 2)
            assert in_python.call_count == 1, flag


def test_whatever_can_change_the_program_is_in_the_key(sanitized):
    sanitized(_check_keys)


def _check_python_still_sees():
    x, w, sizes = torch.randn(2, 4, 6, 12)[..., ::2], torch.randn(4, 1, 3, 3), []

    def allocator(nbytes, device, stream):
        sizes.append(nbytes)
        return host_device().allocate(nbytes, stream)

    with on_the_host_device():
        for options in (Options(), Options(allocator=allocator)):
            with pycudnn.torch.enable(options):
                conv2d(x, w, groups=4), conv2d(x, w, groups=4)
        with pycudnn.torch.enable(Options(copy="warn")), pytest.warns(pycudnn.CopyWarning) as caught:
            conv2d(x, w, groups=4), conv2d(x, w, groups=4)
    assert (len(sizes), len(caught)) == (2, 2)


def test_an_allocator_and_a_copy_warning_serve_every_call(sanitized):
    sanitized(_check_python_still_sees)


def _check_eviction():
    w, inputs = torch.randn(4, 1, 3), [torch.randn(2, 4, 3 << power) for power in range(6)]
    stop = threading.Event()

    def convolve():
        while not stop.is_set():
            torch.testing.assert_close([torch.conv1d(x, w, groups=4) for x in inputs], expected)

    with on_the_host_device(), mock.patch.object(entries._entries, "limit", 4), ThreadPoolExecutor(3) as pool:
        expected = [torch.conv1d(x, w, groups=4) for x in inputs]
        pycudnn.torch.enable()
        threads = [pool.submit(convolve) for _ in range(3)]
        while pycudnn.torch.stats()["pycudnn"] < 600 and not any(thread.done() for thread in threads):
            stop.wait(0.02)
            assert len(entries._entries) <= 5
            kernels._FORWARD._calls.clear()
        stop.set()
        for thread in threads:
            thread.result()


def test_entries_are_bounded_and_may_go_while_other_threads_run_them(sanitized):
    sanitized(_check_eviction)


def _check_hot_entry():
    w, hot = torch.randn(4, 1, 1, 3), torch.randn(2, 4, 2, 39)
    with on_the_host_device() as in_python, mock.patch.object(entries._entries, "limit", 4), pycudnn.torch.enable():
        for width in range(40, 50):
            conv2d(hot, w, groups=4), conv2d(torch.randn(2, 4, 2, width), w, groups=4)
    assert in_python.call_count == 11


def test_shapes_that_come_once_do_not_push_out_one_that_keeps_coming(sanitized):
    sanitized(_check_hot_entry)


def calls_in_python():
    """Returns a patch whose mock counts the calls of any operator that reach Python."""
    return mock.patch.object(Operator, "run", autospec=True, side_effect=Operator.run)


def _check_functions():
    x, w, bias = leaves = randn("cpu", (2, 4, 6, 6), (4, 1, 3, 3), (4,))

    def penalty(function):
        y = function(x, w, bias, padding=1, groups=4)
        (dx,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
        return torch.autograd.grad(dx.square().sum(), leaves)

    expected = penalty(conv2d)
    with on_the_host_device():
        for context in (nullcontext, pycudnn.torch.enable):
            with context():
                penalty(pycudnn.torch.conv2d)
                with calls_in_python() as in_python, counting() as counts:
                    torch.testing.assert_close(penalty(pycudnn.torch.conv2d), expected)
            assert (counts, in_python.call_count) == ({"pycudnn": 5, "torch": 0}, 0)
        with pycudnn.torch.enable(only=lambda _: False), calls_in_python() as in_python, counting() as counts:
            results = [pycudnn.torch.conv2d(x, w, groups=4) for _ in range(3)]
        assert (counts, in_python.call_count) == ({"pycudnn": 0, "torch": 3}, 1)
        torch.testing.assert_close(results, [conv2d(x, w, groups=4)] * 3, rtol=0, atol=0)


def test_the_functions_repeat_in_c_and_are_counted_once(sanitized):
    sanitized(_check_functions)


def _check_decoding():
    x, weight, bias = (each.detach() for each in randn("cpu", (2, 6, 5), (6, 4), (6,)))
    tokens, (expected, last) = x.movedim(2, 0).contiguous(), alone(x, weight, bias)
    with torch.inference_mode():
        without_a_version = x.new_zeros(2, 6, 3)
    with on_the_host_device(), calls_in_python() as in_python:
        for state in (versioned := x.new_zeros(2, 6, 3), without_a_version):
            steps = [pycudnn.torch.causal_conv1d_update(each, state, weight, bias, "silu") for each in tokens]
            torch.testing.assert_close((torch.stack(steps, 2), state), (expected, last))
        assert (in_python.call_count, versioned._version) == (1, len(tokens))

        # These have the forms of the calls above.
        lazy_copy = versioned._lazy_clone()
        pycudnn.torch.causal_conv1d_update(tokens[0], lazy_copy, weight, bias, "silu")
        with pytest.raises(pycudnn.ArgumentError, match="conv_state overlaps x"):
            pycudnn.torch.causal_conv1d_update(versioned.flatten()[24:].view(2, 6), versioned, weight, bias, "silu")
        assert (torch.equal(versioned, last), torch.equal(lazy_copy[..., -1], tokens[0])) == (True, True)
        negated = pycudnn.torch.causal_conv1d_update((-tokens[0])._neg_view(), 0 * last, weight, bias, "silu")
        torch.testing.assert_close(negated, expected[..., 0])


def test_c_guards_the_state_of_a_decode_step_as_python_does(sanitized):
    sanitized(_check_decoding)


def _check_causal_passes():
    x, *_ = leaves = randn("cpu", (2, 6, 9), (6, 4), (6,))
    expected, _ = alone(*leaves)
    expected = expected, *torch.autograd.grad(expected, leaves, x)
    with on_the_host_device(), calls_in_python() as in_python:
        for _ in range(2):
            y = pycudnn.torch.causal_conv1d_fn(*leaves, activation="silu")
            torch.testing.assert_close((y, *torch.autograd.grad(y, leaves, x)), expected)
            y = interface.causal_conv1d_fwd_function(*leaves, None, None, None, True)
            gradients = interface.causal_conv1d_bwd_function(*leaves, x, None, None, None, None, False, True)
            torch.testing.assert_close((y, *gradients[:3]), expected)
            assert in_python.call_count == 4


def test_the_causal_passes_repeat_in_c(sanitized):
    sanitized(_check_causal_passes)


def _check_fork():
    x, w, stop = torch.randn(2, 4, 6, 6), torch.randn(4, 1, 3, 3), threading.Event()

    def convolve():
        while not stop.is_set():
            conv2d(x, w, groups=4)

    with on_the_host_device(), pycudnn.torch.enable(), ThreadPoolExecutor(1) as pool:
        conv2d(x, w, groups=4)
        thread = pool.submit(convolve)
        try:
            for _ in range(3):
                child = multiprocessing.get_context("fork").Process(target=entries._entries.clear, daemon=True)
                child.start(), child.join(20), child.kill()
                assert child.exitcode == 0
        finally:
            stop.set()
        thread.result()


def test_a_forked_child_frees_entries_that_another_thread_was_using(sanitized):
    sanitized(_check_fork)
