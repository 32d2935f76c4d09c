"""Checks arguments, with errors that name the argument and its value."""

import numbers
import operator
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from pycudnn.errors import ArgumentError, ArgumentTypeError

INT32_MAX = 2**31 - 1
INT64_MAX = 2**63 - 1
ADDRESS_MAX = 2**64 - 1


def integer(name: str, value: Any, low: int = 0, high: int = INT64_MAX) -> int:
    # Here and below, the usual case first: a new shape passes through these checks a hundred times.
    if type(value) is int and low <= value <= high:
        return value
    if isinstance(value, bool | np.bool_):
        raise ArgumentTypeError(f"{name}={value!r} must be an integer, not a bool")
    try:
        number = operator.index(value)
    except TypeError:
        raise ArgumentTypeError(f"{name}={value!r} must be an integer") from None
    if number < low:
        raise ArgumentError(f"{name}={number} must be at least {low}")
    if number > high:
        raise ArgumentError(f"{name}={number} must be at most {high}")
    return number


def is_sequence(value: Any) -> bool:
    """Returns True for lists, tuples, ctypes arrays and arrays with an axis, and False for text and scalars."""
    if type(value) is tuple:
        return True
    if isinstance(value, int | str | bytes | dict):
        return False
    return hasattr(value, "__len__") and hasattr(value, "__getitem__") and getattr(value, "ndim", 1) > 0


def integers(name: str, values: Any, low: int = 0, high: int = INT64_MAX) -> tuple[int, ...]:
    """Returns a checked copy, and only reads the caller's sequence."""
    if not is_sequence(values):
        raise ArgumentTypeError(f"{name}={values!r} must be a sequence of integers")
    entries = tuple(values)
    for entry in entries:
        if type(entry) is not int or not low <= entry <= high:
            break
    else:
        return entries
    try:
        return tuple(integer(f"{name}[{axis}]", entry, low, high) for axis, entry in enumerate(entries))
    except (ArgumentError, ArgumentTypeError) as error:
        raise type(error)(f"{name}={entries!r}: {error}") from None


def per_axis(name: str, value: Any, rank: int, low: int) -> tuple[int, ...]:
    if not is_sequence(value):
        return (integer(name, value, low, INT32_MAX),) * rank
    entries = integers(name, value, low, INT32_MAX)
    if len(entries) != rank:
        raise ArgumentError(f"{name}={entries} must have one entry for each of the {rank} spatial axes")
    return entries


def real(name: str, value: Any) -> float:
    if not isinstance(value, numbers.Real):
        raise ArgumentTypeError(f"{name}={value!r} must be a real number")
    try:
        return float(value)
    except OverflowError:
        raise ArgumentError(f"{name}={value!r} is too large for a float") from None


def flag(name: str, value: Any) -> bool:
    if type(value) is bool:
        return value
    if not isinstance(value, numbers.Integral | np.bool_) or value not in (0, 1):
        raise ArgumentTypeError(f"{name}={value!r} must be True or False")
    return bool(value)


def triple_of_flags(name: str, value: Any) -> tuple[bool, bool, bool]:
    if not is_sequence(value) or len(value) != 3:
        raise ArgumentError(f"{name}={value!r} must be three booleans")
    first, second, third = (flag(f"{name}[{index}]", entry) for index, entry in enumerate(value))
    return first, second, third


def outputs(out: Any, names: Sequence[str]) -> Sequence[Any]:
    """Returns an array or None for each of these results, from the `out` of a function that has several."""
    if out is None:
        return [None] * len(names)
    if not isinstance(out, tuple | list) or len(out) != len(names):
        raise ArgumentTypeError(f"out must have an array or None for each of {', '.join(names)}")
    return out


def choice(name: str, value: Any, allowed: Collection[str]) -> str:
    if not isinstance(value, str) or value not in allowed:
        raise ArgumentError(f"{name}={value!r} must be one of {', '.join(map(repr, allowed))}")
    return value


class OwnedStream(int):
    """An owned stream is a stream's handle that keeps alive the object which would destroy the stream."""

    owner: Any

    @classmethod
    def of(cls, handle: int, owner: Any) -> "OwnedStream":
        owned = cls(handle)
        owned.owner = owner
        return owned


def stream(value: Any) -> int:
    """Returns the handle of a stream given as an int or through the `__cuda_stream__` protocol."""
    if isinstance(value, OwnedStream):
        return value
    if (protocol := getattr(value, "__cuda_stream__", None)) is not None:
        _, handle = protocol() if callable(protocol) else protocol
        return OwnedStream.of(integer("stream", handle, 0, ADDRESS_MAX), value)
    if not isinstance(value, numbers.Integral):
        raise ArgumentTypeError(f"stream={value!r} must be an int or have __cuda_stream__")
    return integer("stream", value, 0, ADDRESS_MAX)
