"""The pass that makes one transposed convolution of a nearest doubling and the 3x3 convolution after it.

Along an axis, each output meets only two inputs. The taps (a, b, c) become (c, b + c, a + b, a) at a stride of 2,
which takes 4/9 of the arithmetic in 2-D and never writes the doubled image.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import functional

from pycudnn.torch._graphs.calls import Node, call_of, hint_of, is_dense, value_of
from pycudnn.torch._graphs.convolutions import Convolution, UnsupportedError, convolution_of, is_convolution
from pycudnn.torch._graphs.layouts import memory_format, packed_layout
from pycudnn.torch._graphs.memory import Memory
from pycudnn.torch._state import STATE

# Making the filter moves about 100 bytes for each weight, in nine launches. With this many positions, the arithmetic
# that is spared outweighs the bytes. With this many elements, the doubling that is spared outweighs the launches.
_FEWEST_POSITIONS, _FEWEST_ELEMENTS = 2**15, 2**22


def fold_upsampling(graph: Any, at_every_call: bool = False) -> list[str]:
    """Returns the names of the convolutions that took one in. A filter made at every call needs a large image."""
    doublings = (node for node in graph.nodes if call_of(node).name == "interpolate" and len(node.users) == 1)
    candidates = [node for node in doublings if not at_every_call or _is_large(value_of(node))]
    memory, folded = Memory(graph) if candidates else None, []
    for node in candidates:
        (reader,) = node.users
        try:
            convolution = convolution_of(reader) if is_convolution(reader) else None
        except UnsupportedError:
            continue
        if memory and convolution and (scales := _scales(node, convolution)) and memory.can_be_delayed(node, reader):
            folded.append((node, convolution, scales))
    for node, convolution, scales in reversed(folded):
        _fold(node, convolution, scales)
    return [convolution.node.name for _, convolution, _ in folded]


def _is_large(image: Any) -> bool:
    elements = hint_of(image.numel())
    return bool(elements and elements >= max(_FEWEST_ELEMENTS, _FEWEST_POSITIONS * hint_of(image.shape[1])))


def _scales(node: Node, convolution: Convolution) -> list[int] | None:
    """Returns 1 or 2 for each axis, if the two can be folded."""
    given, geometry = call_of(node).arguments, convolution.geometry
    small, large, w = value_of(given.get("input")), value_of(node), value_of(convolution.w)
    is_plain = not (geometry.transposed or convolution.extra_padding) and {*geometry.stride, *geometry.dilation} == {1}
    if not (is_plain and geometry.groups == 1 and convolution.x is node and is_dense(small)):
        return None
    if given["mode"] not in ("nearest", "nearest-exact") or small.device.type != STATE.device_type:
        return None
    factors = given["scale_factor"] if isinstance(given["scale_factor"], Sequence) else [given["scale_factor"]]
    if any(each not in (None, 1, 2) for each in factors):
        return None
    scales = []
    for before, after, taps, padding in zip(
        small.shape[2:], large.shape[2:], w.shape[2:], geometry.padding, strict=True
    ):
        if statically_known_true(after == 2 * before) and statically_known_true(taps == 3) and padding == 1:
            scales.append(2)
        elif statically_known_true(after == before) and isinstance(taps, int) and padding < taps:
            scales.append(1)
        else:
            return None
    return scales if 2 in scales else None


def _fold(node: Node, convolution: Convolution, scales: Sequence[int]) -> None:
    graph, result, w = node.graph, value_of(convolution.node), value_of(convolution.w)
    channels_last = packed_layout(result)

    def call(function: Any, *arguments: Any, **keywords: Any) -> Node:
        kind, target = ("call_method", "to") if function is torch.Tensor.to else ("call_function", function)
        added = graph.create_node(kind, target, arguments, keywords)
        added.meta["example_value"] = function(*torch.fx.node.map_arg(arguments, value_of), **keywords)
        return added

    with graph.inserting_before(convolution.node):
        taps = convolution.w
        if w.requires_grad:
            # Flattening it in the order of its layout gives its gradient the strides that a convolution would.
            taps = call(torch.movedim, taps, 1, -1 if channels_last else 1)
            taps = call(torch.reshape, call(torch.flatten, taps), tuple(map(int, value_of(taps).shape)))
            taps = call(torch.movedim, taps, -1 if channels_last else 1, 1)
        taps = call(torch.Tensor.to, taps, torch.promote_types(w.dtype, torch.float32))
        for axis in (at for at, scale in enumerate(reversed(scales)) if scale == 2):
            shifted = (call(functional.pad, taps, (0, 0) * axis + ends) for ends in ((1, 0), (0, 1)))
            taps = call(torch.add, *shifted)
        taps = call(torch.transpose, call(torch.flip, taps, tuple(range(2, w.dim()))), 0, 1)
        # The filter's layout decides that of the result.
        taps = call(torch.Tensor.to, taps, result.dtype, copy=True, memory_format=memory_format(w.dim(), channels_last))
        sizes = zip(scales, w.shape[2:], convolution.geometry.padding, strict=True)
        padding = [1 if scale == 2 else size - 1 - before for scale, size, before in sizes]
        transposed = getattr(torch, f"conv_transpose{len(scales)}d")
        fused = graph.call_function(
            transposed, (call_of(node).arguments["input"], taps, convolution.bias, scales, padding)
        )
    fused.meta["example_value"] = result
    convolution.node.replace_all_uses_with(fused)
    graph.erase_node(convolution.node)
    graph.erase_node(node)
