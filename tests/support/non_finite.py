"""Checks each of our kernels on a random problem whose x and dy hold NaN and Inf, on the host or a GPU."""

from functools import partial

from tests.support import causal
from tests.support.checks import check_family, check_random_banding, check_random_tiling
from tests.support.grouped import check_random_boxing
from tests.support.problems import random_problem


def _check_general(seed, device, memory, non_finite):
    check_family(random_problem(seed, depthwise=True), seed, "depthwise:general", device, memory, non_finite=non_finite)


def _check_causal(check, seed, device, memory, non_finite):
    check(seed, memory or device, non_finite)


KERNELS = {
    "tiled": check_random_tiling,
    "any_size": partial(check_random_tiling, for_any_size=True),
    "tiled_slices": partial(check_random_tiling, on_slices=True),
    "tiled_epilogue": partial(check_random_tiling, with_epilogue=True),
    "general": _check_general,
    "banded": check_random_banding,
    "banded_slices": partial(check_random_banding, on_slices=True),
    "banded_epilogue": partial(check_random_banding, with_epilogue=True),
    "grouped": check_random_boxing,
    "joined": partial(check_random_boxing, joined=True),
    "joined_epilogue": partial(check_random_boxing, joined=True, with_epilogue=True),
    "causal": partial(_check_causal, causal.check_passes),
    "causal_update": partial(_check_causal, causal.check_update),
}


def check_non_finite(kernel, seed, device, memory=None):
    """The first three seeds go through the passes and both layouts, and each variant gets other problems."""
    KERNELS[kernel](5 * seed + list(KERNELS).index(kernel), device, memory, non_finite=("x", "dy"))
