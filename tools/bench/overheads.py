"""What a call costs besides device time: the host's time per call, and first calls with cold caches."""

import os
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, as_completed
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import torch

import pycudnn
import pycudnn.torch
from tools.bench import measuring
from tools.bench.rivals import Rival, race
from tools.data import layers
from tools.data.results import Row

# The filter and the groups, over 16 channels.
_TINY_LAYERS = {
    "dense 3x3": ((16, 16, 3, 3), 1),
    "dense 1x1": ((16, 16, 1, 1), 1),
    "depthwise 3x3": ((16, 1, 3, 3), 16),
}


def host_times() -> list[Row]:
    """Microseconds of wall time per unsynchronised call."""
    rows = []
    for layer, (w_shape, groups) in _TINY_LAYERS.items():
        for name in list(layers.FORMATS)[:3]:
            dtype, layout = layers.FORMATS[name]
            problem = pycudnn.Problem((2, 16, 8, 8), w_shape, dtype=dtype, layout=layout, padding="same", groups=groups)
            timings = race(_rivals(problem), 21, 0.004, wait_for_gpu=False)
            rows.append({"layer": layer, "format": name} | {key: 1e6 * each.seconds for key, each in timings.items()})
            times = (f"{key} {1e6 * each.seconds:5.1f} us ({1 / each.speed_up:.2f})" for key, each in timings.items())
            print(f"{layer:13} {name:9}", *times, sep="  ", flush=True)
    return rows


def _rivals(problem: pycudnn.Problem) -> dict[str, Rival]:
    x, w, y = measuring.operand_sets(problem)[0].values()
    options, padding, groups = pycudnn.Options(allow_tf32=True), problem.padding[0][0], problem.groups
    plan, conv2d, conv = pycudnn.Plan(problem, options), torch.nn.functional.conv2d, pycudnn.conv
    return {
        "torch": Rival(lambda: conv2d(x, w, padding=padding, groups=groups)),
        "enable": Rival(lambda: conv2d(x, w, padding=padding, groups=groups), pycudnn.torch.enable),
        "conv": Rival(lambda: conv(x, w, padding=padding, groups=groups, options=options)),
        "plan": Rival(lambda: plan(x, w, out=y)),
    }


def report_first_calls(cases: list[layers.Case], options: pycudnn.Options, with_torch: bool) -> None:
    """The rivals run side by side, since a shared host's speed drifts. Each has a process and caches of its own."""
    rivals = {"pycudnn": options, "torch": None} if with_torch else {"pycudnn": options}
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(len(rivals), get_context("spawn")) as pool:
        measure = partial(_first_calls, cases, options.search == "exhaustive")
        names = {pool.submit(measure, given, f"{folder}/{name}"): name for name, given in rivals.items()}
        for finished in as_completed(names):
            seconds = finished.result()
            print(
                f"{names[finished]:8} {len(cases)} first calls: {sum(seconds):.1f} s in all, "
                f"median {statistics.median(seconds):.2f} s, longest {max(seconds):.2f} s"
            )


def _first_calls(cases: list[layers.Case], searches: bool, options: pycudnn.Options | None, folder: str) -> list[float]:
    Path(folder).mkdir()
    os.environ.update(CUDA_CACHE_PATH=folder, PYCUDNN_CACHE_DIR=folder)  # Nothing has touched CUDA yet.
    torch.backends.cudnn.benchmark = searches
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
