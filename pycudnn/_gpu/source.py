"""Describes what goes into NVRTC and what comes out."""

import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

KERNELS = Path(__file__).parents[1] / "_kernels"
C_TYPES = {"float16": "Half", "bfloat16": "BFloat16", "float32": "float", "float64": "double"}
C_TYPES |= {"int32": "int", "int64": "long long"}

Constant = int | str | tuple[int, ...]


@dataclass(frozen=True)
class Source:
    """A source is the kernel `name` of the file <name>.cu in _kernels, specialised by macros."""

    name: str
    text: str

    @classmethod
    def of(cls, name: str, **constants: Constant) -> "Source":
        defines = "".join(f"#define {macro} {_macro_text(value)}\n" for macro, value in constants.items())
        return cls(name, f'{defines}#include "{name}.cu"\n')

    @property
    def is_small(self) -> bool:
        """Returns whether it compiles so quickly that a call may wait for it, as those that all families share do."""
        return (KERNELS / "common" / f"{self.name}.cu").exists()

    def files(self) -> dict[str, str]:
        """Returns what it includes, directly or not."""
        found: dict[str, str] = {}
        texts = [self.text]
        while texts:
            for name in re.findall(r'#include ["<](.+)[">]', texts.pop()):
                if name not in found:
                    texts.append(found.setdefault(name, kernel_files()[name]))
        return found


class Binary(NamedTuple):
    cubin: bytes
    registers: int
    # Spills and register arrays that went to memory.
    local_bytes: int


@cache
def kernel_files() -> dict[str, str]:
    """Returns the text of each source by its file's name, which is unique across the folders."""
    return {path.name: path.read_text(encoding="utf-8") for path in sorted(KERNELS.glob("*/*.cu*"))}


def _macro_text(value: Constant) -> str:
    if isinstance(value, tuple):
        return ", ".join(map(_macro_text, value))
    return value if isinstance(value, str) else str(int(value))
