"""Says which binaries must be verified before they are used, and what became of those that were.

A verdict lies beside the binary in the disk cache. In format 1 its content is "right", or "wrong: " and the reason, in
UTF-8. It is about one binary on one model of card, or about several that failed together.
"""

import hashlib
from collections.abc import Iterable

from pycudnn._core.cache import Cache
from pycudnn._gpu import disk_cache
from pycudnn._gpu.device import Limits

# The architectures that the GPU tests have run on, each with the compiler as a cubin names it.
TESTED = ((90, b"release 13.0, V13.0.88"),)
_RIGHT, _WRONG = "right", "wrong: "

_known = Cache[str](4096, "verdicts")


def key_of(cubin: bytes, limits: Limits) -> str | None:
    """Returns None for a binary that needs no verdict."""
    if any(arch == limits.arch and compiler in cubin for arch, compiler in TESTED):
        return None
    return hashlib.sha256(f"{limits.name} sm_{limits.arch}\0".encode() + cubin).hexdigest()


def joint_key(keys: Iterable[str]) -> str:
    """Returns the key of several binaries together. That of a single one is its own."""
    first, *others = distinct = sorted(set(keys))
    return hashlib.sha256("".join(distinct).encode()).hexdigest() if others else first


def has_passed(key: str) -> bool:
    return _verdict(key) == _RIGHT


def fault_of(key: str) -> str | None:
    """Returns why it failed, if it did."""
    verdict = _verdict(key)
    return verdict.removeprefix(_WRONG) if verdict.startswith(_WRONG) else None


def record(key: str, fault: str | None) -> None:
    _known.put(key, verdict := _RIGHT if fault is None else _WRONG + fault)
    disk_cache.write_verdict(key, verdict.encode())


def _verdict(key: str) -> str:
    """Returns the verdict, which is empty if there is none yet."""
    if (verdict := _known.get(key)) is None and (content := disk_cache.read_verdict(key)):
        _known.put(key, verdict := content.decode())
    return verdict or ""
