"""Loads the CUDA driver on first use, and raises its failures as our errors."""

import ctypes
from functools import cache
from typing import Any

from pycudnn.errors import CudaError, OutOfMemoryError, UnavailableError

# These are statuses of the driver's functions.
_OUT_OF_MEMORY, NOT_READY = 2, 600


@cache
def bindings() -> Any:
    """Returns `cuda.bindings.driver`, initialised."""
    try:
        from cuda.bindings import driver

        (status,) = driver.cuInit(0)
    except (ImportError, RuntimeError, OSError) as error:
        raise UnavailableError(f"the NVIDIA driver (libcuda.so.1) cannot be loaded: {error}") from error
    if status:
        raise UnavailableError(f"the NVIDIA driver has no usable GPU: cuInit returned {status.name}")
    return driver


def call(name: str, *arguments: Any) -> Any:
    """Calls a driver function, checks its status and returns its one result, if it has one."""
    status, *results = getattr(bindings(), name)(*arguments)
    if status:
        raise failure(name, status)
    return results[0] if results else None


@cache
def version() -> tuple[int, int]:
    """Returns the newest CUDA that the driver supports."""
    major, rest = divmod(call("cuDriverGetVersion"), 1000)
    return major, rest // 10


def can_start_early(arch: int) -> bool:
    """Returns whether a kernel may be set up while the one before it finishes.

    CUDA calls that programmatic stream serialization. It needs Hopper, and CUDA 12.3 for a launch that is captured.
    """
    return arch >= 90 and version() >= (12, 3)


@cache
def address(name: str) -> int:
    """Returns the address of a driver function, for the replays to call."""
    bindings()
    return ctypes.cast(ctypes.CDLL("libcuda.so.1")[name], ctypes.c_void_p).value or 0


def failure(name: str, status: int) -> CudaError | OutOfMemoryError:
    kind = OutOfMemoryError if status == _OUT_OF_MEMORY else CudaError
    return kind(f"{name} returned {bindings().CUresult(status).name}")
