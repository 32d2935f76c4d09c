"""How a fake tensor lay in memory in the example. Asking adds no guard."""

from typing import Any

import torch

from pycudnn._core.strides import Shape, is_packed, packed_strides
from pycudnn.torch._graphs.calls import Node, hint_of, is_dense, value_of
from pycudnn.torch._state import STATE


def is_image(node: Node) -> bool:
    value = value_of(node)
    is_ours = is_dense(value) and value.dim() in (4, 5) and value.device.type == STATE.device_type
    return is_ours and all(map(hint_of, value.shape))


def nbytes(node: Node) -> int:
    return int(hint_of(value_of(node).numel()) * value_of(node).element_size())


def form_of(value: Any) -> tuple[Shape, Shape]:
    return tuple(map(hint_of, value.shape)), tuple(map(hint_of, value.stride()))


def packed_layout(value: Any) -> bool | None:
    """Returns whether it is channels-last, or None if it is packed in neither layout or its size depends on data."""
    shape, strides = form_of(value)
    if None in (*shape, *strides):
        return None
    layouts = [last for last in (False, True) if is_packed(shape, strides, last)]
    # Where both layouts put the elements in the same places, the strides of the axes of size 1 tell.
    return max(layouts, key=lambda last: strides == packed_strides(shape, last), default=None)


def memory_format(axes: int, channels_last: bool | None) -> Any:
    formats = {4: torch.channels_last, 5: torch.channels_last_3d} if channels_last else {}
    return formats.get(axes, torch.contiguous_format)
