"""Processes of their own, for checks that need another cuDNN or a sanitizer loaded from the start."""

import multiprocessing
import os
import subprocess
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from unittest import mock

from cuda.pathfinder import load_nvidia_dynamic_lib

from pycudnn._gpu import native


class Worker:
    """Call it with a function and its arguments. If a call kills the process, the next starts a new one."""

    def __init__(self, **environment):
        self._environment = environment
        self._pool = None

    def __call__(self, function, *arguments):
        self._pool = self._pool or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        try:
            with mock.patch.dict(os.environ, self._environment):
                future = self._pool.submit(function, *arguments)
            return future.result()
        except BrokenProcessPool:
            self.close()
            raise AssertionError("the worker died; its report is on stderr") from None

    def close(self):
        if self._pool:
            self._pool.shutdown()
        self._pool = None


def sanitizer_environment():
    # The sanitizer looks up libstdc++'s exception functions when it starts, so both are loaded first.
    commands = (["g++", f"-print-file-name={name}"] for name in ("libasan.so", "libstdc++.so"))
    libraries = (
        subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip() for command in commands
    )
    # Its dlopen ignores the caller's RUNPATH, which is how cuDNN and NVRTC find their sub-libraries.
    folders = ":".join(str(Path(load_nvidia_dynamic_lib(name).abs_path).parent) for name in ("cudnn", "nvrtc"))
    return {"LD_PRELOAD": " ".join(libraries), "ASAN_OPTIONS": "detect_leaks=0", "LD_LIBRARY_PATH": folders}


def build_sanitized_replay(folder):
    sources, target = Path(native.__file__).parent.glob("*.c"), folder / "libreplay.so"
    flags = ["-std=c11", "-O1", "-g", "-fexceptions", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    subprocess.run(["gcc", *flags, "-shared", "-fPIC", *sources, "-o", target], check=True)
    return str(target)


def build_cudnn6(folder, on_host):
    target = folder / "libcudnn.so.6"
    real = load_nvidia_dynamic_lib("cudnn").abs_path
    flags = [f'-DREAL_LIBRARY="{real}"', *["-DON_HOST"] * on_host]
    source = Path(__file__).parent / "cudnn6.c"
    subprocess.run(["cc", "-std=gnu11", "-O2", "-shared", "-fPIC", *flags, source, "-o", target, "-ldl"], check=True)
    return str(target)
