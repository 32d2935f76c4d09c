"""Runs the examples through a model and its trace, since torch.fx can record another program than the one that runs."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from pycudnn.errors import ArgumentError
from pycudnn.torch._fusion import inputs
from pycudnn.torch._fusion.tracing import copied


class Form(NamedTuple):
    shape: tuple[int, ...]
    dtype: Any
    device: Any
    is_contiguous: bool


def same_random_numbers(tensors: Sequence[Any]) -> Any:
    """A context that leaves torch's generators as it found them."""
    return torch.random.fork_rng({each.device.index for each in tensors if each.is_cuda})


def checked_forms(traced: Any, model: Any, template: Any, tensors: Sequence[Any]) -> dict[Any, Form]:
    """What each node that gives a tensor gave. Both run as copies, and twice, since a run may change their state."""
    original, interpreter = copied(model), _Recorder(copied(traced), traced.graph)
    with same_random_numbers(tensors):
        expected = [original(*inputs.joined([each.clone() for each in tensors], template)) for _ in range(2)]
    try:
        with same_random_numbers(tensors):
            actual = [interpreter.run([each.clone() for each in tensors]) for _ in range(2)]
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        raise ArgumentError(f"torch.fx cannot trace the model: its trace fails on the examples. {error}") from error
    ours, theirs = list(_leaves(actual)), list(_leaves(expected))
    if len(ours) != len(theirs) or not all(map(_is_close, ours, theirs)):
        raise ArgumentError(
            "torch.fx cannot trace the model: its trace gives other results for the examples. That happens when a "
            "forward method tests isinstance(x, Tensor), keeps hidden state, or draws random numbers of a fixed shape"
        )
    return interpreter.forms


class _Recorder(torch.fx.Interpreter):  # type: ignore[misc]
    def __init__(self, module: Any, graph: Any) -> None:
        super().__init__(module, graph=graph)
        self.forms: dict[Any, Form] = {}

    def run_node(self, node: Any) -> Any:
        value = super().run_node(node)
        if isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested:
            self.forms[node] = Form(tuple(value.shape), value.dtype, value.device, value.is_contiguous())
        return value


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, Mapping):
        value = list(value.values())
    elif dataclasses.is_dataclass(value):
        value = list(vars(value).values())
    if isinstance(value, (tuple, list)):
        for each in value:
            yield from _leaves(each)
    else:
        yield value


def _is_close(actual: Any, expected: Any) -> bool:
    """Both ran the same kernels, but some of those add in an order that varies."""
    if not (isinstance(actual, torch.Tensor) and isinstance(expected, torch.Tensor)):
        return type(actual) is type(expected) and bool(actual == expected)
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return False
    if not (expected.is_floating_point() and expected.numel()):
        return bool(torch.equal(actual, expected))
    tolerance = torch.finfo(expected.dtype).eps ** 0.5 * float(expected.nan_to_num(0, 0, 0).abs().max())
    return bool(torch.allclose(actual, expected, rtol=0, atol=tolerance, equal_nan=True))
