"""What goes into NVRTC and what comes out."""

import re
from dataclasses import dataclass
from functools import cache
from importlib import resources
from typing import NamedTuple

C_TYPES = {"float16": "Half", "bfloat16": "BFloat16", "float32": "float", "float64": "double"}
C_TYPES |= {"int32": "int", "int64": "long long"}

Constant = int | str | tuple[int, ...]


@dataclass(frozen=True)
class Source:
    """The kernel `name` of _kernels/<name>.cu, specialised by macros."""

    name: str
    text: str

    @classmethod
    def of(cls, name: str, **constants: Constant) -> "Source":
        defines = "".join(f"#define {macro} {_spelled(value)}\n" for macro, value in constants.items())
        return cls(name, f'{defines}#include "{name}.cu"\n')

    def files(self) -> dict[str, str]:
        """What it includes, directly or not."""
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
    folder = resources.files("pycudnn") / "_kernels"
    names = sorted(entry.name for entry in folder.iterdir() if entry.name.endswith((".cu", ".cuh")))
    return {name: (folder / name).read_text(encoding="utf-8") for name in names}


def _spelled(value: Constant) -> str:
    if isinstance(value, tuple):
        return ", ".join(map(_spelled, value))
    return value if isinstance(value, str) else str(int(value))
