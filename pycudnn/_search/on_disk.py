"""Which operations have their specialised kernels in the disk cache, so that choosing them compiles nothing."""

import hashlib

from pycudnn._ops.operation import Operation
from pycudnn._runtime import disk_cache, nvrtc
from pycudnn._runtime.device import Limits
from pycudnn.errors import UnavailableError
from pycudnn.options import Options


def key_of(operation: Operation, options: Options, limits: Limits) -> str | None:
    """None if nothing can stand in for the operation's kernels."""
    if (specialization := operation.specialization(options)) is None:
        return None
    try:
        return hashlib.sha256(repr((specialization, limits, nvrtc.toolchain())).encode()).hexdigest()
    except UnavailableError:
        return None


def has(key: str) -> bool:
    return disk_cache.read_note(key) is not None


def note(key: str | None) -> None:
    if key is not None and not has(key):
        disk_cache.write_note(key, b"")
