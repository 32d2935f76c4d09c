"""Everything that can change the outcome of a search, but for the workspace limit and verification."""

import hashlib
import os
from functools import cache
from typing import Any

from pycudnn._runtime import nvrtc
from pycudnn._runtime.device import Device
from pycudnn._runtime.source import kernel_files
from pycudnn._task import MAX_ALIGNMENT
from pycudnn.cudnn._library import library
from pycudnn.errors import UnavailableError
from pycudnn.options import Options
from pycudnn.problem import LAYOUTS, PASSES, Problem, arguments_of


def store_key(problem: Problem, options: Options, device: Device) -> dict[str, Any]:
    # Fields that a direction ignores are levelled, so that the functions and hand-made problems meet.
    described = arguments_of(problem) | {
        "w_layout": LAYOUTS[problem._w_channels_last and w_layout_matters(problem)],
        "need": problem.need if problem.direction == "backward" else None,
        "bias": problem.bias and problem.direction == "forward",
        "alignment": min(problem.alignment, MAX_ALIGNMENT),
    }
    directions = (*PASSES[1:], "backward") if problem.direction == "backward" else (problem.direction,)
    return {
        "problem": described,
        "algorithm": [options._pin(direction) for direction in directions],
        "deterministic": options.deterministic,
        "allow_tf32": options.allow_tf32,
        # Only where it is off, so that entries without the field keep their keys.
        **({} if options.allow_banded else {"allow_banded": False}),
        "NVIDIA_TF32_OVERRIDE": os.environ.get("NVIDIA_TF32_OVERRIDE"),
        "gpu": gpu_model(device),
        **versions(),
    }


def w_layout_matters(problem: Problem) -> bool:
    return problem.w_shape[1] > 1 and max(problem.w_shape[2:]) > 1


def gpu_model(device: Device) -> list[Any]:
    return [device.limits.name, device.limits.arch, device.limits.multiprocessors]


@cache
def versions() -> dict[str, Any]:
    try:
        cudnn = [str(library()), library().cudnnGetCudartVersion()]
    except UnavailableError:
        cudnn = None
    kernels = hashlib.sha256(repr(kernel_files()).encode()).hexdigest()[:16]
    return {"cudnn": cudnn, "nvrtc": list(nvrtc.version()), "kernels": kernels}
