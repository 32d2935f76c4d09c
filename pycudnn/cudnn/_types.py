"""Makes Python classes of cuDNN's C types. Each is made when it is first needed, which keeps the import quick."""

import ctypes
from enum import IntEnum
from functools import cache
from typing import Any

from pycudnn.cudnn import _abi

_MODULE = "pycudnn.cudnn.raw"
_SCALARS = {
    "void": None,
    "char": ctypes.c_char,
    "int": ctypes.c_int,
    "unsigned": ctypes.c_uint,
    "unsigned long long": ctypes.c_ulonglong,
    "int32_t": ctypes.c_int32,
    "uint32_t": ctypes.c_uint32,
    "int64_t": ctypes.c_int64,
    "size_t": ctypes.c_size_t,
    "float": ctypes.c_float,
    "double": ctypes.c_double,
}


@cache
def ctype(c_type: str) -> Any:
    """Returns what ctypes calls a type. Every pointer is `c_void_p`, which takes addresses, arrays and `byref`."""
    if c_type.endswith("]"):
        element, size = c_type.removesuffix("]").split("[")
        return ctype(element) * int(size)
    if c_type.endswith("*") or c_type in _abi.CALLBACKS:
        return ctypes.c_void_p
    if c_type in _abi.OPAQUE:
        return ctype(_abi.OPAQUE[c_type])
    if c_type in _abi.STRUCTS:
        fields = tuple((name, ctype(member)) for name, member in _abi.STRUCTS[c_type].items())
        return type(c_type, (ctypes.Structure,), {"_fields_": fields, "__module__": _MODULE})
    return ctypes.c_int if c_type in _abi.ENUMS else _SCALARS[c_type]


def received_ctype(c_type: str) -> Any:
    """Works like `ctype` for a value that comes from C, whose text and structs can then be read."""
    if c_type == "char*":
        return ctypes.c_char_p
    return ctypes.POINTER(ctype(c_type[:-1])) if c_type[:-1] in _abi.STRUCTS else ctype(c_type)


def callback(name: str) -> Any:
    result, parameters = _abi.CALLBACKS[name]
    return ctypes.CFUNCTYPE(ctype(result), *map(received_ctype, parameters.values()))


_enums: dict[str, Any] = {}


def enum(name: str) -> Any:
    if name not in _enums:
        # Of threads that make it at once, all get the first.
        _enums.setdefault(name, IntEnum(name, _abi.ENUMS[name], module=_MODULE))
    return _enums[name]
