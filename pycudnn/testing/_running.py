"""A `Case` is one call of the function under test. Its `Outcome` comes from looking at everything afterwards."""

import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pycudnn import reference
from pycudnn._conv.task import INPUTS
from pycudnn._core.dtypes import ROUNDING
from pycudnn._core.strides import Shape, is_channels_last, is_packed
from pycudnn.testing._backends import Backend, backend_named
from pycudnn.testing._operand import Operand
from pycudnn.testing._script import import_line, script
from pycudnn.testing._storage import Storage

_REFERENCES: dict[str, Callable[..., Any]] = {
    "forward": reference.conv,
    "backward_data": reference.conv_backward_data,
    "backward_filter": reference.conv_backward_filter,
}
# Every right value is an integer, so this tells right from wrong even after an FFT. One rounding comes on top.
_TOLERANCE = 0.25


@dataclass(frozen=True)
class Outcome:
    """`status` is "right", "refused" (it raised and changed nothing), "wrong" or "mutated"."""

    case: "Case"
    status: str
    detail: str = ""
    # A program that shows a failure again.
    script: str = ""

    @property
    def ok(self) -> bool:
        return self.status in ("right", "refused")

    def __str__(self) -> str:
        return f"# {self.case}: {self.status}. {' '.join(self.detail.split())}\n{self.script}".rstrip()


@dataclass(frozen=True)
class Case:
    """Describes one call of a convolution.

    Attributes:
        operands: the direction's two inputs, and maybe "residual" and "out".
        geometry: the function's keywords.
        after: a call of the same shapes in other storage, which `run` makes first.
    """

    name: str
    direction: str
    backend: str
    operands: Mapping[str, Storage]
    result_shape: Shape
    geometry: Mapping[str, int]
    dtype: str = "float32"
    after: "Case | None" = None

    def __str__(self) -> str:
        return self.name

    def run(self, fn: Callable[..., Any], *, check_layout: bool = False) -> Outcome:
        outcome = self._outcome(fn, check_layout)
        return outcome if outcome.ok else replace(outcome, script=script(import_line(fn), self, check_layout))

    def _outcome(self, fn: Callable[..., Any], check_layout: bool) -> Outcome:
        backend = backend_named(self.backend)
        if self.after and not (earlier := self.after._outcome(fn, False)).ok and backend.fault():
            return replace(earlier, case=self)
        # With values of its own, no case passes on what an earlier one left in a workspace or in freed memory.
        rng = np.random.default_rng(zlib.crc32(self.name.encode()))
        operands = {
            name: Operand(backend, storage, self.dtype, None if name == "out" else rng)
            for name, storage in self.operands.items()
        }
        inputs, out = [operands[name] for name in INPUTS[self.direction]], operands.get("out")
        shape = () if self.direction == "forward" else (self.result_shape,)
        keywords = {**self.geometry, **{name: operands[name].array for name in operands.keys() & {"residual", "out"}}}
        result, refusal = None, ""
        try:
            result = fn(*(each.array for each in inputs), *shape, **keywords)
        except Exception as error:
            refusal = f"{type(error).__name__}: {error}"

        if fault := backend.fault():
            return Outcome(self, "wrong", f"the GPU faulted: {fault}")
        changes = {name: each.change(each is out and not refusal) for name, each in operands.items()}
        if any(changes.values()):
            return Outcome(self, "mutated", "; ".join(f"{name}: {text}" for name, text in changes.items() if text))
        if refusal:
            return Outcome(self, "refused", refusal)
        expected = _REFERENCES[self.direction](*(each.values for each in inputs), *shape, **self.geometry)
        if "residual" in operands:
            expected += operands["residual"].values
        fault = _value_fault(backend, out.array if out else result, expected, self.dtype)
        if not fault and check_layout and not out:
            fault = self._layout_fault(backend.strides(result))
        return Outcome(self, "wrong" if fault else "right", fault)

    def _layout_fault(self, strides: Shape) -> str:
        activation = self.operands[INPUTS[self.direction][0]]
        last = self.direction != "backward_filter" and is_channels_last(activation.shape, activation.strides)
        if is_packed(self.result_shape, strides, last):
            return ""
        return f"the result has strides {strides}; it should be {'channels-last' if last else 'contiguous'}"


def _value_fault(backend: Backend, result: Any, expected: Any, dtype: str) -> str:
    try:
        actual = backend.download(result).astype(np.float64)
    except (AttributeError, TypeError, ValueError):
        return f"the result is a {type(result).__name__}, not an array of the backend"
    if actual.shape != expected.shape:
        return f"the result has shape {actual.shape}, not {expected.shape}"
    if not (wrong := ~(np.abs(actual - expected) <= _TOLERANCE + ROUNDING[dtype] * np.abs(expected))).any():
        return ""
    at = tuple(map(int, np.argwhere(wrong)[0]))
    return f"{wrong.sum()} of {wrong.size} elements differ; at {at} it is {actual[at]:g}, not {expected[at]:g}"
