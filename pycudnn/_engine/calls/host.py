"""Computes calls on arrays in host memory with the operation's reference."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from pycudnn._core.operands import Operands, Strided
from pycudnn._core.strides import array_at
from pycudnn._engine.calls.arguments import Arguments
from pycudnn._engine.calls.call import Call
from pycudnn._engine.operation import Operation, Values
from pycudnn.options import Options


class HostCall(Call):
    def __init__(self, operation: Operation, arguments: Arguments, results: Operands) -> None:
        super().__init__(arguments, results)
        self._operation = operation
        forms = {name: operand.strided for name, operand in results.items()} | arguments.given
        self._forms = {name: (at, forms[name]) for at, name in enumerate(arguments.arrays) if name in forms}

    def run(
        self,
        arrays: list[Any],
        addresses: list[int],
        alpha: float,
        beta: float,
        stream: int | None,
        options: Options,
        workspace: Any,
    ) -> None:
        self._guard.check(addresses)
        for at, allocate in self._to_allocate:
            addresses[at], arrays[at] = allocate(None)
        memory = {name: _view(addresses[at], form) for name, (at, form) in self._forms.items()}
        with np.errstate(all="ignore"):  # NaN and Inf are values here, as they are on the GPU.
            overwritten = {name for name, operand in self.results.items() if not operand.is_read}
            inputs = {name: _widen(view) for name, view in memory.items() if name not in overwritten}
            results = self._operation.results(inputs, alpha)
            for name in self.results:
                _narrow(results[name] + beta * _widen(memory[name]) if beta else results[name], memory[name])
        for at in self._given:
            self._kind.mark_written(arrays[at])


def _view(address: int, form: Strided) -> NDArray[Any]:
    """Returns a NumPy view of an operand. NumPy has no bfloat16, so that is seen as its bits."""
    dtype = "uint16" if form.dtype == "bfloat16" else form.dtype
    return np.empty(form.shape, dtype) if 0 in form.shape else array_at(address, form.shape, form.strides, dtype)


def _widen(view: NDArray[Any]) -> Values:
    values = (view.astype(np.uint32) << 16).view(np.float32) if view.dtype == np.uint16 else view
    return values.astype(np.float64)


def _narrow(values: Values, view: NDArray[Any]) -> None:
    if view.dtype != np.uint16:
        view[...] = values
        return
    bits = values.astype(np.float32).view(np.uint32)
    to_nearest_even = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    view[...] = np.where(np.isnan(values), 0x7FC0, to_nearest_even)
