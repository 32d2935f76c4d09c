"""Checks `conv_double_backward` on operands in odd storage, against the reference's passes."""

import itertools
import math
import random

import numpy as np

import pycudnn
from pycudnn._core.dtypes import ROUNDING
from tests.support.oracle import SMALLEST_FLOAT16, decode, encode, evaluate, geometry_of
from tests.support.storage import Stored

COTANGENTS = ("ddx", "ddw", "ddb")
SUBSETS = [names for count in (3, 2, 1, 0) for names in itertools.combinations(COTANGENTS, count)]


def keywords_of(problem):
    return geometry_of(problem) | {"transposed": problem.transposed, "output_padding": problem.output_padding}


def random_values(problem, given, seed=0):
    """Returns the inputs, and what the outputs hold before the call."""
    x, w, y = problem.x_shape, problem.w_shape, problem.y_shape
    shapes = {"dy": y, "x": x, "w": w, "ddx": x, "ddw": w, "ddb": y[1:2], "ddy": y, "dx": x, "dw": w}
    rng = np.random.default_rng(seed)
    return {
        name: decode(encode(rng.standard_normal(shape), problem.dtype))
        for name, shape in shapes.items()
        if name in given or name not in COTANGENTS
    }


def terms_of(problem, values):
    terms = {"ddy": [], "dx": [], "dw": []}
    if "ddx" in values:
        terms["ddy"].append(evaluate(problem, "y", {"x": values["ddx"], "w": values["w"]}))
        terms["dw"].append(evaluate(problem, "dw", {"x": values["ddx"], "dy": values["dy"]}))
    if "ddw" in values:
        terms["ddy"].append(evaluate(problem, "y", {"x": values["x"], "w": values["ddw"]}))
        terms["dx"].append(evaluate(problem, "dx", {"dy": values["dy"], "w": values["ddw"]}))
    if "ddb" in values:
        terms["ddy"].append(values["ddb"].reshape(-1, *[1] * (len(problem.y_shape) - 2)) + np.zeros(problem.y_shape))
    return terms


def assert_right(problem, values, name, actual, alpha=1.0, beta=0.0):
    """The running sum may be rounded after each term, and cuDNN may round a term before it scales it."""
    terms = [alpha * term for term in terms_of(problem, values)[name]] + [beta * values[name]]
    magnitudes = terms_of(problem, {key: np.abs(each) for key, each in values.items()})[name]
    dtype = problem.dw_dtype if name == "dw" and problem.dw_dtype else problem.dtype
    summands = max(math.prod(problem.x_shape), math.prod(problem.y_shape), math.prod(problem.w_shape))
    per_sum = ROUNDING["float64" if dtype == "float64" else "float32"] * (8 + 2 * math.sqrt(summands))
    bound = 1.01 * len(terms) * ROUNDING[dtype] * sum(map(np.abs, terms))
    bound = bound + per_sum * abs(alpha) * np.max(sum(magnitudes), initial=0.0)
    bound = bound + len(terms) * SMALLEST_FLOAT16 * (dtype == "float16")
    assert actual.shape == values[name].shape
    wrong = ~(np.abs(actual - sum(terms)) <= bound)
    assert not wrong.any(), f"{wrong.sum()} of {wrong.size} elements of {name} are wrong, for {problem}"


def check_double_backward(problem, given, seed, memory, options=None):
    """Each output is right, and no other byte changes."""
    rng, values = random.Random(seed), random_values(problem, given, seed)
    alpha, beta = -0.75 if seed % 2 else 1.0, 1.5 if problem.accumulate else 0.0
    outputs = ("ddy", "dx", "dw")
    stored = {
        name: Stored(
            each * np.nan if name in outputs and not beta else each,
            problem.dw_dtype if name == "dw" and problem.dw_dtype else problem.dtype,
            rng,
        )
        for name, each in values.items()
    }
    uploads = {name: memory.upload(each.buffer.view(np.uint8)) for name, each in stored.items()}
    views = {name: each.view_at(uploads[name][0]) for name, each in stored.items()}
    inputs = {name: view for name, view in views.items() if name not in outputs}
    results = pycudnn.conv_double_backward(
        **inputs, out=[views[name] for name in outputs], alpha=alpha, beta=beta, options=options, **keywords_of(problem)
    )
    terms = terms_of(problem, values)
    for name, each in stored.items():
        after = memory.download(uploads[name][1]).view(each.buffer.dtype)
        if name in outputs:
            assert getattr(results, name) is (views[name] if terms[name] else None)
            assert_right(problem, values, name, decode(each.within(after)), alpha, beta)
            each.within(after)[...] = each.within(each.buffer)
        assert after.tobytes() == each.buffer.tobytes(), f"{name} or the memory around it changed"
