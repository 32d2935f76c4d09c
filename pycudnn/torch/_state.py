"""The settings and counts of the process. None is per thread, since backward runs on threads of autograd's."""

import os
from dataclasses import dataclass, field
from functools import cache

import torch

from pycudnn.options import Options

# What the properties of `torch.backends.cudnn` call. Each would add a frame or two to every convolution.
is_cudnn_enabled = torch._C._get_cudnn_enabled
_is_benchmarking = torch._C._get_cudnn_benchmark
_is_cudnn_deterministic = torch._C._get_cudnn_deterministic
_is_all_deterministic = torch._C._get_deterministic_algorithms
_float32_precision = torch._C._get_fp32_precision_getter


@dataclass(slots=True)
class State:
    # Whose tensors pycudnn takes. Tests without a GPU make it "cpu", and the reference computes them.
    device_type: str = "cuda"
    is_enabled: bool = False
    # Those given to `enable`. None follows torch's flags.
    options: Options | None = None
    counts: dict[str, int] = field(default_factory=lambda: {"pycudnn": 0, "torch": 0})


STATE = State()


def stats() -> dict[str, int]:
    """How many forward and backward calls "pycudnn" has computed so far, and how many it has left to "torch"."""
    return dict(STATE.counts)


def options_from_flags() -> Options:
    deterministic = _is_cudnn_deterministic() or _is_all_deterministic()
    # Timing would pick differently from run to run, unless a store keeps the pick.
    timed = _is_benchmarking() and (not deterministic or bool(os.environ.get("PYCUDNN_STORE")))
    # Reading `allow_tf32` raises once a program has used `conv.fp32_precision`, its newer spelling.
    return _options(timed, deterministic, _float32_precision("cuda", "conv") == "tf32")


@cache
def _options(timed: bool, deterministic: bool, allow_tf32: bool) -> Options:
    return Options(search="exhaustive" if timed else "heuristic", deterministic=deterministic, allow_tf32=allow_tf32)
