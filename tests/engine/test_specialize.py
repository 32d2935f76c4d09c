"""`Options.specialize`, and when slices are read in place."""

from unittest import mock

import pytest

import pycudnn
from pycudnn._engine.calls import call
from pycudnn._engine.calls.binding import CALLS
from pycudnn._gpu.gpu import gpu

pytest.importorskip("torch")

from tests.support import new_lengths, sliced_calls
from tests.support.specializing import ANY_SIZE, CHECKS, SPECIALISED, cold, convolve
from tests.support.torch_on_host import on_the_host_device


def _on_the_host(check):
    with on_the_host_device():
        check("cpu")


@pytest.mark.parametrize("check", CHECKS + new_lengths.CHECKS + new_lengths.C_CHECKS + sliced_calls.CHECKS)
def test_specialize(sanitized, check):
    sanitized(_on_the_host, check)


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
