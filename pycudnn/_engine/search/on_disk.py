"""Which operations have their specialised kernels in the disk cache, so that choosing them compiles nothing."""

import hashlib
from collections.abc import Mapping

from pycudnn._core.slices import Slice
from pycudnn._engine.operation import Specialization
from pycudnn._gpu import disk_cache, nvrtc
from pycudnn._gpu.device import Limits
from pycudnn.errors import UnavailableError


def key_of(specialization: Specialization | None, limits: Limits) -> str | None:
    """None if nothing can stand in for an operation's kernels."""
    if specialization is None:
        return None
    try:
        return hashlib.sha256(repr((specialization, limits, nvrtc.toolchain())).encode()).hexdigest()
    except UnavailableError:
        return None


def key_for_slices(key: str, slices: Mapping[str, Slice]) -> str:
    """Of the same kernels together with their twins that read these in place."""
    patterns = [(name, each.pattern) for name, each in slices.items()]
    return hashlib.sha256(repr((key, patterns)).encode()).hexdigest() if slices else key


def has(key: str) -> bool:
    return disk_cache.read_note(key) is not None


def note(key: str | None) -> None:
    if key is not None and not has(key):
        disk_cache.write_note(key, b"")
