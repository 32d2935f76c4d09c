"""Offers every function, enum, struct and constant of cudnn.h under its C name.

A function raises `CudnnError` for a status other than success, and `NotSupportedError` if the loaded cuDNN lacks it.
"""

from typing import Any

from pycudnn.cudnn import _abi, _function, _types

_ENUM_OF = {member: name for name, members in _abi.ENUMS.items() for member in members}
# A struct that the headers never define has no Python type.
_TYPES = [*_abi.STRUCTS, *(name for name, c_type in _abi.OPAQUE.items() if c_type != "void")]

__all__ = [*_abi.FUNCTIONS, *_abi.ENUMS, *_ENUM_OF, *_TYPES, *_abi.CALLBACKS, *_abi.CONSTANTS]


def __getattr__(name: str) -> Any:
    """Makes each object when it is first asked for."""
    if name in _ENUM_OF:
        found = _types.enum(_ENUM_OF[name])[name]
    elif name in _abi.FUNCTIONS:
        found = _function.checked_function(name)
    elif name in _abi.ENUMS:
        found = _types.enum(name)
    elif name in _TYPES:
        found = _types.ctype(name)
    elif name in _abi.CALLBACKS:
        found = _types.callback(name)
    elif name in _abi.CONSTANTS:
        found = _abi.CONSTANTS[name]
    else:
        raise AttributeError(f"the headers of cuDNN {'.'.join(map(str, _abi.VERSION))} have no {name}", name=name)
    return globals().setdefault(name, found)


def __dir__() -> list[str]:
    return __all__
