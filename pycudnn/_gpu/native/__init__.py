"""Loads the library that pip compiles from the C files beside this one, if there is a C compiler."""

import ctypes
import os
from ctypes import c_int64, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

from pycudnn.errors import UnavailableError

FILE = Path(__file__).with_name("libreplay.abi3.so")
# replay.c has the same number. Both change with any struct or function that they share.
INTERFACE = 9
REMEDY = "Install a C compiler, such as gcc, and then install pycudnn again."

_FUNCTIONS: dict[str, tuple[Any, Any]] = {
    "new_queue": (c_void_p, ()),
    # It is given an array and bytes, which ctypes passes fastest as they are.
    "run": (c_int64, None),
    "keep": (None, (c_void_p,)),
    "forget": (None, (c_void_p,)),
    "xla_add": (None, (c_void_p,)),
    "register_kernel": (ctypes.c_int, (ctypes.c_int, *[ctypes.c_char_p] * 3, c_void_p)),
}


def is_turned_off() -> bool:
    return os.environ.get("PYCUDNN_NATIVE") == "0"


def library() -> ctypes.CDLL | None:
    """Returns the C library, or None if Python replays the programs."""
    return None if isinstance(loaded := _load(), str) else loaded


def require() -> ctypes.CDLL:
    if isinstance(loaded := _load(), str):
        raise UnavailableError(loaded)
    return loaded


@cache
def _load() -> ctypes.CDLL | str:
    """Returns the C library, or the reason why there is none."""
    if is_turned_off():
        return "PYCUDNN_NATIVE=0 turns the C replay off"
    if not FILE.exists():
        return "the C replay was not built when pycudnn was installed"
    try:
        loaded = ctypes.CDLL(str(FILE))
    except OSError as error:
        return f"the C replay cannot be loaded: {error}"
    if ctypes.c_int.in_dll(loaded, "pycudnn_interface").value != INTERFACE:
        return "the C replay was built from another version of pycudnn"
    for name, (result, parameters) in _FUNCTIONS.items():
        function = getattr(loaded, f"pycudnn_{name}")
        function.restype, function.argtypes = result, parameters
    return loaded
