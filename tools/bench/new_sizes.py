"""Measures what a new shape costs under `pycudnn.torch.enable()`, against plain PyTorch, with default flags.

    python -m tools.bench.new_sizes steps       # training steps, each at an image size that has not come before
    python -m tools.bench.new_sizes first       # a process's first step, with cold disk caches and with warm ones
    python -m tools.bench.new_sizes calls       # single layers at new shapes
    python -m tools.bench.new_sizes memory      # what a thousand sizes leave behind
    python -m tools.bench.new_sizes settling    # how soon a loop at one size runs specialised kernels

Each rival has processes and disk caches of its own, since cuDNN remembers what it has built for either. All run at
once, on 16 cores at best: the work is bound by the host, and a shared host's speed drifts.
"""

import argparse
import itertools
import math
import os
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch

# Measure this checkout, whatever is installed.
import pycudnn.torch
from pycudnn._engine import tiering
from pycudnn.problem import LAYOUTS
from tools.bench.steps import training_step
from tools.data import results
from tools.data.results import Row

MODELS = ("mobilenetv2_100", "convnext_tiny")
_BATCH = 16
_SIDES = range(160, 417)
_LONGEST_WAIT_S = 60
# A function of the size gives x and w, and the rest of F.conv1d's or F.conv2d's arguments.
_LAYERS: dict[str, Callable[[int], tuple[tuple[int, ...], tuple[int, ...], dict[str, int]]]] = {
    "depthwise 1-D, 4 taps": lambda size: ((4, 1024, 1000 + size), (1024, 1, 4), {"padding": 3, "groups": 1024}),
    "depthwise 1-D, 31 taps": lambda size: ((16, 256, 200 + size), (256, 1, 31), {"padding": 15, "groups": 256}),
    "dense 3x3": lambda size: ((8, 64, 20 + size % 37, 20 + size // 3), (64, 64, 3, 3), {"padding": 1}),
    "dense 1x1": lambda size: ((8, 96, 20 + size % 37, 20 + size // 3), (384, 96, 1, 1), {}),
}


def _seconds(work: Callable[[], Any], wait_for_gpu: bool = True) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    work()
    if wait_for_gpu:
        torch.cuda.synchronize()
    return time.perf_counter() - start


def _trainer(name: str, layout: str, batch: int = _BATCH) -> Callable[[int, int], Callable[[], Any]]:
    """Gives the step for a height and a width."""
    import timm

    memory_format = torch.channels_last if layout == "channels_last" else torch.contiguous_format
    model = timm.create_model(name).to("cuda", memory_format=memory_format)

    def step_at(height: int, width: int) -> Callable[[], Any]:
        images = torch.randn(batch, 3, height, width, device="cuda").to(memory_format=memory_format)
        return training_step(model, images)

    return step_at


def _sizes(count: int) -> list[tuple[int, int]]:
    return random.Random(0).sample(list(itertools.product(_SIDES, _SIDES)), count)


def _step_times(name: str, layout: str, count: int, most_seconds: float) -> list[float]:
    step_at, times = _trainer(name, layout), [0.0]
    for size in _sizes(count):
        times.append(_seconds(step_at(*size)))
        if sum(times[2:]) > most_seconds:
            break
    return times[1:]


def _call_times(layer: str, layout: str) -> list[float]:
    times = []
    for size in range(101):
        x_shape, w_shape, arguments = _LAYERS[layer](size)
        x, w = (torch.randn(shape, device="cuda", dtype=torch.bfloat16) for shape in (x_shape, w_shape))
        if layout == "channels_last":
            x, w = (each.to(memory_format=torch.channels_last) for each in (x, w))
        conv = torch.nn.functional.conv1d if x.ndim == 3 else torch.nn.functional.conv2d
        times.append(_seconds(partial(conv, x, w, **arguments), wait_for_gpu=False))
    return times[1:]


def _memory_growth(name: str, layout: str, most_seconds: float) -> Row:
    deadline, step_at, mib = time.monotonic() + most_seconds, _trainer(name, layout, batch=2), []
    for size in _sizes(1000):
        step_at(*size)()
        mib.append(int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 2**20)
        if len(mib) % 100 == 0:
            print(name, layout, f"holds {mib[-1]:.0f} MiB after {len(mib)} sizes", flush=True)
        if time.monotonic() > deadline:
            break
    return {"sizes": len(mib), "first_mib": mib[0], "halfway_mib": mib[len(mib) // 2], "last_mib": mib[-1]}


def _settling(name: str, layout: str) -> Row:
    step, start = _trainer(name, layout)(224, 224), time.perf_counter()
    first = _seconds(step)
    while tiering.pending_upgrades() and time.perf_counter() - start < _LONGEST_WAIT_S:
        _seconds(step)
    return {"first_s": first, "settled_s": time.perf_counter() - start}


def _as_rival(rival: str, folder: str, work: Callable[[], Any]) -> Any:
    (caches := Path(folder, rival)).mkdir(exist_ok=True)
    os.environ.update(CUDA_CACHE_PATH=str(caches), PYCUDNN_CACHE_DIR=str(caches))  # Nothing has touched CUDA yet.
    if rival == "pycudnn":
        pycudnn.torch.enable()
    return work()


def _side_by_side(work: Callable[[], Any], folder: str, rivals: tuple[str, ...] = ("torch", "pycudnn")) -> list[Any]:
    with ProcessPoolExecutor(len(rivals), get_context("spawn"), max_tasks_per_child=1) as pool:
        return list(pool.map(partial(_as_rival, folder=folder, work=work), rivals))


def measure(kind: str, name: str, layout: str, folder: str, most_seconds: float) -> Row:
    if kind == "steps":
        # PyTorch can take seconds for each size. Both means are over the sizes that it reached.
        theirs, ours = (each[1:] for each in _side_by_side(partial(_step_times, name, layout, 51, 18), folder))
        shared = min(len(theirs), len(ours))
        torch_ms, ms = (1000 * statistics.mean(each[:shared]) for each in (theirs, ours))
        return {"sizes": shared, "torch_ms": torch_ms, "ms": ms, "all_sizes_ms": 1000 * statistics.mean(ours)}
    if kind == "first":
        cold, warm = (_side_by_side(partial(_step_times, name, layout, 1, 0), folder) for _ in range(2))
        return {"torch_cold_s": cold[0][0], "cold_s": cold[1][0], "torch_warm_s": warm[0][0], "warm_s": warm[1][0]}
    if kind == "calls":
        torch_us, us = (
            1e6 * statistics.median(each) for each in _side_by_side(partial(_call_times, name, layout), folder)
        )
        return {"torch_us": torch_us, "us": us}
    work = partial(_memory_growth, name, layout, most_seconds) if kind == "memory" else partial(_settling, name, layout)
    return dict(_side_by_side(work, folder, ("pycudnn",))[0])


def row_of(kind: str, most_seconds: float, name: str, layout: str) -> Row:
    with tempfile.TemporaryDirectory() as folder:
        return {"name": name, "layout": layout} | measure(kind, name, layout, folder, most_seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kind", choices=("steps", "first", "calls", "memory", "settling"))
    parser.add_argument("models", nargs="*", help="timm's names")
    parser.add_argument("--layout", nargs="+", choices=LAYOUTS, default=LAYOUTS)
    parser.add_argument("--seconds", type=float, default=math.inf, help="memory stops after so many")
    arguments = parser.parse_args()
    if arguments.kind == "calls" and arguments.models:
        parser.error("calls takes no models")
    if not torch.cuda.is_available():
        parser.error("it needs a GPU and a CUDA build of torch")
    names = arguments.models or (_LAYERS if arguments.kind == "calls" else MODELS)
    # PyTorch has no channels-last format for sequences.
    cases = [(name, each) for name in names for each in arguments.layout if "1-D" not in name or each == "contiguous"]
    with ThreadPoolExecutor(len(cases)) as pool:
        results.printed(pool.map(partial(row_of, arguments.kind, arguments.seconds), *zip(*cases, strict=True)))


if __name__ == "__main__":
    main()
