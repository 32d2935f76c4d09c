"""Device time and a float64 check of one case, on torch tensors. docs/performance.md has the method."""

import math
import statistics
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import torch

import pycudnn
from pycudnn._conv.task import problem_operands
from pycudnn._core.operands import Operand, Strided
from pycudnn._core.strides import round_up
from pycudnn.reference import _taps

Operands = dict[str, Any]
Call = Callable[[Operands], Any]

MOST_SETS = 64
# A graph of that many calls, or of that length, hides the cost of its own launch.
_ENOUGH_CALLS, _ENOUGH_US = 24, 1000
_REPLAYS, _SLOW_REPLAYS = 5, 3
_SLOW_US = 5000


def l2_bytes() -> int:
    return int(torch.cuda.get_device_properties().L2_cache_size)


def free_old_graphs() -> None:
    """torch keeps their memory, and cannot give it back during the capture that runs short of it."""
    if torch.cuda.memory_reserved() > torch.cuda.get_device_properties().total_memory // 3:
        torch.cuda.empty_cache()


def operand_sets(problem: pycudnn.Problem, most: int = MOST_SETS) -> list[Operands]:
    """Random inputs and NaN outputs, in enough sets to exceed three times the L2 cache."""
    operands = problem_operands(problem)
    count = min(3 * l2_bytes() // sum(tensor.nbytes for tensor in operands.values()) + 1, most)
    columns = {name: _tensors(tensor, count, random=not tensor.is_written) for name, tensor in operands.items()}
    return [{name: column[index] for name, column in columns.items()} for index in range(count)]


def _tensors(form: Operand, count: int, random: bool) -> list[Any]:
    pitch = math.ceil(form.size / 256) * 256
    memory = torch.empty(count * pitch, dtype=getattr(torch, form.dtype), device="cuda")
    memory = memory.normal_() if random else memory.fill_(math.nan)
    return [memory.as_strided(form.shape, form.strides, index * pitch) for index in range(count)]


def as_slices(problem: pycudnn.Problem, operands: Operands, forms: Mapping[str, Strided]) -> Operands:
    """The same inputs, some of them in other forms, with NaN in the gaps. The outputs become NaN."""
    sliced = dict(operands)
    for name in problem_operands(problem).outputs:
        operands[name].fill_(math.nan)
    for name, form in forms.items():
        memory = operands[name].new_full((form.shape[0] * form.strides[0],), math.nan)
        sliced[name] = memory.as_strided(form.shape, form.strides).copy_(operands[name])
    return sliced


def pycudnn_call(problem: pycudnn.Problem, options: pycudnn.Options) -> Call:
    shared: dict[str, Any] = {name: getattr(problem, name) for name in ("stride", "padding", "dilation", "groups")}
    shared["options"] = options
    if problem.direction == "forward":
        forward = pycudnn.conv_transpose if problem.transposed else pycudnn.conv
        return lambda t: forward(t["x"], t["w"], t.get("bias"), activation=problem.activation, out=t["y"], **shared)
    shared["transposed"] = problem.transposed
    if problem.direction == "backward_data":
        return lambda t: pycudnn.conv_backward_data(t["dy"], t["w"], problem.x_shape, out=t["dx"], **shared)
    if problem.direction == "backward_filter":
        return lambda t: pycudnn.conv_backward_filter(t["x"], t["dy"], problem.w_shape, out=t["dw"], **shared)
    return lambda t: pycudnn.conv_backward(t["dy"], t["x"], t["w"], out=(t["dx"], t["dw"], t["db"]), **shared)


def separate_calls(problem: pycudnn.Problem, options: pycudnn.Options) -> Call:
    """What `conv_backward` replaces."""
    parts = [pycudnn_call(replace(problem, direction=each), options) for each in ("backward_data", "backward_filter")]
    return lambda t: ([part(t) for part in parts], pycudnn.conv_backward_bias(t["dy"], out=t["db"]))


def torch_call(problem: pycudnn.Problem) -> Call:
    padding = [before for before, _ in problem.padding]
    geometry = (problem.stride, padding, problem.dilation, problem.transposed, problem.output_padding, problem.groups)
    if problem.direction == "forward":
        return lambda t: torch.ops.aten.convolution(t["x"], t["w"], t.get("bias"), *geometry)
    masks = {"backward_data": (True, False, False), "backward_filter": (False, True, False)}
    mask = masks.get(problem.direction, (True, True, True))
    # Of the tensor that a gradient is for, torch reads only the shape and layout.
    return lambda t: torch.ops.aten.convolution_backward(
        t["dy"], t.get("x", t.get("dx")), t.get("w", t.get("dw")), problem.y_shape[1:2], *geometry, mask
    )


def copy_time(sets: Sequence[Operands]) -> float:
    """An elementwise kernel that moves as many bytes as the pass must."""
    words = sum(tensor.nbytes for name, tensor in sets[0].items() if name not in ("bias", "db")) // 8
    return _copy_time(math.ceil(words / 4) * 4, len(sets))


@cache
def _copy_time(words: int, set_count: int) -> float:
    sources, targets = (_tensors(Operand("copied", (words,), "float32"), set_count, random=True) for _ in range(2))
    pairs = [{"source": source, "target": target} for source, target in zip(sources, targets, strict=True)]
    return device_time(lambda t: torch.neg(t["source"], out=t["target"]), pairs)


@cache
def side_stream() -> Any:
    return torch.cuda.Stream()


@cache
def _cache_filler() -> Any:
    return torch.zeros(3 * l2_bytes() // 4, device="cuda")


def device_time(call: Call, sets: Sequence[Operands]) -> float:
    """Microseconds per call: the median replay of one CUDA graph that rotates through the sets."""
    return device_times({"us": call}, sets)["us"]


def device_times(calls: Mapping[str, Call], sets: Sequence[Operands]) -> dict[str, float]:
    """The same for rivals. They take turns, since a GPU at its power limit changes its clock within milliseconds."""
    torch.cuda.synchronize()
    with torch.cuda.stream(side_stream()):
        graphs = {name: _captured(call, sets) for name, call in calls.items()}
        events: dict[str, list[Any]] = {name: [] for name in graphs}
        for index in range(_REPLAYS):
            for name, graph in graphs.items():
                if not graph.is_slow or index < _SLOW_REPLAYS:
                    # The sets of a tiny layer do not fill the cache, so they are pushed out between replays instead.
                    events[name].append(_between_events(graph.replay, evict=len(sets) == MOST_SETS))
        return {name: _median_us(events[name]) / graph.calls for name, graph in graphs.items()}


class _Graph(NamedTuple):
    replay: Callable[[], None]
    calls: int
    is_slow: bool


def _captured(call: Call, sets: Sequence[Operands]) -> _Graph:
    call(sets[0])
    once_us = _median_us([_between_events(lambda: call(sets[0]), evict=False) for _ in range(3)])
    calls = round_up(min(_ENOUGH_CALLS, math.ceil(_ENOUGH_US / once_us)), len(sets))
    # Holding the latest results makes torch's outputs rotate too.
    results: deque[Any] = deque(maxlen=len(sets))
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    try:
        results.extend(call(sets[index % len(sets)]) for index in range(calls))
    finally:
        graph.capture_end()
    return _Graph(graph.replay, calls, once_us > _SLOW_US)


def _between_events(work: Callable[[], Any], evict: bool) -> list[Any]:
    start, end = events = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
    if evict:
        _cache_filler().sum()
    start.record()
    work()
    end.record()
    return events


def _median_us(events: Sequence[Sequence[Any]]) -> float:
    torch.cuda.synchronize()
    return float(1000 * statistics.median(start.elapsed_time(end) for start, end in events))


def worst_error(problem: pycudnn.Problem, operands: Operands, tf32: bool) -> float:
    """The largest error of any element against float64, as a share of what rounding can explain."""
    rounding = torch.finfo(getattr(torch, problem.dtype)).eps
    # Besides an element's own rounding: what sums, a separate bias or TF32 add, relative to a typical element.
    spread = max(rounding, 2.0**-8 if tf32 else 2.0**-12)
    if tf32:
        # Tensor cores truncate both factors to ten bits, which shrinks every product, and so the sum, alike.
        rounding = max(rounding, 2.0**-9)
    worst = 0.0
    for name in problem_operands(problem).outputs:
        expected = in_float64(problem, name, operands)
        # A stride above the filter's size leaves most of dx without any term. Those zeros are not typical.
        typical = (expected.square().sum() / expected.count_nonzero().clamp(min=1)).sqrt()
        allowed = rounding * expected.abs() + spread * typical
        worst = max(worst, ((operands[name] - expected).abs() / allowed).nan_to_num(math.inf).max().item())
    return worst


def in_float64(problem: pycudnn.Problem, output: str, operands: Operands) -> Any:
    """`pycudnn.reference`'s sum over taps, on the GPU, where it takes milliseconds for a whole layer."""
    if output == "db":
        return operands["dy"].sum([0, *range(2, len(problem.y_shape))], dtype=torch.float64)
    result = torch.zeros(operands[output].shape, dtype=torch.float64, device="cuda")
    names = {role: role if role in operands and f"d{role}" != output else f"d{role}" for role in "xwy"}
    x, w, y = (result if name == output else operands[name].double() for name in names.values())
    image, features = (y, x) if problem.transposed else (x, y)
    by_group = (problem.groups, -1)
    for tap, in_image, in_features in _taps(problem, image.shape, features.shape):
        terms = {
            "ngc...": (image, image[in_image].unflatten(1, by_group)),
            "gkc": (w, w[tap].unflatten(0, by_group)),
            "ngk...": (features, features[in_features].unflatten(1, by_group)),
        }
        (target,) = (axes for axes, (whole, _) in terms.items() if whole is result)
        sources = [axes for axes in terms if axes != target]
        terms[target][1].add_(torch.einsum(f"{','.join(sources)}->{target}", *(terms[axes][1] for axes in sources)))
    if "bias" in operands:
        result += operands["bias"].view(-1, *[1] * (result.ndim - 2))
    return result
