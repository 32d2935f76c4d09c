"""Finds the operators whose result is contiguous where an input was channels-last, or the other way round."""

from collections.abc import Iterator
from typing import Any

import torch

from pycudnn._core import torch_private as private
from pycudnn._core.strides import is_channels_last, layouts_coincide
from pycudnn.torch._explain.watching import Event
from pycudnn.torch._graphs.layouts import memory_format
from pycudnn.torch._override import Tensor


def changed_inputs(event: Event, result: Any) -> Iterator[tuple[Tensor, str]]:
    """Yields each image that went in with another layout than the one that came out, and that new layout."""
    output: Any = next(iter(private.leaves(result)), None)
    # A view moves nothing, and an operator that makes a tensor like another does not read that.
    if event.operator.is_view or event.name.endswith("_like") or "::new_" in event.name:
        return
    if (after := _layout_of(output)) is None:
        return
    for each in private.leaves([value for name, value in event.named.items() if name != "weight"]):
        if _layout_of(each) not in (None, after) and (each.dim(), len(each)) == (output.dim(), len(output)):
            yield each, after


def converted(image: Tensor, layout: str) -> Tensor:
    return image.clone(memory_format=memory_format(image.dim(), layout == "channels_last"))


def _layout_of(value: Any) -> str | None:
    """Returns None for anything but an image in just one of the two layouts."""
    if not isinstance(value, torch.Tensor) or value.layout != torch.strided or value.is_nested:
        return None
    if value.dim() not in (4, 5) or not value.is_floating_point():
        return None
    shape, strides = tuple(value.shape), value.stride()
    steps = [stride for size, stride in zip(shape, strides, strict=True) if size > 1]
    if layouts_coincide(shape) or 0 in steps:
        return None
    if is_channels_last(shape, strides):
        return "channels_last"
    return "contiguous" if steps == sorted(steps, reverse=True) else None
