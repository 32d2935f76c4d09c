"""Everything that can change the outcome of a search, but for the workspace limit and verification."""

import hashlib
import os
from functools import cache
from typing import Any

from pycudnn._ops.operation import Operation
from pycudnn._runtime import nvrtc
from pycudnn._runtime.device import Device
from pycudnn._runtime.source import kernel_files
from pycudnn.cudnn._library import library
from pycudnn.errors import UnavailableError
from pycudnn.options import Options


def store_key(operation: Operation, options: Options, device: Device) -> dict[str, Any]:
    return {
        **(operation.store_key(options) or {}),
        "deterministic": options.deterministic,
        "allow_tf32": options.allow_tf32,
        # Only where it is off, so that entries without the field keep their keys.
        **({} if options.allow_banded else {"allow_banded": False}),
        "NVIDIA_TF32_OVERRIDE": os.environ.get("NVIDIA_TF32_OVERRIDE"),
        "gpu": gpu_model(device),
        **versions(),
    }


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
