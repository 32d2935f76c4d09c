"""A model's arguments as a flat list of tensors, and a template that holds the rest of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class _Place:
    index: int
    rank: int

    def __repr__(self) -> str:
        return f"<{self.rank}-D tensor>"


def split(arguments: tuple[Any, ...]) -> tuple[list[Any], Any]:
    tensors = []

    def set_aside(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        tensors.append(value)
        return _Place(len(tensors) - 1, value.dim())

    return tensors, _mapped(set_aside, arguments)


def joined(tensors: Sequence[Any], template: Any) -> Any:
    return _mapped(lambda value: tensors[value.index] if isinstance(value, _Place) else value, template)


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _mapped(function, each) for key, each in value.items()}
    if isinstance(value, (tuple, list)):
        items = [_mapped(function, each) for each in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return function(value)
