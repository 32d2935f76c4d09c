"""Names the element types, whichever library they come from."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pycudnn.errors import ArgumentTypeError

FLOATS = ("float16", "bfloat16", "float32", "float64")
# Only ids, offsets and indices have these.
INTEGERS = ("int32", "int64")
ALL = FLOATS + INTEGERS
ITEMSIZE = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8, "int32": 4, "int64": 8}
# Rounding to nearest changes a value by at most this share of it.
ROUNDING = {"float16": 2.0**-11, "bfloat16": 2.0**-8, "float32": 2.0**-24, "float64": 2.0**-53}


def dtype_name(name: str, dtype: Any, allowed: Sequence[str] = FLOATS) -> str:
    """Accepts a name, or a NumPy, CuPy, JAX or torch dtype."""
    if isinstance(dtype, type):
        try:
            dtype = np.dtype(dtype)
        except TypeError:
            raise ArgumentTypeError(f"{name}={dtype!r} is not a dtype") from None
    text = str(dtype).removeprefix("torch.")
    if text not in allowed:
        raise ArgumentTypeError(f"{name}={text!r} must be {listed(allowed)}")
    return text


def array_dtype(name: str, dtype: Any) -> str:
    """Returns the checked name of the dtype of an array whose role is not known yet."""
    return dtype_name(name, dtype, ALL)


def listed(allowed: Sequence[str]) -> str:
    return f"{listed(FLOATS)}, or for indices {listed(INTEGERS)}" if allowed == ALL else f"one of {', '.join(allowed)}"


def accumulator(dtype: str) -> str:
    """Returns the type that sums are kept in."""
    return "float64" if dtype == "float64" else "float32"
