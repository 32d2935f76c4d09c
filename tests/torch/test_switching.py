"""Turning `enable()` on and off: for some problems, and beside other threads."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

torch = pytest.importorskip("torch")

from torch.nn import functional

import pycudnn.torch
from tests.support.frontend import counting, output_and_gradients, randn, small_batch, small_model


def is_registered():
    return any(torch._C._dispatch_has_kernel_for_dispatch_key("aten::convolution", key) for key in ("CPU", "CUDA"))


@pytest.mark.quick
def test_only_is_asked_once_for_a_problem_and_the_rest_is_torchs(device):
    model, x, asked = small_model(device), small_batch(device), []
    expected = output_and_gradients(model, model, x)

    def only(problem):
        asked.append(problem)
        return problem.groups > 1

    for _ in range(3):
        with pycudnn.torch.enable(only=only), counting() as counts:
            torch.testing.assert_close(output_and_gradients(model, model, x), expected)
        assert counts == {"pycudnn": 2, "torch": 2}
        pycudnn.clear_caches()
    assert [(each.groups, each.direction) for each in asked] == [
        (1, "forward"),
        (8, "forward"),
        (8, "backward"),
        (1, "backward"),
    ]
    with pycudnn.torch.enable(), counting() as counts:
        model(x)
    assert counts == {"pycudnn": 2, "torch": 0}


def test_what_only_declines_is_torchs_bit_for_bit_every_time(device):
    x, w, bias, dy = randn(device, (2, 4, 7, 6), (4, 3, 3, 2), (6,), (2, 6, 14, 8))

    def results():
        y = functional.conv_transpose2d(x, w, bias, (2, 1), (1, 0), (1, 0), 2, (1, 2))
        return y, *torch.autograd.grad(y, (x, w, bias), dy)

    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        expected = results()
        with pycudnn.torch.enable(only=lambda problem: False), counting() as counts:
            torch.testing.assert_close([results(), results()], [expected] * 2, rtol=0, atol=0)
    assert counts == {"pycudnn": 0, "torch": 4}


@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize("kind", [pycudnn.ArgumentError, ZeroDivisionError])
def test_an_error_in_only_reaches_the_caller(device, kind, direction):
    def only(problem):
        if problem.direction == direction:
            raise kind("only failed")
        return True

    with pycudnn.torch.enable(only=only), pytest.raises(kind, match="only failed"):
        small_model(device)(small_batch(device)).sum().backward()


def test_only_must_be_callable(device):
    with pytest.raises(pycudnn.ArgumentTypeError, match="only='depthwise' must be a function"):
        pycudnn.torch.enable(only="depthwise")
    assert not is_registered()


def test_disabling_within_a_kernel_is_safe(device):
    model, x = small_model(device), small_batch(device)
    expected = model(x)
    pycudnn.torch.enable(only=lambda problem: pycudnn.torch.disable() is None)
    torch.testing.assert_close(model(x), expected)


def test_switching_beside_training_threads(device):
    model, x, stop = small_model(device), small_batch(device), threading.Event()
    expected = output_and_gradients(model, model, x)
    with pycudnn.torch.enable():
        output_and_gradients(model, model, x)

    def train():
        while not stop.is_set():
            torch.testing.assert_close(output_and_gradients(model, model, x), expected)

    interval = sys.getswitchinterval()
    with ThreadPoolExecutor(3) as pool, counting() as counts:
        threads = [pool.submit(train) for _ in range(3)]
        try:
            sys.setswitchinterval(1e-4)
            for index in range(10_000):
                pycudnn.torch.disable() if index % 2 else pycudnn.torch.enable()
                stop.wait(1e-4)
        finally:
            stop.set()
            sys.setswitchinterval(interval)
        for thread in threads:
            thread.result()
    assert counts["pycudnn"] > 0
    # Whether or not the kernels could be removed, they are out of the way.
    with counting() as counts:
        torch.testing.assert_close(output_and_gradients(model, model, x), expected)
    assert counts == {"pycudnn": 0, "torch": 0}
