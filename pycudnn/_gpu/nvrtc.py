"""Compiles kernels with NVRTC, through the disk cache. Needs no GPU."""

import hashlib
import logging
import os
import re
import threading
import weakref
from functools import cache
from pathlib import Path
from typing import Any

from pycudnn._gpu import disk_cache
from pycudnn._gpu.readiness import check_may_compile
from pycudnn._gpu.source import Binary, Source
from pycudnn.errors import CudaError, NotSupportedError, UnavailableError

# Code for a Tegra runs on no other chip.
_TEGRAS = (53, 62, 72, 87, 101)
_MOST_LOG_LINES = 6

_compiling = weakref.WeakValueDictionary[str, threading.RLock]()
os.register_at_fork(after_in_child=_compiling.clear)


def compile_kernel(source: Source, arch: int) -> Binary:
    options = [f"--gpu-architecture=sm_{target(arch)}", "--std=c++17", "--device-as-default-execution-space"]
    key = hashlib.sha256(repr((toolchain(), options, source.text, source.files())).encode()).hexdigest()
    if (binary := disk_cache.read(key)) is not None:
        return binary
    if not source.is_small:
        check_may_compile(key)
    # A thread that wants what another is compiling waits for that.
    with _compiling.setdefault(key, threading.RLock()):
        if (binary := disk_cache.read(key)) is None:
            binary = _compile(source, options)
            disk_cache.write(key, binary)
    return binary


@cache
def target(arch: int) -> int:
    """Returns the architecture to compile for.

    A GPU that NVRTC does not know gets an earlier one of its major version.
    """
    known: list[int] = _call("nvrtcGetSupportedArchs")
    if arch in known:
        return arch
    if earlier := [each for each in known if arch // 10 * 10 <= each < arch and each not in _TEGRAS]:
        return max(earlier)
    major, minor = version()
    age = "an older" if arch < min(known) else "a newer"
    raise NotSupportedError(f"NVRTC {major}.{minor} cannot compile for sm_{arch}; that needs {age} CUDA")


def version() -> tuple[int, int]:
    _, major, minor = _bindings().nvrtcVersion()
    return major, minor


@cache
def _bindings() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError, OSError) as error:
        raise UnavailableError(
            f"NVRTC (libnvrtc.so) cannot be loaded. Install pycudnn's cu12 or cu13 extra or a CUDA build "
            f"of torch. The cause: {error}"
        ) from error
    return nvrtc


@cache
def toolchain() -> tuple[int, ...]:
    """Identifies the compiler. NVRTC does not report its patch level, so the size of its file tells those apart."""
    return *version(), library_file().stat().st_size


def library_file() -> Path:
    from cuda import pathfinder

    return Path(pathfinder.load_nvidia_dynamic_lib("nvrtc").abs_path)


def _compile(source: Source, options: list[str]) -> Binary:
    # The register count comes from the log, which a hit in NVRTC's own cache would leave empty.
    options = [*options, "--ptxas-options=-v", *["--no-cache"] * (version() >= (12, 9))]
    # Leaving out textures and the device runtime changes no code, and halves the time of a small kernel.
    options += ["--minimal"] * (version() >= (12, 4))
    names, texts = ([text.encode() for text in column] for column in zip(*source.files().items(), strict=True))
    program = _call("nvrtcCreateProgram", source.text.encode(), b"config.cu", len(names), texts, names)
    try:
        (status,) = _bindings().nvrtcCompileProgram(program, len(options), [text.encode() for text in options])
        log = _fetch(program, "ProgramLog").decode(errors="replace").rstrip("\0")
        registers = re.search(r"Used (\d+) registers", log)
        stack = re.search(r"(\d+) bytes stack frame", log)
        if status or not registers or not stack:
            logging.getLogger("pycudnn").debug("under %s, NVRTC did not compile\n%s%s", options, source.text, log)
            beginning = "\n".join(log.strip().splitlines()[:_MOST_LOG_LINES])
            raise CudaError(f"NVRTC returned {status.name} for {source.name}.cu: {beginning}")
        return Binary(_fetch(program, "CUBIN"), int(registers[1]), int(stack[1]))
    finally:
        _call("nvrtcDestroyProgram", program)


def _fetch(program: Any, what: str) -> bytes:
    buffer = bytearray(_call(f"nvrtcGet{what}Size", program))
    _call(f"nvrtcGet{what}", program, buffer)
    return bytes(buffer)


def _call(name: str, *arguments: Any) -> Any:
    status, *results = getattr(_bindings(), name)(*arguments)
    if status:
        raise CudaError(f"{name} returned {status.name}")
    return results[0] if results else None
