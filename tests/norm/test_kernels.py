"""The norms' kernels: run on the host under AddressSanitizer, and compiled by NVRTC."""

import pytest

from pycudnn import Options
from pycudnn._engine.search import choose
from pycudnn._gpu.device import described_h100
from pycudnn._norm.operation import Norm
from tests.support import norms
from tests.support.host_device import host_device
from tests.support.norms import norm_problem, random_norm


def _on_the_host(check, *arguments):
    check(*arguments, host_device())


@pytest.mark.seeds(32)
def test_random_norms_are_right(sanitized, seed):
    sanitized(_on_the_host, norms.check_norm, random_norm(seed), seed)


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("groups", [None, 4])
@pytest.mark.parametrize("channels_last", [False, True])
def test_a_nan_stays_in_its_set(sanitized, channels_last, groups, backward):
    problem = norm_problem((4, 12, 7, 7), backward=backward, channels_last=channels_last, groups=groups)
    sanitized(_on_the_host, norms.check_non_finite, problem, 0)


@pytest.mark.parametrize("channels_last", [False, True])
def test_the_variance_is_accurate_when_the_mean_dwarfs_the_spread(sanitized, channels_last):
    sanitized(_on_the_host, norms.check_large_mean, norm_problem((4, 12, 41, 41), channels_last=channels_last))


@pytest.mark.parametrize("backward", [False, True])
def test_verify_reaches_them(sanitized, backward):
    problem = norm_problem(
        (4, 12, 7, 7), backward=backward, names="weight bias" + " running_mean running_var" * (not backward)
    )
    sanitized(_on_the_host, norms.check_verification, problem)


def chosen(shape, **traits):
    return choose(Norm(norm_problem(shape, "bfloat16", **traits)), Options(), described_h100(), None)


def test_a_channel_or_group_that_fits_on_the_chip_is_read_once():
    for choice in (chosen((128, 128, 28, 28)), chosen((32, 640, 32, 32), groups=32)):
        assert (choice.name, len(choice.program.launches)) == ("norm:resident", 1)
    assert chosen((1, 128, 1024, 1024), groups=32).name == "norm:split"


def test_a_new_size_compiles_nothing_and_no_kernel_spills():
    traits = {"channels_last": True, "backward": True, "activation": "silu"}
    shapes = (128, 64, 56, 56), (7, 96, 113, 75), (2, 1024, 50, 84), (64, 24, 301, 300)
    kernels = set().union(*(chosen(shape, **traits).program.kernels for shape in shapes))
    assert sorted((each.name, each.local_bytes) for each in kernels) == [
        ("norm_apply", 0),
        ("norm_merge", 0),
        ("norm_reduce", 0),
    ]
