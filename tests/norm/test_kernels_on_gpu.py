"""The norms' kernels on a GPU."""

import os

import pytest

import pycudnn
from tests.support import norms
from tests.support.norms import norm_problem, random_norm

pytestmark = pytest.mark.gpu


@pytest.mark.quick_when(seed=tuple(range(32)))
@pytest.mark.seeds(160)
def test_random_norms_are_right(gpu, memory, seed):
    norms.check_norm(random_norm(seed, scale=1 + 6 * (seed // 16 % 2)), seed, gpu, memory)


@pytest.mark.quick
@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("groups", [None, 4])
@pytest.mark.parametrize("channels_last", [False, True])
def test_a_nan_stays_in_its_set(gpu, memory, channels_last, groups, backward):
    problem = norm_problem((16, 12, 27, 27), backward=backward, channels_last=channels_last, groups=groups)
    norms.check_non_finite(problem, 0, gpu, memory)


@pytest.mark.quick
@pytest.mark.parametrize("channels_last", [False, True])
def test_the_variance_is_accurate_when_the_mean_dwarfs_the_spread(gpu, memory, channels_last):
    norms.check_large_mean(norm_problem((32, 12, 41, 41), channels_last=channels_last), gpu, memory)


@pytest.mark.quick
@pytest.mark.parametrize("backward", [False, True])
def test_verify_reaches_them(gpu, backward):
    norms.check_verification(norm_problem((64, 32, 56, 56), backward=backward, channels_last=True), gpu)


@pytest.mark.quick_when(channels=3)
@pytest.mark.parametrize(
    ("channels", "last", "groups"), [(3, False, None), (8, True, None), (1, False, 1), (8, True, 2)]
)
@pytest.mark.needs_memory
@pytest.mark.skipif("PYCUDNN_TEST_SANITIZED" in os.environ, reason="it would take hours under compute-sanitizer")
def test_tensors_past_2_to_the_31_elements(torch, most_of_the_gpu, channels, last, groups):
    """x repeats one short run, so the results must repeat those of that run. An odd count leaves no vectors."""
    run, repeats = 1009, 2**31 // 1009 // channels + 3 | 1

    def passes(x, dy):
        layer = {"groups": groups} if groups else {"training": True}
        name = "group_norm" if groups else "batch_norm"
        y, mean, inv_std = getattr(pycudnn, name)(x, **layer)
        return y, getattr(pycudnn, f"{name}_backward")(dy, x, mean=mean, inv_std=inv_std, **layer).dx

    short = torch.randn(2, 1, channels, run, device="cuda").half()
    long = [each.mT.repeat(1, repeats, 1).mT if last else each.repeat(1, 1, repeats) for each in short]
    for actual, expected in zip(passes(*long), passes(*short.double()), strict=True):
        runs = actual.unflatten(2, (repeats, run))
        for extreme in (runs.amin(2), runs.amax(2)):
            torch.testing.assert_close(extreme, expected.half())
