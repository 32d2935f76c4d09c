"""Checks of the grouped kernels that run alike on the host and on a GPU."""

import random
from contextlib import suppress
from unittest import mock

import pycudnn
from pycudnn._conv import families
from pycudnn._conv.families.compiling import without_spills
from pycudnn._conv.families.grouped import space
from pycudnn._conv.families.grouped.boxes import Boxing, Sizes
from pycudnn._conv.families.grouped.launch import program_of
from pycudnn._conv.task import TRANSPOSED_NAMES, lower
from pycudnn.problem import LAYOUTS, PASSES
from tests.support.harness import check_program, oracle_for
from tests.support.problems import with_random_epilogue


def _groups(rng):
    width = rng.choice((2, 4, 4, 6, 8, 8, 16, 24, 32))
    return rng.choice((2, 3, 4, 5, 6)), width, rng.choice((width, width, width, 5, 8, 16))


def _stem(rng):
    return 1, rng.choice((1, 3, 3, 4, 12)), rng.choice((7, 16, 20, 32, 64, 136))


def _head(rng):
    return 1, rng.choice((16, 20, 32, 72)), rng.choice((1, 2, 3, 3, 4))


def _joinable_groups(rng):
    widths = rng.choice(((2, 2), (4, 4), (4, 4), (2, 4), (4, 3)))
    return rng.choice((4, 8, 12, 20)), *widths


def narrow_problem(seed, joinable=False):
    """The seed's remainders go through directions, layouts, groups, stems and heads, and dtypes in turn."""
    rng = random.Random(seed)
    direction, layout, dtype = PASSES[seed % 3], LAYOUTS[seed // 3 % 2], ("bfloat16", "float16")[seed // 18 % 2]
    while True:
        groups, channels, filters = (_joinable_groups if joinable else (_groups, _stem, _head)[seed // 6 % 3])(rng)
        rank = rng.choice((1, 2, 2, 2, 2, 3))
        taps = [rng.choice((1, 2, 3, 3, 3, *[4, 5] * (rank < 3), *[7] * (channels < 8))) for _ in range(rank)]
        stride, dilation = ([rng.choice(each) for _ in taps] for each in ((1, 1, 1, 2, 2, 3), (1,) * 7 + (2,)))
        transposed = rng.random() < 0.15
        most = {1: 150, 2: 18, 3: 7}[rank] // (2 if transposed else 1)
        w_shape = (groups * channels, filters) if transposed else (groups * filters, channels)
        with suppress(pycudnn.ArgumentError):  # The filter is larger than the input.
            return pycudnn.Problem(
                (rng.randint(1, 4), groups * channels, *(rng.choice((rng.randint(1, most), 4, 8)) for _ in taps)),
                (*w_shape, *taps),
                dtype=dtype,
                layout=layout,
                w_layout=rng.choice((None, None, *LAYOUTS)),
                direction=direction,
                stride=stride,
                padding=[rng.choice((k // 2, k // 2, 0, (rng.randrange(5), rng.randrange(5)))) for k in taps],
                dilation=dilation,
                groups=groups,
                transposed=transposed,
                output_padding=[rng.randrange(each) * transposed for each in stride],
                bias=rng.random() < 0.5,
                accumulate=rng.random() < 0.3,
                alignment=rng.choice((16, 16, 16, 16, 8, 2)),
                dw_dtype=rng.choice((None, "float32")),
            )


def check_random_boxing(seed, device, memory=None, with_epilogue=False, joined=False, non_finite=()):
    """Checks one product, tiling and box, drawn from the whole space, of one random problem."""
    rng, limits = random.Random(seed), device.limits
    for attempt_seed in range(seed, seed + 100 * 3600, 3600):  # Keeps the direction, layout, kind and dtype.
        problem = narrow_problem(attempt_seed * 3 if with_epilogue else attempt_seed, joined)
        problem = with_random_epilogue(problem, seed) if with_epilogue else problem
        task = lower(problem)
        products = space.products(task)
        product = products[0] if joined else rng.choice((products[0], *products))
        if not (tilings := list(space.tilings(product, limits))):
            continue
        tiling = rng.choice(tilings)
        sizes = Sizes.of(task, product)
        boxing = Boxing(tiling, sizes, tuple(rng.choice((size, rng.randint(1, size))) for size in sizes.grid))
        with suppress(pycudnn.NotSupportedError):  # It spills registers.
            if boxing.shared_bytes <= limits.shared_bytes_per_block:
                kernel = without_spills(tiling, task.bias, device)
                program = program_of(task, boxing, kernel, rng.randint(1, min(boxing.items, 3)), device)
                break
    program = program.bound(**TRANSPOSED_NAMES) if problem.transposed else program
    name, oracle = f"grouped:{tiling.name} in boxes of {boxing.box}", oracle_for(problem, seed // 5, non_finite)
    check_program(program, name, oracle, device, memory)


def without_grouped_kernels():
    """Takes the grouped kernels away, as on a card before Ampere."""
    return mock.patch.object(families, "ORDER", [each for each in families.ORDER if each.name != "grouped"])
