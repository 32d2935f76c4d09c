"""Finds libcudnn, loads it on first use, and binds its functions with their status checks."""

import contextlib
import ctypes
import os
import sys
from collections.abc import Callable, Iterable
from ctypes import c_void_p
from functools import cache
from pathlib import Path
from typing import Any

from pycudnn.cudnn import _abi
from pycudnn.cudnn._status import CudnnError, error_class
from pycudnn.cudnn._types import ctype, received_ctype
from pycudnn.errors import NotSupportedError, UnavailableError

Version = tuple[int, int, int]

_SONAMES = tuple(f"libcudnn.so.{major}" for major in (9, 8, 7, 6))
_OLDEST = (6, 0, 0)

# Removed in cuDNN 8, so no header that can be had declares them. They are cuDNN 6's only heuristic.
_OLD_HEURISTIC = {
    **dict.fromkeys(("handle", "first", "second", "convDesc", "result"), "void*"),
    "preference": "int",
    "memoryLimitInBytes": "size_t",
    "algo": "int*",
}
_FUNCTIONS = _abi.FUNCTIONS | {
    f"cudnnGetConvolution{name}Algorithm": ("cudnnStatus_t", _OLD_HEURISTIC)
    for name in ("Forward", "BackwardData", "BackwardFilter")
}


class Library:
    """A library is a loaded cuDNN. Its functions are attributes, which are bound on first use and raise on failure."""

    def __init__(self, shared_object: ctypes.CDLL) -> None:
        self._shared_object = shared_object
        if not hasattr(shared_object, "cudnnGetVersion"):
            raise UnavailableError(f"{shared_object._name} is not cuDNN: it has no cudnnGetVersion")
        number = self.cudnnGetVersion()
        major, rest = divmod(number, 10000 if number >= 90000 else 1000)
        self.version: Version = (major, *divmod(rest, 100))
        if self.version < _OLDEST:
            raise UnavailableError(f"{shared_object._name} is cuDNN {self}; the oldest supported is 6")

    def __str__(self) -> str:
        return ".".join(map(str, self.version))

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name not in _FUNCTIONS:
            raise AttributeError(name)
        function = self._unchecked(name)
        # A finaliser must run no Python code, and has nobody to report a failure to.
        if _FUNCTIONS[name][0] == "cudnnStatus_t" and "Destroy" not in name:
            function.errcheck = self._check
        setattr(self, name, function)
        return function  # type: ignore[no-any-return]

    @cache  # noqa: B019 (a library is never unloaded)
    def address(self, name: str) -> int:
        return ctypes.cast(self._unchecked(name), c_void_p).value or 0

    def _unchecked(self, name: str) -> Any:
        result, parameters = _FUNCTIONS[name]
        try:
            function = self._shared_object[name]
        except AttributeError:
            raise NotSupportedError(f"cuDNN {self} has no {name}") from None
        function.restype = received_ctype(result)
        function.argtypes = tuple(map(ctype, parameters.values()))
        return function

    def error(self, call: str, status: int) -> CudnnError:
        status_name = self.cudnnGetErrorString(status).decode()
        return error_class(status)(call, status, status_name, self._last_error())

    def _check(self, status: int, function: Any, _arguments: Any) -> int:
        if status:
            raise self.error(function.__name__, status)
        return status

    def _last_error(self) -> str:
        if self.version < (9,):
            return ""
        buffer = ctypes.create_string_buffer(2048)
        self.cudnnGetLastErrorString(buffer, len(buffer))
        return " ".join(buffer.value.decode(errors="replace").split())


@cache
def library() -> Library:
    if not (path := os.environ.get("PYCUDNN_LIBRARY")):
        return Library(_find())
    try:
        named = Library(ctypes.CDLL(path))
    except OSError as error:
        raise UnavailableError(f"PYCUDNN_LIBRARY={path!r} cannot be loaded: {error}") from None
    if (folder := Path(path).absolute().parent).match("nvidia/cudnn/lib"):
        _load_what_a_wheel_needs(folder, named.cudnnGetCudartVersion() // 1000)
    return named


def version() -> Version:
    """Returns the version of the cuDNN in use, as (major, minor, patch)."""
    return library().version


def _load_what_a_wheel_needs(folder: Path, cuda: int) -> None:
    """Loads cuBLASLt and NVRTC. cuDNN's wheel looks for them only beside itself, and aborts without the first."""
    wheels = [folder.parents[1], *(Path(each, "nvidia") for each in sys.path)]

    def load(soname: str) -> ctypes.CDLL | None:
        files = (str(file) for each in wheels for file in each.glob(f"*/lib/{soname}"))
        return _first_of([soname], os.RTLD_NOLOAD) or _first_of([*files, soname])

    load(f"libnvrtc.so.{cuda}")
    if not load(f"libcublasLt.so.{cuda}"):
        raise UnavailableError(
            f"the cuDNN in {str(folder)!r} needs cuBLAS {cuda}, which is neither beside it nor in this environment. "
            "Install that cuDNN again with its dependencies, or take the build for this environment's CUDA"
        )


def _find() -> ctypes.CDLL:
    # A copy that is already loaded comes first: a second one would share its sub-libraries.
    found = _first_of(_SONAMES, os.RTLD_NOLOAD) or _from_wheel() or _first_of(_SONAMES)
    if found is None:
        raise UnavailableError(
            f"cuDNN was not found (looked for {', '.join(_SONAMES)}). Install pycudnn's cu12 or cu13 extra "
            "or a CUDA build of torch, or set PYCUDNN_LIBRARY to the library's file"
        )
    return found


def _first_of(names: Iterable[str], mode: int = os.RTLD_LOCAL) -> ctypes.CDLL | None:
    for name in names:
        with contextlib.suppress(OSError):
            return ctypes.CDLL(name, mode)
    return None


def _from_wheel() -> ctypes.CDLL | None:
    from cuda import pathfinder

    try:
        return ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib("cudnn").abs_path)
    except (pathfinder.DynamicLibNotFoundError, OSError):
        return None
