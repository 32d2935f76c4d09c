"""With finite weights, our kernels give a NaN or an infinity just where the float64 reference does."""

import pytest

from tests.support.host_device import host_device
from tests.support.non_finite import KERNELS, check_non_finite


def _check(kernel, seed):
    check_non_finite(kernel, seed, host_device())


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.seeds(3)
def test_nan_and_inf_reach_only_the_results_that_they_are_terms_of(sanitized, kernel, seed):
    sanitized(_check, kernel, seed)
