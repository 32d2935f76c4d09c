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


class Spelled(Protocol):
    @property
    def spelling(self) -> list[Any]: ...


Variant = TypeVar("Variant", bound=Spelled)


def remembered(
    facts: object, rank: Callable[[], Iterable[Variant]], from_spelling: Callable[[list[Any]], Variant]
) -> tuple[Variant, ...]:
    key = hashlib.sha256(repr((fingerprint(), facts)).encode()).hexdigest()
    if (note := disk_cache.read_note(key)) is not None:
        return tuple(map(from_spelling, json.loads(note)))
    check_may_compile(key)
    ranked = tuple(rank())
    disk_cache.write_note(key, json.dumps([each.spelling for each in ranked]).encode())
    return ranked


@cache
def fingerprint() -> str:
    """Of the code that ranks and the code that is compiled. A note is read only by the code that wrote it."""
    texts = [each.read_bytes() for each in sorted(Path(__file__).parent.rglob("*.py"))]
    return hashlib.sha256(b"".join(texts) + "".join(kernel_files().values()).encode()).hexdigest()
