"""Wraps a C function of cuDNN's in checks of the arguments that ctypes would pass on in silence."""

import ctypes
import inspect
import numbers
from collections.abc import Callable
from typing import Any

from pycudnn._core import checks
from pycudnn.cudnn import _abi
from pycudnn.cudnn._library import library
from pycudnn.cudnn._resource import Resource
from pycudnn.cudnn._types import ctype
from pycudnn.errors import ArgumentError, ArgumentTypeError

_REALS = (ctypes.c_float, ctypes.c_double)


def checked_function(name: str) -> Callable[..., Any]:
    """Returns the function of that name. cuDNN is not loaded until it is called."""
    result, parameters = _abi.FUNCTIONS[name]

    def function(*arguments: Any) -> Any:
        if len(arguments) != len(parameters):
            raise ArgumentTypeError(f"{function.__doc__} takes {len(parameters)} arguments, not {len(arguments)}")
        if "Destroy" in name and isinstance(arguments[0], Resource):
            raise ArgumentError(f"a {type(arguments[0]).__name__} destroys itself: call its close(), not {name}")
        try:
            checked = [*map(_checked, parameters, parameters.values(), arguments)]
        except (ArgumentError, ArgumentTypeError) as error:
            raise type(error)(f"{name}: {error}") from None
        returned = getattr(library(), name)(*checked)
        if "Destroy" in name and returned:
            raise library().error(name, returned)
        return returned

    function.__module__, function.__name__, function.__qualname__ = "pycudnn.cudnn.raw", name, name
    function.__doc__ = f"{result} {name}({', '.join(f'{c_type} {each}' for each, c_type in parameters.items())})"
    named = [inspect.Parameter(each, inspect.Parameter.POSITIONAL_ONLY) for each in parameters]
    vars(function)["__signature__"] = inspect.Signature(named)
    return function


def _checked(name: str, c_type: str, value: Any) -> Any:
    kind = ctype(c_type)
    if kind is ctypes.c_void_p:
        return _checked_pointer(name, c_type, value)
    if isinstance(value, ctypes._SimpleCData):
        value = value.value
    if kind in _REALS:
        return checks.real(name, value)
    count = 1 << 8 * ctypes.sizeof(kind)
    low = -count // 2 if kind(-1).value < 0 else 0
    # C takes a bool for a flag.
    return checks.integer(name, int(value) if isinstance(value, bool) else value, low, low + count - 1)


def _checked_pointer(name: str, c_type: str, value: Any) -> Any:
    if isinstance(value, Resource):
        value._require_open(name)
    elif c_type == "cudaStream_t" and hasattr(value, "__cuda_stream__"):
        return checks.stream(value)
    elif isinstance(value, numbers.Integral):
        return checks.integer(name, value, 0, checks.ADDRESS_MAX)
    try:
        # ctypes would pass a str as wide characters.
        ctypes.c_void_p.from_param(NotImplemented if isinstance(value, str) else value)
    except TypeError:
        raise ArgumentTypeError(f"{name}={value!r} must be an address, None, a ctypes array or byref(...)") from None
    needed = ctype(c_type[:-1]) if c_type.endswith("*") else None
    if needed and (given := _pointed_to(value)) and _form(given) != _form(needed):
        raise ArgumentTypeError(
            f"{name} has the type {c_type}, so it must point to {needed.__name__}, not {given.__name__}"
        )
    return value


def _pointed_to(value: Any) -> Any:
    """Returns the type of the elements behind `byref`, a typed pointer or an array, and None for the rest."""
    if isinstance(value, ctypes._Pointer | ctypes.Array):
        return value._type_
    target = getattr(value, "_obj", None)
    return None if target is None else target._type_ if isinstance(target, ctypes.Array) else type(target)


def _form(kind: Any) -> tuple[int, bool]:
    return ctypes.sizeof(kind), issubclass(kind, _REALS)
