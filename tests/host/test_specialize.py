"""`Options.specialize`, and when slices are read in place."""

import pytest

import pycudnn

pytest.importorskip("torch")

from tests.support import new_lengths, sliced_calls
from tests.support.specializing import CHECKS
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
