"""Times layers under jax.jit, with lax's convolution and with pycudnn.jax's.

Each layer's passes are compiled together, for several sets of operands, so that neither the cache nor Python's time
counts. GPU time is how long any kernel runs, by JAX's profiler. Wall time also has XLA's own work on the host. A layer
that stays lax's convolution has the very same program, and is not timed.
"""

import argparse
import os
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import jax
import numpy as np

import pycudnn.jax
from pycudnn.jax._handler import TARGET
from pycudnn.problem import Problem
from tools.bench.turns import in_turns, shares_of
from tools.data import layers, results

_BYTES_OF_ALL_SETS, _MOST_SETS = 1 << 30, 12
_ROUNDS, _CALLS = 3, 4
# Of a result's largest value: a few roundings to bfloat16.
_MOST_DIFFERENCE = 0.03


class Layer(NamedTuple):
    case: layers.Case
    directions: Sequence[str]


class Compiled(NamedTuple):
    lax: Callable[..., Any]
    ours: Callable[..., Any]
    # How many calls of our kernels and how many matrix products one set of operands takes.
    calls: int
    products: int
    difference: float


def _order(problem: Problem, is_filter: bool = False) -> tuple[int, ...]:
    """Gives NHWC and HWIO for a channels-last problem, and NCHW and OIHW otherwise."""
    spatial = range(2, len(problem.x_shape))
    if problem.layout == "contiguous":
        return (0, 1, *spatial)
    return (*spatial, 1, 0) if is_filter else (0, *spatial, 1)


def operand_types(problem: Problem) -> list[list[jax.ShapeDtypeStruct]]:
    """Returns the types of x, w and dy, once for each set."""
    w_shape = (problem.y_shape[1], problem.x_shape[1] // problem.groups, *problem.w_shape[2:])
    shapes = ((problem.x_shape, False), (w_shape, True), (problem.y_shape, False))
    types = [jax.ShapeDtypeStruct([shape[i] for i in _order(problem, flag)], problem.dtype) for shape, flag in shapes]
    nbytes = sum(2 * each.size * each.dtype.itemsize for each in types)
    return [types] * min(max(_BYTES_OF_ALL_SETS // nbytes, 1), _MOST_SETS)


def _passes(layer: Layer, convolve: Callable[..., Any], sets: Sequence[Sequence[Any]]) -> list[Any]:
    problem = layer.case.problem
    images, filters = (tuple(np.argsort(_order(problem, flag)).tolist()) for flag in (False, True))
    stride, padding, lhs_dilation = problem.stride, problem.padding, (1,) * len(problem.stride)
    if problem.transposed:
        reach = (step * (taps - 1) for step, taps in zip(problem.dilation, problem.w_shape[2:], strict=True))
        padding = tuple((span - low, span - high) for span, (low, high) in zip(reach, padding, strict=True))
        stride, lhs_dilation = lhs_dilation, stride
    numbers = jax.lax.ConvDimensionNumbers(images, filters, images)
    geometry = (stride, padding, lhs_dilation, problem.dilation, numbers, problem.groups)

    outputs = []
    for x, w, dy in sets:
        y, backward = jax.vjp(lambda x, w: convolve(x, w, *geometry), x, w)
        dx, dw = backward(dy)
        made = {"forward": [y], "backward_data": [dx], "backward_filter": [dw], "backward": [dx, dw]}
        outputs += [each for direction in layer.directions for each in made[direction]]
    return outputs


def compiled(layer: Layer) -> Compiled | None:
    """Returns None if every pass stays lax's convolution."""
    types = operand_types(layer.case.problem)
    ours = jax.jit(partial(_passes, layer, pycudnn.jax.conv_general_dilated)).lower(types)
    text = ours.as_text()
    calls, products = (text.count(name) // len(types) for name in (f"@{TARGET}(", "stablehlo.dot_general"))
    if not (calls or products):
        return None
    theirs = jax.jit(partial(_passes, layer, jax.lax.conv_general_dilated)).lower(types)
    programs, sets, count = (theirs.compile(), ours.compile()), operands(layer.case.problem), len(layer.directions)
    # cuDNN may compile for seconds in a program's first run.
    difference = float(jax.jit(_difference)(*(each(sets)[:count] for each in programs)))
    return Compiled(*programs, calls, products, difference)


@cache
def _noise(dtype: Any) -> Any:
    return np.random.default_rng(0).standard_normal(1_000_003, np.float32).astype(dtype)


def operands(problem: Problem) -> list[list[jax.Array]]:
    types, *others = operand_types(problem)
    first = jax.device_put([np.resize(_noise(each.dtype), each.shape) for each in types])
    return [first, *(jax.device_put(first, may_alias=False) for _ in others)]


def _seconds(function: Callable[..., Any], sets: Any) -> float:
    start = time.perf_counter()
    for _ in range(_CALLS):
        outputs = function(sets)
    jax.block_until_ready(outputs)
    return (time.perf_counter() - start) / _CALLS / len(sets)


def _gpu_seconds(function: Callable[..., Any], sets: Any) -> float:
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level, options.enable_hlo_proto = 0, False
    with TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            _seconds(function, sets)
        planes = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb")))).planes
    streams = (line for plane in planes if "GPU" in plane.name for line in plane.lines if "Stream" in line.name)
    # A kernel may start before the one ahead of it has ended.
    busy = latest = 0.0
    for start, end in sorted((each.start_ns, each.end_ns) for stream in streams for each in stream.events):
        busy += max(end - max(start, latest), 0)
        latest = max(latest, end)
    return busy / 1e9 / _CALLS / len(sets)


def _difference(theirs: Sequence[jax.Array], ours: Sequence[jax.Array]) -> jax.Array:
    """Returns the largest difference between two results, as a share of the largest value."""
    pairs = ((a.astype("float32"), b.astype("float32")) for a, b in zip(ours, theirs, strict=True))
    return jax.numpy.stack([abs(a - b).max() / abs(b).max() for a, b in pairs]).max()


def measured(layer: Layer, programs: Compiled | None) -> results.Row:
    row: results.Row = {"layer": layer.case.layer, "format": layer.case.format, "kind": layer.case.kind}
    if programs is None:
        return row
    sets = operands(layer.case.problem)
    rounds = [(_seconds(programs.lax, sets), _seconds(programs.ours, sets)) for _ in range(_ROUNDS)]
    lax_wall, wall = map(min, zip(*rounds, strict=True))
    lax_us, us = (1e6 * _gpu_seconds(each, sets) for each in (programs.lax, programs.ours))
    row |= {"calls": programs.calls, "products": programs.products, "lax_us": lax_us, "us": us}
    return row | {"gpu_speed_up": lax_us / us, "speed_up": lax_wall / wall, "difference": programs.difference}


def warmed_up(shares: Sequence[Sequence[Layer]], index: int) -> list[tuple[Layer, Compiled | None]]:
    return [(layer, compiled(layer)) for layer in shares[index]]


def measure(ready: Sequence[tuple[Layer, Compiled | None]]) -> list[results.Row]:
    return results.printed(measured(*each) for each in ready)


def layers_of(cases: Sequence[layers.Case]) -> list[Layer]:
    passes = defaultdict(list)
    for case in cases:
        passes[case.layer, case.format].append(case)
    return [Layer(each[0], [case.problem.direction for case in each]) for each in passes.values()]


def summarize(rows: Sequence[results.Row]) -> None:
    groups = defaultdict(list)
    for row in rows:
        if "us" in row:
            groups[row["format"], row["kind"] if row["calls"] else "pointwise"].append(row["gpu_speed_up"])
    for (name, kind), ratios in groups.items():
        mean = statistics.geometric_mean(ratios)
        print(f"{name} {kind}: {len(ratios)} layers, geometric mean {mean:.2f}x in GPU time, least {min(ratios):.2f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    layers.add_filters(parser)
    results.add_flag(parser)
    parser.set_defaults(format=["bf16-last"])
    arguments = parser.parse_args()
    shares = shares_of(layers_of(layers.chosen_cases(parser, arguments)))
    # Otherwise the first process takes most of the GPU's memory.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    # XLA times its algorithms as usual. It only skips checking their results, which would disturb the other processes.
    os.environ.setdefault("XLA_FLAGS", "--xla_gpu_autotune_level=2")
    print(setting := f"{jax.devices()[0].device_kind}, JAX {jax.__version__}")
    rows = list(chain(*in_turns([(index,) for index in range(len(shares))], partial(warmed_up, shares), measure)))
    summarize(rows)
    if wrong := sum(not row.get("difference", 0) <= _MOST_DIFFERENCE for row in rows):
        sys.exit(f"{wrong} layers differ from lax")
    if arguments.record:
        results.record("jax", rows, setting)


if __name__ == "__main__":
    main()
