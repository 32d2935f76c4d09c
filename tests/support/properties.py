"""Hypothesis strategies for convolutions, and properties that hold wherever they are computed."""

import random
from dataclasses import replace

import numpy as np
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

import pycudnn
from pycudnn._conv.task import problem_operands
from pycudnn._core.dtypes import FLOATS
from pycudnn.problem import DIRECTIONS, PASSES
from tests.support.calls import call_function
from tests.support.harness import oracle_for
from tests.support.oracle import chosen_algorithms, decode
from tests.support.storage import Stored

# No sum has more than 256 terms, so that bfloat16 holds any sum of -1, 0 and 1 exactly.
_MOST_SIZE = {1: 40, 2: 8, 3: 4}
_MOST_TAPS = {1: 7, 2: 5, 3: 3}


@st.composite
def _axes(draw, rank, transposed):
    """Always valid: padding grows until the filter fits, or shrinks until some output is left."""
    size, taps = draw(st.integers(1, _MOST_SIZE[rank])), draw(st.integers(1, _MOST_TAPS[rank]))
    stride, dilation = draw(st.integers(1, 3)), draw(st.integers(1, 3))
    before, after = draw(st.integers(0, 3)), draw(st.integers(0, 3))
    reach = dilation * (taps - 1) + 1
    if not transposed:
        return size, taps, stride, dilation, (before, max(after, reach - size - before)), 0
    spare = (size - 1) * stride + reach - 1
    padding = min(before, spare), min(after, max(spare - before, 0))
    return size, taps, stride, dilation, padding, draw(st.integers(0, max(stride, dilation) - 1))


@st.composite
def problems(draw, dtypes=FLOATS, depthwise=False):
    rank, transposed = draw(st.sampled_from((2, 1, 3))), draw(st.booleans())
    sizes, taps, stride, dilation, padding, extra = zip(
        *(draw(_axes(rank, transposed)) for _ in range(rank)), strict=True
    )
    groups = draw(st.sampled_from((8, 1, 3, 12) if depthwise else (1, 2, 3)))
    channels, filters = (
        (1, draw(st.integers(1, 2))) if depthwise else (draw(st.sampled_from((2, 1, 3, 8))) for _ in "ck")
    )
    w_channels = (groups * channels, filters) if transposed else (groups * filters, channels)
    return pycudnn.Problem(
        (draw(st.sampled_from((2, 1, 3))), groups * channels, *sizes),
        (*w_channels, *taps),
        dtype=draw(st.sampled_from(dtypes)),
        direction=draw(st.sampled_from(DIRECTIONS)),
        stride=stride,
        padding=padding,
        dilation=dilation,
        groups=groups,
        transposed=transposed,
        output_padding=extra,
        bias=draw(st.booleans()),
        accumulate=draw(st.booleans()),
    )


def for_examples(check, strategy, count, first_seed, shrink=True):
    """Calls `check(problem, storage_seed)`. Shrinking is for checks that compile nothing."""

    @seed(first_seed)
    @settings(
        max_examples=count,
        phases=[Phase.generate, *[Phase.shrink] * shrink],
        suppress_health_check=[HealthCheck.too_slow],
    )
    @given(strategy, st.integers(0, 2**16))
    def run(problem, storage_seed):
        check(problem, storage_seed)

    run()


def _compute(problem, values, rng, memory, **keywords):
    """Computes in random storage, which is NumPy's if `memory` is None. No byte but the outputs' own may change."""
    operands = problem_operands(problem)
    outputs = operands.outputs
    stored = {name: Stored(values[name], tensor.dtype, rng) for name, tensor in operands.items()}
    if memory is None:
        after = {name: each.buffer.copy() for name, each in stored.items()}
        call_function(problem, {name: each.within(after[name]) for name, each in stored.items()}, **keywords)
    else:
        uploads = {name: memory.upload(each.buffer.view(np.uint8)) for name, each in stored.items()}
        call_function(problem, {name: each.view_at(uploads[name][0]) for name, each in stored.items()}, **keywords)
        after = {name: memory.download(uploads[name][1]).view(each.buffer.dtype) for name, each in stored.items()}
    results = {name: decode(stored[name].within(after[name])) for name in outputs}
    for name, each in stored.items():
        if name in outputs:
            each.within(after[name])[...] = each.within(each.buffer)
        assert after[name].tobytes() == each.buffer.tobytes(), f"{name} or the memory around it changed"
    return results


def check_matches_the_reference(problem, storage_seed, memory=None, options=None):
    oracle, rng = oracle_for(problem, storage_seed), random.Random(storage_seed)
    with chosen_algorithms() as chosen:
        results = _compute(problem, oracle.values, rng, memory, alpha=oracle.alpha, beta=oracle.beta, options=options)
    for name, result in results.items():
        oracle.assert_right(name, result, "+".join(chosen))


def check_the_passes_are_adjoint(problem, storage_seed, memory=None, options=None):
    """Checks that <conv(x, w), dy> = <x, dx> = <w, dw> exactly, with no reference involved."""
    numbers, rng = np.random.default_rng(storage_seed), random.Random(storage_seed)
    shapes = {"x": problem.x_shape, "w": problem.w_shape, "dy": problem.y_shape}
    values = {name: numbers.integers(-1, 2, shape).astype(np.float64) for name, shape in shapes.items()}
    products = {}
    for direction, output, partner in zip(PASSES, ("y", "dx", "dw"), ("dy", "x", "w"), strict=True):
        one_pass = replace(problem, direction=direction, bias=False)
        operands = values | {output: np.full(shapes[partner], np.nan)}
        result = _compute(one_pass, operands, rng, memory, options=options)[output]
        # An FFT leaves whole numbers with a little noise.
        np.testing.assert_allclose(result, np.rint(result), rtol=0, atol=0.01, equal_nan=False)
        products[direction] = np.vdot(np.rint(result), values[partner])
    assert len(set(products.values())) == 1, products


PROPERTIES = (check_matches_the_reference, check_the_passes_are_adjoint)
