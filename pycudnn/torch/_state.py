"""The settings and counts of the process. None is per thread, since backward runs on threads of autograd's."""

import os
from dataclasses import dataclass, field
from functools import cache

import torch

from pycudnn.options import Options

_cudnn = torch.backends.cudnn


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
    deterministic = _cudnn.deterministic or torch.are_deterministic_algorithms_enabled()
    # Timing would pick differently from run to run, unless a store keeps the pick.
    timed = _cudnn.benchmark and (not deterministic or bool(os.environ.get("PYCUDNN_STORE")))
    # Reading `allow_tf32` raises once a program has used this newer spelling.
    return _options(timed, deterministic, _cudnn.conv.fp32_precision == "tf32")


@cache
def _options(timed: bool, deterministic: bool, allow_tf32: bool) -> Options:
    return Options(search="exhaustive" if timed else "heuristic", deterministic=deterministic, allow_tf32=allow_tf32)
