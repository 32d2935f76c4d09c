"""Keeps rankings on disk beside the kernels. Making one takes as long as a hundred calls of a layer."""

import hashlib
import json
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from typing import Any, Protocol, TypeVar

from pycudnn._gpu import disk_cache
from pycudnn._gpu.readiness import check_may_compile
from pycudnn._gpu.source import kernel_files


class Parameterized(Protocol):
    @property
    def parameters(self) -> list[Any]: ...


Variant = TypeVar("Variant", bound=Parameterized)


def cached_on_disk(
    facts: object, rank: Callable[[], Iterable[Variant]], from_parameters: Callable[[list[Any]], Variant]
) -> tuple[Variant, ...]:
    key = hashlib.sha256(repr((fingerprint(), facts)).encode()).hexdigest()
    if (stored := disk_cache.read_ranking(key)) is not None:
        return tuple(map(from_parameters, json.loads(stored)))
    check_may_compile(key)
    ranked = tuple(rank())
    disk_cache.write_ranking(key, json.dumps([each.parameters for each in ranked]).encode())
    return ranked


@cache
def fingerprint() -> str:
    """Hashes the code that ranks and the code that is compiled, so that only the code that wrote a ranking reads it."""
    texts = [each.read_bytes() for each in sorted(Path(__file__).parent.rglob("*.py"))]
    return hashlib.sha256(b"".join(texts) + "".join(kernel_files().values()).encode()).hexdigest()
