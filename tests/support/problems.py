"""Makes seeded random problems. The seed's remainders go through directions, layouts and dtypes in turn."""

import math
import random
from dataclasses import replace

import pycudnn
from pycudnn._conv.families.depthwise import any_size, space
from pycudnn._conv.families.depthwise.choice import BLOCKS, STAGES
from pycudnn._core.activations import ACTIVATIONS
from pycudnn._core.dtypes import FLOATS, ITEMSIZE
from pycudnn.problem import LAYOUTS, PASSES

DTYPES = FLOATS


def random_problem(seed, depthwise, directions=PASSES, **overrides):
    rng = random.Random(seed)
    rest, direction = divmod(seed, len(directions))
    rest, layout = divmod(rest, 2)
    dtype = overrides.pop("dtype", DTYPES[rest % 4])
    while True:
        rank = rng.choice((1, 2, 2, 2, 3))
        transposed = rng.random() < 0.2
        groups, channels, filters = _depthwise_channels(rng) if depthwise else _dense_channels(rng)
        taps = [rng.choice((1, 2, 3, 3, 3, 4, 5, *[7, 9] * (rank < 3))) for _ in range(rank)]
        stride, dilation = ([rng.choice((1, 1, 1, 1, 2, 2, 3)) for _ in taps] for _ in range(2))
        padding = [
            rng.choice((k // 2 * d, k // 2, 0, (rng.randrange(4), rng.randrange(4))))
            for k, d in zip(taps, dilation, strict=True)
        ]
        most = {1: 300, 2: 36, 3: 10}[rank] // (2 if transposed else 1)
        sizes = [rng.choice((rng.randint(1, most), 2 * rng.randint(1, most // 2), 8)) for _ in taps]
        extra = [rng.randrange(max(pair)) if transposed else 0 for pair in zip(stride, dilation, strict=True)]
        wide = "float32" if ITEMSIZE[dtype] == 2 and rng.random() < 0.25 else None
        arguments = {
            "dtype": dtype,
            "layout": LAYOUTS[layout],
            "w_layout": rng.choice((None, None, *LAYOUTS)),
            "direction": directions[direction],
            "need": (True, True, rng.random() < 0.7),
            "stride": stride,
            "padding": padding,
            "dilation": dilation,
            "groups": groups,
            "transposed": transposed,
            "output_padding": extra,
            "bias": rng.random() < 0.5,
            "accumulate": rng.random() < 0.3,
            "alignment": max(rng.choice((16, 16, 16, 16, 8, 4, 2)), ITEMSIZE[dtype]),
            "dw_dtype": wide,
            "scaled": dtype == "float16" and seed % 5 == 0,
            "db_dtype": rng.choice((wide, None)),
        }
        w_shape = (groups * channels, filters) if transposed else (groups * filters, channels)
        try:
            return pycudnn.Problem(
                (rng.randint(1, 4), groups * channels, *sizes), (*w_shape, *taps), **arguments | overrides
            )
        except pycudnn.ArgumentError:
            continue  # The filter is larger than the input.


def _depthwise_channels(rng):
    return rng.choice((1, 3, 6, 8, 16, 24, 37, 40, 72)), 1, rng.choice((1, 1, 1, 1, 2, 3))


def _dense_channels(rng):
    return rng.choice((1, 1, 2, 3, 4)), rng.choice((1, 2, 3, 8, 16)), rng.choice((1, 2, 5, 8, 16))


def random_tiling(task, limits, seed, for_any_size=False):
    """Returns any tiling of the task's space, whatever the cost model says of it, or None if there is none."""
    rng = random.Random(seed)
    tiles = list(space.thread_tiles(any_size.with_assumed_alignment(task) if for_any_size else space.size_class(task)))
    for tile in rng.sample(tiles, len(tiles)):
        # Tiny blocks cut even a small image into many boxes.
        block = rng.choice((*BLOCKS, (2, 1), (8, 1), (8, 2), (16, 1), (32, 1), (32, 4)))
        tilings = (any_size if for_any_size else space).tilings(tile, *block, rng.choice(STAGES))
        if fitting := [each for each in tilings if space.fits(each, limits)]:
            return rng.choice(fitting)
    return None


def grouped_problem(seed, **overrides):
    """Returns a problem that has several groups and is not depthwise."""
    problems = (random_problem(seed + 24 * step, depthwise=False, **overrides) for step in range(100))
    return next(each for each in problems if each.groups not in (1, each.x_shape[1], each.y_shape[1]))


def large_filter_problem(seed):
    """Returns a problem that the banded kernel takes."""
    rng = random.Random(seed)
    direction, layout, dtype = PASSES[seed % 3], LAYOUTS[seed // 3 % 2], ("bfloat16", "float16")[seed // 6 % 2]
    taps = [rng.choice((5, 5, 7, 7, 8, 9, 13, rng.randint(5, 31))) for _ in range(2)]
    sizes = [rng.choice((rng.randint(1, 20), 2 * rng.randint(1, 20), 8 * rng.randint(1, 9))) for _ in taps]
    if seed % 5 in (1, 3):
        taps = rng.choice(((3, 3, 3), (3, 3, 3), (5, 5, 5), (1, 5, 7), (2, 4, 6), (7, 3, 3), (3, 7, 7), (4, 3, 9)))
        sizes = [rng.randint(1, 7), *(min(size, 40) for size in sizes)]
    padding = [rng.choice((k // 2, k // 2, 0, (rng.randrange(k), rng.randrange(k + 3)))) for k in taps]
    groups = rng.choice((2, 6, 8, 12, 24, 40, 72) if layout == "channels_last" else (1, 3, 4, 9))
    try:
        return pycudnn.Problem(
            (rng.randint(1, max(1000 // math.prod(sizes), 2) % 21 + 1), groups, *sizes),
            (groups, 1, *taps),
            dtype=dtype,
            layout=layout,
            direction=direction,
            padding=padding,
            groups=groups,
            transposed=direction != "backward_filter" and rng.random() < 0.2,
            bias=rng.random() < 0.5,
            accumulate=rng.random() < 0.3,
            alignment=rng.choice((16, 16, 16, 8, 4, 4 if layout == "channels_last" else 2)),
            dw_dtype=rng.choice((None, "float32")),
        )
    except pycudnn.ArgumentError:
        return large_filter_problem(seed + 12_000)  # The filter is larger than the input.


def pointwise_problem(seed):
    """Returns a pointwise problem."""
    rng = random.Random(seed)
    dtype = ("bfloat16", "float16", "float32")[seed // 6 % 3]
    sizes = rng.choice(((1, 1), (7, 7), (8, 16), (40,), (3, 4, 2)))
    channels, filters, transposed = rng.choice((3, 8, 28, 64)), rng.choice((2, 10, 32, 72)), rng.random() < 0.2
    return pycudnn.Problem(
        (rng.choice((1, 2, 9)), channels, *sizes),
        (*((channels, filters) if transposed else (filters, channels)), *[1] * len(sizes)),
        dtype=dtype,
        layout=LAYOUTS[seed // 3 % 2],
        direction=PASSES[seed % 3],
        transposed=transposed,
        bias=rng.random() < 0.6,
        accumulate=rng.random() < 0.3,
        alignment=rng.choice((16, 16, 16, 4)),
        dw_dtype=rng.choice((None, None, "float32")),
    )


def patchify_problem(seed):
    """Returns a problem whose stride equals its filter."""
    rng = random.Random(seed)
    taps, transposed = rng.choice(((4,), (2, 2), (3, 5), (7, 7), (8, 8), (2, 6, 6))), rng.random() < 0.25
    patches, spare = [rng.choice((1, 1, 3, 4)) for _ in taps], [rng.choice((0, 0, each - 1)) for each in taps]
    channels, filters = rng.choice((1, 3, 3, 8)), rng.choice((5, 8, 24))
    sizes = (
        patches if transposed else [count * each + more for count, each, more in zip(patches, taps, spare, strict=True)]
    )
    return pycudnn.Problem(
        (rng.randint(1, 3), filters if transposed else channels, *sizes),
        (filters, channels, *taps),
        dtype=("bfloat16", "float16", "float32")[seed // 6 % 3],
        layout=LAYOUTS[seed // 3 % 2],
        w_layout=rng.choice((None, None, *LAYOUTS)),
        direction=PASSES[seed % 3],
        stride=taps,
        transposed=transposed,
        output_padding=spare if transposed else 0,
        bias=rng.random() < 0.6,
        accumulate=rng.random() < 0.3,
        alignment=rng.choice((16, 16, 16, 4)),
        dw_dtype=rng.choice((None, None, "float32")),
    )


def with_random_epilogue(problem, seed):
    """Returns its forward pass. The seed goes through the activations in turn, without and with a residual."""
    rest, activation = divmod(seed, len(ACTIVATIONS) + 1)
    is_wide = ITEMSIZE[problem.dtype] == 2 and random.Random(seed).random() < 0.5
    epilogue = {"activation": (*ACTIVATIONS, None)[activation], "residual": rest % 2 == 1}
    if epilogue["activation"] == "leaky_relu":
        epilogue["negative_slope"] = random.Random(seed).choice((0.1, 0.2, -3.0))
    return replace(problem, direction="forward", bias_dtype="float32" if is_wide else None, **epilogue)
