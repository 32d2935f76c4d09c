"""The norms' kernels: run on the host under AddressSanitizer, and compiled by NVRTC."""

import pytest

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
