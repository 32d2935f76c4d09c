"""This module gathers the facts for `pycudnn doctor`.

Each probe runs in a process of its own: a broken cuDNN may abort, and whichever copy loads first serves everyone.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path
from typing import Any

import pycudnn
from pycudnn._cuda import driver
from pycudnn._gpu import disk_cache, native, nvrtc
from pycudnn._gpu.gpu import gpu
from pycudnn.cudnn._library import library
from pycudnn.errors import UnavailableError
from pycudnn.plan import DESCRIBED_H100

Facts = dict[str, Any]

_TIMEOUT_SECONDS = 180
_VARIABLES = ("CUDA_VISIBLE_DEVICES", "CUDNN_ERRATA_JSON_FILE", "LD_LIBRARY_PATH", "NVIDIA_TF32_OVERRIDE")
_PACKAGES = re.compile(r"nvidia-cudnn-cu\d+|nvidia-cuda-nvrtc(-cu\d+)?|cuda-bindings|cuda-pathfinder|torch")


def gather() -> Facts:
    """Runs every probe. The facts of one that fails are {"error": why}."""
    packages = _packages()
    has_cuda_torch = "torch" in packages and not packages["torch"]["version"].endswith("+cpu")
    names = [name for name in _PROBES if name != "torch" or has_cuda_torch]
    with ThreadPoolExecutor(len(names)) as pool:
        found = dict(zip(names, pool.map(_in_a_process, names), strict=True))
    variables = {
        name: value for name, value in sorted(os.environ.items()) if name.startswith("PYCUDNN_") or name in _VARIABLES
    }
    found["replay"] = _caught(lambda: {"file": native.require()._name})
    return {"torch": None, **found, "packages": packages, "kernel_cache": _kernel_cache(), "environment": variables}


def _in_a_process(name: str) -> Facts:
    with tempfile.TemporaryDirectory() as scratch:
        # With an empty cache and store, the self-test really compiles and really chooses.
        fresh = {"PYCUDNN_CACHE_DIR": scratch, "PYCUDNN_STORE": "", "PYTHONPATH": os.pathsep.join(sys.path)}
        answer = Path(scratch, "answer")
        command = [sys.executable, "-P", "-c", f"import {__name__} as probes; probes.answer()", name, str(answer)]
        try:
            child = subprocess.run(command, capture_output=True, env=os.environ | fresh, timeout=_TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            return {"error": f"it did not finish in {_TIMEOUT_SECONDS} s"}
        if answer.exists():
            return dict(json.loads(answer.read_bytes()))
    last_line = (child.stderr or child.stdout).decode(errors="replace").strip().splitlines()[-1:]
    return {"error": ": ".join([f"the process died with status {child.returncode}", *last_line])}


def answer() -> None:
    """Runs one probe in the child process. The answer goes to a file, since libraries may print anything."""
    name, file = sys.argv[1:]
    Path(file).write_text(json.dumps(_caught(_PROBES[name])), encoding="utf-8")


def _caught(probe: Callable[[], Facts]) -> Facts:
    try:
        return probe()
    except Exception as error:
        return {"error": " ".join(str(error).split()) or type(error).__name__}


def _loaded(prefix: str) -> list[str]:
    """Returns the paths of this process's shared libraries whose names start with the prefix."""
    lines = Path("/proc/self/maps").read_text(errors="replace").splitlines()
    paths = {line.split(maxsplit=5)[-1] for line in lines}
    return sorted(path for path in paths if Path(path).name.startswith(prefix))


def _driver() -> Facts:
    limits = [gpu(index).limits for index in range(driver.call("cuDeviceGetCount"))]
    return {
        "cuda": list(driver.version()),
        "file": next(iter(_loaded("libcuda.so")), None),
        "gpus": [{"name": each.name, "arch": each.arch, "multiprocessors": each.multiprocessors} for each in limits],
    }


def _cudnn() -> Facts:
    major, rest = divmod(library().cudnnGetCudartVersion(), 1000)
    return {"version": str(library()), "cuda": [major, rest // 10], "file": next(iter(_loaded("libcudnn.so")), None)}


def _nvrtc() -> Facts:
    return {"cuda": list(nvrtc.version()), "file": next(iter(_loaded("libnvrtc.so")), None)}


def _torch() -> Facts:
    import torch

    if not torch.version.cuda:
        return {"version": torch.__version__, "cuda": None}
    # This raises if the cuDNN that loads does not suit the one that torch was built for.
    torch.backends.cudnn.version()
    return {
        "version": torch.__version__,
        "cuda": [int(part) for part in torch.version.cuda.split(".")[:2]],
        "file": next(iter(_loaded("libcudnn.so")), None),
    }


def _self_test() -> Facts:
    """Builds one small problem for our kernels and one for cuDNN, and verifies them if there is a GPU."""
    try:
        device: int | str = gpu().index
    except UnavailableError:
        device = DESCRIBED_H100

    def attempt(family: str, groups: int) -> Facts:
        problem = pycudnn.Problem((2, 8, 12, 12), (8, 8 // groups, 3, 3), dtype="float32", padding=1, groups=groups)
        options = pycudnn.Options(algorithm=family, verify=True, time_budget=0)
        results = pycudnn.search(problem, options, device=device)
        if bad := [each for each in results if each.status == "wrong"] or [results[0]] * (results[0].status != "ok"):
            name, status, reason = bad[0].name, bad[0].status, " ".join(bad[0].reason.split())
            return {"error": f"{name}: {status}: {reason}", "status": status}
        return {"candidate": results[0].name}

    ours = _caught(lambda: attempt("depthwise", 8))
    theirs = _caught(lambda: attempt("graph" if library().version >= (8,) else "fixed", 1))
    return {"ran": device != DESCRIBED_H100, "kernels": ours, "cudnn": theirs, "cudnn_files": _loaded("libcudnn")}


_PROBES = {"driver": _driver, "cudnn": _cudnn, "nvrtc": _nvrtc, "torch": _torch, "self_test": _self_test}


def _packages() -> Facts:
    found: Facts = {}
    for package in metadata.distributions():
        name = re.sub(r"[-_.]+", "-", package.metadata["Name"] or "").lower()
        if _PACKAGES.fullmatch(name) and name not in found:
            found[name] = {"version": package.version or "", "missing_files": _missing_libraries(package)}
    return dict(sorted(found.items()))


def _missing_libraries(package: metadata.Distribution) -> int:
    # `Distribution.files` leaves out the very files that are gone.
    listed = (line.partition(",")[0] for line in (package.read_text("RECORD") or "").splitlines())
    return sum(not Path(str(package.locate_file(name))).exists() for name in listed if ".so." in name)


def _kernel_cache() -> Facts:
    def try_writing() -> Facts:
        folder = disk_cache.folder().absolute()
        nearest = next(each for each in (folder, *folder.parents) if each.exists())
        if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            return {"error": f"{folder} cannot be written"}
        return {"folder": str(folder)}

    return _caught(try_writing)
