"""The norms' kernels: their values, the choice among them, and how they compile."""

import os

import pytest

import pycudnn
from pycudnn import Options
from pycudnn._engine.search import choose
from pycudnn._gpu.device import described_h100
from pycudnn._norm.operation import Norm
from tests.support import norms
from tests.support.norms import norm_problem, random_norm


@pytest.mark.quick_when(seed=tuple(range(32)))
@pytest.mark.seeds(32, gpu=160)
def test_random_norms_are_right(target, seed):
    norms.check_norm(random_norm(seed, scale=7 if target.is_gpu and seed // 16 % 2 else 1), seed, *target)


@pytest.mark.quick
@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("groups", [None, 4])
@pytest.mark.parametrize("channels_last", [False, True])
def test_a_nan_stays_in_its_set(target, channels_last, groups, backward):
    shape = (16, 12, 27, 27) if target.is_gpu else (4, 12, 7, 7)
    problem = norm_problem(shape, backward=backward, channels_last=channels_last, groups=groups)
    norms.check_non_finite(problem, 0, *target)


@pytest.mark.quick
@pytest.mark.parametrize("channels_last", [False, True])
def test_the_variance_is_accurate_when_the_mean_dwarfs_the_spread(target, channels_last):
    norms.check_large_mean(norm_problem((32 if target.is_gpu else 4, 12, 41, 41), channels_last=channels_last), *target)


@pytest.mark.parametrize("channels_last", [False, True])
def test_the_mean_is_accurate_when_the_spread_dwarfs_it(host, channels_last):
    norms.check_small_mean(norm_problem((32, 64, 28, 28), channels_last=channels_last), host.device)


@pytest.mark.gpu
@pytest.mark.quick
@pytest.mark.parametrize("backward", [False, True])
def test_verify_reaches_them_at_full_size(gpu, backward):
    norms.check_verification(norm_problem((64, 32, 56, 56), backward=backward, channels_last=True), gpu)


@pytest.mark.gpu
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


@pytest.mark.parametrize("backward", [False, True])
def test_verify_reaches_them(host, backward):
    problem = norm_problem(
        (4, 12, 7, 7), backward=backward, names="weight bias" + " running_mean running_var" * (not backward)
    )
    norms.check_verification(problem, host.device)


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
