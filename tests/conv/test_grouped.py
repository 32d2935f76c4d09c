"""The grouped kernels' epilogue, and the choice among them. test_kernels.py has their random tilings."""

from dataclasses import replace

import pytest

import pycudnn
from pycudnn import Options, Problem
from pycudnn._conv.families import grouped, propose
from pycudnn._conv.operation import Convolution
from pycudnn._conv.task import lower
from pycudnn._gpu.device import CompilingDevice, described_h100
from pycudnn.problem import LAYOUTS
from tests.support.checks import check_family
from tests.support.grouped import check_random_boxing, narrow_problem
from tests.support.host_device import host_device


def _random_epilogue(seed):
    check_random_boxing(seed, host_device(), with_epilogue=True)


def _first_choice(seed):
    return check_family(narrow_problem(seed), seed, "grouped", host_device(), most=1)


@pytest.mark.seeds(14)
def test_any_epilogue_is_right(sanitized, seed):
    sanitized(_random_epilogue, seed)


@pytest.mark.parametrize("seed", [0, 4, 8, 9, 13, 17])
def test_the_first_choice_is_right(sanitized, seed):
    assert sanitized(_first_choice, seed)[0].startswith("grouped:")


@pytest.mark.parametrize(("arch", "shared_kib"), [(80, 163), (86, 99), (120, 99)])
@pytest.mark.parametrize("direction", ["backward_data", "backward_filter"])
def test_other_cards_get_a_kernel_and_a_box(arch, shared_kib, direction):
    device = CompilingDevice(replace(described_h100().limits, arch=arch, shared_bytes_per_block=shared_kib << 10))
    shapes = (8, 120, 40, 40), (120, 24, 3, 3)
    task = lower(Problem(*shapes, dtype="float16", layout=LAYOUTS[arch == 86], direction=direction, groups=5))
    (launch, *_) = next(grouped.propose(task, device)).build().launches
    assert launch.routine.shape.shared_bytes <= shared_kib << 10
    assert not launch.routine.kernel.local_bytes


def test_one_kernel_serves_every_size():
    kernels = set()
    for x_shape in ((2, 48, 9, 10), (64, 48, 56, 56), (1, 48, 301, 2), (700, 48, 1, 1)):
        task = lower(Problem(x_shape, (48, 16, 3, 3), dtype="bfloat16", padding=1, groups=3))
        kernels.add(next(grouped.propose(task, described_h100())).build().launches[0].routine.kernel)
    assert len(kernels) == 1


def test_layers_that_share_a_stores_entry_have_the_same_candidates():
    plain = Problem((2, 48, 1, 90), (48, 16, 1, 5), dtype="bfloat16", layout="channels_last", groups=3)
    problems = (
        plain,
        replace(plain, bias=True, activation="gelu", w_layout="contiguous"),
        Problem((2, 48, 90), (48, 16, 5), dtype="bfloat16", layout="channels_last", groups=3),
    )
    assert len({repr(Convolution(each).store_key(Options())) for each in problems}) == 1
    names = {tuple(each.name for each in grouped.propose(lower(problem), described_h100())) for problem in problems}
    assert [len(each) for each in names] == [4]


@pytest.mark.parametrize(
    ("x_shape", "w_shape", "keywords", "family"),
    [
        ((8, 240, 20, 20), (240, 40, 3, 3), {"groups": 6}, "grouped"),
        ((8, 3, 99, 99), (48, 3, 5, 5), {"stride": 2}, "grouped"),
        ((1, 80, 5, 40, 40), (4, 80, 3, 3, 3), {}, "grouped"),
        ((4096, 3, 320, 320), (16, 3, 3, 3), {}, "grouped"),
        ((8, 3, 96, 96), (48, 3, 4, 4), {"stride": 4}, "grouped"),
        ((8, 3, 96, 96), (48, 3, 4, 4), {"stride": 4, "direction": "backward_data"}, "graph"),
        ((8, 256, 20, 20), (256, 64, 3, 3), {"groups": 4}, "graph"),
        ((8, 240, 60, 60), (240, 40, 3, 3), {"groups": 6, "dilation": 12}, "graph"),
        ((8, 32, 4000), (32, 32, 7), {"dilation": 5}, "grouped"),
        ((8, 32, 4000), (32, 32, 2), {"dilation": 512}, "graph"),
        ((8, 32, 40, 40), (32, 32, 5, 5), {}, "graph"),
        ((8, 1, 4000), (64, 1, 99), {}, "graph"),
        ((8, 64, 20, 20), (64, 64, 3, 3), {}, "graph"),
        ((8, 3, 99, 99), (48, 3, 5, 5), {"dtype": "float32"}, "graph"),
    ],
)
def test_the_untimed_choice(x_shape, w_shape, keywords, family):
    task = lower(Problem(x_shape, w_shape, **{"dtype": "bfloat16", "layout": "channels_last"} | keywords))
    assert next(each for each in propose(task, described_h100()) if not each.objection).family == family


@pytest.mark.parametrize(
    ("keywords", "reason"),
    [
        ({"dtype": "float32"}, "only float16 and bfloat16"),
        ({"groups": 2, "w_shape": (256, 128, 3, 3)}, "groups of 2 to 64 channels"),
        ({"w_shape": (256, 32, 9, 9)}, "too large for its registers"),
    ],
)
def test_a_pin_that_cannot_apply_says_why(keywords, reason):
    usual = {"x_shape": (2, 256, 12, 12), "w_shape": (256, 32, 3, 3), "dtype": "float16", "groups": 8}
    (result,) = pycudnn.search(Problem(**usual | keywords), Options(algorithm="grouped"), device="described-h100")
    assert result.status == "unsupported"
    assert reason in result.reason
