"""Calls on arrays in host memory, which `pycudnn.reference` computes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pycudnn import reference
from pycudnn._arrays.kind import Kind
from pycudnn._calls.binding import Binding
from pycudnn._calls.call import Call
from pycudnn._steps.elementwise import Strided
from pycudnn._strides import array_at
from pycudnn.options import Options
from pycudnn.problem import Problem

Values = NDArray[np.float64]
# Takes the name of an output, and the inputs by name.
Evaluate = Callable[[str, Mapping[str, Values]], Values]


class HostCall(Call):
    def __init__(self, binding: Binding, names: Sequence[str], kind: Kind, compute: Evaluate) -> None:
        super().__init__(binding, names, kind, None)
        self._compute = compute
        self._outputs = tuple(binding.results)
        self._forms = {name: (names.index(name), form) for name, form in binding.memory_forms().items()}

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
        for slot, allocate in self._to_allocate:
            addresses[slot], arrays[slot] = allocate(None)
        memory = {name: _view(addresses[slot], form) for name, (slot, form) in self._forms.items()}
        with np.errstate(all="ignore"):  # NaN and Inf are values here, as they are on the GPU.
            inputs = {name: _widen(view) for name, view in memory.items() if name not in self._outputs}
            results = {name: alpha * self._compute(name, inputs) for name in self._outputs}
            for name, result in results.items():
                _narrow(result + beta * _widen(memory[name]) if beta else result, memory[name])
        for slot in self._given:
            self._mark_written((arrays[slot],))


def evaluate(p: Problem, output: str, inputs: Mapping[str, Any]) -> Values:
    """One output of a problem, from its inputs by name."""
    geometry: dict[str, Any] = {"stride": p.stride, "padding": p.padding, "dilation": p.dilation, "groups": p.groups}
    if output == "y" and p.transposed:
        return reference.conv_transpose(**inputs, output_padding=p.output_padding, **geometry)
    if output == "y":
        return reference.conv(**inputs, **geometry)
    geometry |= {"transposed": p.transposed, "output_padding": p.output_padding}
    if output == "dx":
        return reference.conv_backward_data(inputs["dy"], inputs["w"], p.x_shape, **geometry)
    if output == "dw":
        return reference.conv_backward_filter(inputs["x"], inputs["dy"], p.w_shape, **geometry)
    return reference.conv_backward_bias(inputs["dy"])


def _view(address: int, form: Strided) -> NDArray[Any]:
    """NumPy has no bfloat16, so that is seen as its bits."""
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
