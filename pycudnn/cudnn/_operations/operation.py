"""Defines what all operations of a graph share."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from pycudnn._core.strides import Shape, is_packed, overlaps_itself
from pycudnn.cudnn._backend import Descriptor
from pycudnn.cudnn._tensor import GRAPH_DATA_TYPES, Scalar, Tensor
from pycudnn.errors import ArgumentError, ArgumentTypeError


class Operation(ABC):
    """An operation reads `inputs` and writes `results`. It is a value, and owns nothing."""

    # The numbers that cuDNN takes as tensors, by name.
    _scalars: Mapping[str, Scalar] = {}

    def __init__(self, inputs: Mapping[str, Any], results: Mapping[str, Any]) -> None:
        self._named: dict[str, Tensor] = {**inputs, **results}
        for name, tensor in self._named.items():
            if not isinstance(tensor, Tensor):
                raise ArgumentTypeError(f"{name}={tensor!r} must be a cudnn.Tensor")
        self._inputs: tuple[Tensor, ...] = tuple(inputs.values())
        self._results: tuple[Tensor, ...] = tuple(results.values())
        for result in self._results:
            form = result.shape, result.strides
            if not is_packed(*form, result.channels_last) and overlaps_itself(*form):
                raise ArgumentError(f"the result {result!r} overlaps itself")

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return self._inputs

    @property
    def results(self) -> tuple[Tensor, ...]:
        return self._results

    @property
    def result(self) -> Tensor:
        """Returns the first of the results."""
        return self._results[0]

    @abstractmethod
    def _describe(self, tensors: Mapping[str, Descriptor]) -> Descriptor:
        """Returns the operation's descriptor, given those of its tensors and scalars by name."""

    def _require_shape(self, shape: Shape, *names: str) -> None:
        """Raises unless these tensors have the shape. It passes over those that were left out."""
        for name in names:
            if name in self._named and self._named[name].shape != shape:
                raise ArgumentError(f"{name}.shape={self._named[name].shape} must be {shape}")


class Operands(NamedTuple):
    """Names the tensors that an operation takes as keywords."""

    inputs: tuple[str, ...]
    results: tuple[str, ...]
    optional: tuple[str, ...] = ()

    def split(self, what: str, tensors: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """Returns the inputs and the results that were given. None stands for a tensor that is left out."""
        given, names = {name for name, tensor in tensors.items() if tensor is not None}, self.inputs + self.results
        if unknown := given - {*names}:
            raise ArgumentTypeError(f"{what} takes no {min(unknown)}; its tensors are {', '.join(names)}")
        if missing := [name for name in names if name not in given and name not in self.optional]:
            raise ArgumentTypeError(f"{what} needs {' and '.join(missing)}")
        inputs, results = ({name: tensors[name] for name in each if name in given} for each in self[:2])
        return inputs, results


def compute_type(tensors: Iterable[Tensor]) -> Any:
    """Returns the type that arithmetic on these tensors is done in."""
    dtypes = {tensor.dtype for tensor in tensors}
    is_whole = dtypes <= {"int8", "int32", "bool"}
    return GRAPH_DATA_TYPES["int32" if is_whole else "float64" if "float64" in dtypes else "float32"]


def broadcast_to(shape: Shape, shapes: Sequence[Shape]) -> bool:
    """Says whether the shapes broadcast to just that one. Unlike NumPy, cuDNN adds no axes."""
    if any(len(each) != len(shape) for each in shapes):
        return False
    return all({*sizes} - {1} == {size} - {1} for size, *sizes in zip(shape, *shapes, strict=True))


def per_channel(shape: Shape) -> Shape:
    return (1, shape[1], *(1 for _ in shape[2:]))
