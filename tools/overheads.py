"""What a call costs besides device time: the host's time per call, and first calls with cold caches."""

import itertools
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, as_completed
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch

import pycudnn
from tools import layers, measuring


def report_host_times() -> None:
    torch.backends.cudnn.allow_tf32 = False  # As in the default options.
    for benchmark, (name, groups) in itertools.product((False, True), (("dense", 1), ("depthwise", 16))):
        # cuDNN's own host time depends on the engine, and in benchmark mode torch may run another than we do.
        torch.backends.cudnn.benchmark = benchmark
        for dtype, layout in (("float32", "contiguous"), ("bfloat16", "channels_last")):
            # torch keeps its first choice for a shape, whichever the mode.
            shapes = (2 + benchmark, 16, 8, 8), (16, 16 // groups, 3, 3)
            problem = pycudnn.Problem(*shapes, dtype=dtype, layout=layout, padding=1, groups=groups)
            times = _host_times(_rivals(problem))
            ratios = "".join(f"  {key} {us:5.1f} us ({us / times['F.conv2d']:.2f}x)" for key, us in times.items())
            print(f"benchmark={benchmark!s:5} {name:9} {dtype:8} {layout:13}{ratios}")


def _rivals(problem: pycudnn.Problem) -> dict[str, Callable[[], Any]]:
    x, w, y = measuring.operand_sets(problem)[0].values()
    plan, groups, conv2d, conv = pycudnn.Plan(problem), problem.groups, torch.nn.functional.conv2d, pycudnn.conv
    return {
        "F.conv2d": lambda: conv2d(x, w, padding=1, groups=groups),
        "conv": lambda: conv(x, w, padding=1, groups=groups),
        "Plan": lambda: plan(x, w, out=y),
    }


def _host_times(calls: dict[str, Callable[[], Any]], rounds: int = 31, count: int = 300) -> dict[str, float]:
    """Median microseconds of wall time per unsynchronised call. The rivals take turns, so drift hits all alike."""
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            call()
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(count):
                call()
            samples[name].append(1e6 * (time.perf_counter() - start) / count)
    return {name: statistics.median(values) for name, values in samples.items()}


def report_first_calls(cases: list[layers.Case], options: pycudnn.Options, with_torch: bool) -> None:
    """The rivals run side by side, since a shared host's speed drifts. Each has a process and caches of its own."""
    rivals = {"pycudnn": options, "torch": None} if with_torch else {"pycudnn": options}
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(len(rivals), get_context("spawn")) as pool:
        names = {pool.submit(_first_calls, cases, given, f"{folder}/{name}"): name for name, given in rivals.items()}
        for finished in as_completed(names):
            seconds = finished.result()
            print(
                f"{names[finished]:8} {len(cases)} first calls: {sum(seconds):.1f} s in all, "
                f"median {statistics.median(seconds):.2f} s, longest {max(seconds):.2f} s"
            )


def _first_calls(cases: list[layers.Case], options: pycudnn.Options | None, folder: str) -> list[float]:
    Path(folder).mkdir()
    os.environ.update(CUDA_CACHE_PATH=folder, PYCUDNN_CACHE_DIR=folder)  # Nothing has touched CUDA yet.
    torch.backends.cudnn.benchmark = True
    seconds = []
    for case in cases:
        operands = measuring.operand_sets(case.problem)[0]
        call = measuring.pycudnn_call(case.problem, options) if options else measuring.torch_call(case.problem)
        torch.cuda.synchronize()
        start = time.perf_counter()
        call(operands)
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    return seconds
