"""The pass that runs a contiguous 16-bit model in channels-last, wherever that is faster.

The nodes that work in either layout form regions. What enters a converted region is copied to channels-last, and what
leaves it is copied back. The copies of weights are constant, so they are made once, when the weights are folded.
"""

from collections.abc import Collection
from typing import Any

import torch

from pycudnn._core.strides import layouts_coincide
from pycudnn.torch._fusion.constants import Constants
from pycudnn.torch._graphs.calls import Node, call_of, readers_of, tensors_of, value_of
from pycudnn.torch._graphs.convolutions import is_convolution
from pycudnn.torch._graphs.layouts import form_of, is_image, memory_format, nbytes, packed_layout
from pycudnn.torch._graphs.memory import Memory, switches_mode
from pycudnn.torch._graphs.norms import is_norm
from pycudnn.torch._graphs.regions import COPY_COST, regions_of, share_transposed

# Every step that can be fused is among these, so no copy comes between a layer and its steps.
_EITHER_LAYOUT = (
    *("add", "sub", "mul", "div", "neg", "addcmul", "cat", "mean", "pad"),
    *("relu", "relu6", "hardtanh", "clamp", "clamp_min", "leaky_relu", "gelu", "silu", "hardswish"),
    *("sigmoid", "hardsigmoid", "tanh", "mish", "elu"),
)
_RESAMPLING = ("max_pool2d", "max_pool3d", "avg_pool2d", "adaptive_avg_pool2d", "interpolate")
_INTERPOLATIONS = ("nearest", "nearest-exact", "bilinear")


def choose_layouts(graph: Any) -> None:
    if not any(_share_transposed(node) and packed_layout(value_of(node)) is False for node in graph.nodes):
        return
    memory = Memory(graph)
    # A copy would miss a later write to its source, and must not pass from one stream to another.
    if any(memory.writes(node) or switches_mode(node) for node in graph.nodes):
        return
    constants = Constants(graph, memory)
    flexible = [node for node in graph.nodes if _works_in_either_layout(node) and node not in constants]
    for region in regions_of(flexible, _neighbours):
        if not all(map(_can_be_converted, region)):
            continue
        entering = {each for node in region for each in _images_read_by(node) if _needs_copy(each, constants)} - region
        leaving = {node for node in region if not region.issuperset(readers_of(node))}
        copied = [each for each in entering | leaving if each not in constants]
        if sum(map(_bytes_transposed, region)) > COPY_COST * sum(map(nbytes, copied)) and _fits_32_bits(region):
            _convert(sorted(region, key=memory.position), entering, leaving)


def readers_past_copy(node: Node) -> list[Node]:
    """Returns the readers that a node had before this pass."""
    readers = (readers_of(each) if "restores_layout" in each.meta else [each] for each in readers_of(node))
    return [reader for some in readers for reader in some]


def _works_in_either_layout(node: Node) -> bool:
    name, given, _ = call_of(node)
    if name == "interpolate" and (given.get("mode") not in _INTERPOLATIONS or given.get("antialias")):
        return False
    return is_image(node) and (name in _EITHER_LAYOUT + _RESAMPLING or is_convolution(node) or is_norm(node))


def _images_read_by(node: Node) -> list[Node]:
    return [each for each in node.all_input_nodes if is_image(each)]


def _neighbours(node: Node) -> list[Node]:
    return [*node.all_input_nodes, *readers_of(node)]


def _can_be_converted(node: Node) -> bool:
    """A 3-D layer that is given a volume without a batch axis has no such layout."""
    value = value_of(node)
    has_one_rank = all(each.dim() < 4 or each.dim() == value.dim() for each in _tensors_read_by(node))
    has_batch = "3d" not in call_of(node).name or value.dim() == 5
    return has_one_rank and has_batch and packed_layout(value) is False and not value.requires_grad


def _tensors_read_by(node: Node) -> list[Any]:
    return [tensor for each in node.all_input_nodes for tensor in tensors_of(each)]


def _needs_copy(node: Node, constants: Constants) -> bool:
    """An image with one channel does, since its strides decide the layout of a convolution's result."""
    shape, _ = form_of(value_of(node))
    return not layouts_coincide(shape) or (node not in constants and set(shape[2:]) != {1})


def _share_transposed(node: Node) -> float:
    if not (is_convolution(node) and is_image(node) and value_of(node).element_size() == 2):
        return 0
    given = call_of(node).arguments
    return share_transposed(value_of(given["weight"]), given["groups"]) if is_image(given.get("weight")) else 0


def _bytes_transposed(node: Node) -> float:
    share = _share_transposed(node)
    images = (call_of(node).arguments["input"], node) if share else ()
    return share * sum(nbytes(each) for each in images if not layouts_coincide(form_of(value_of(each))[0]))


def _fits_32_bits(region: Collection[Node]) -> bool:
    """torch's channels-last kernels for resampling count in 32 bits. The guards that this adds cover any size."""
    resampling = (node for node in region if call_of(node).name in _RESAMPLING)
    return all(each.numel() < 2**31 for node in resampling for each in (value_of(node), *_tensors_read_by(node)))


def _convert(region: list[Node], entering: Collection[Node], leaving: Collection[Node]) -> None:
    layout = memory_format(value_of(region[0]).dim(), channels_last=True)
    copies: dict[Node, Node] = {}
    for node in region:
        for source in filter(entering.__contains__, node.all_input_nodes):
            if source not in copies:
                copies[source] = _copy_before(node, source, layout)
                copies[source].meta["example_value"] = torch.empty_like(value_of(source), memory_format=layout)
            node.replace_input_with(source, copies[source])
        if node in leaving:
            outside = [reader for reader in readers_of(node) if reader not in region]
            restored = _copy_before(node.next, node, torch.contiguous_format)
            restored.meta |= {"example_value": value_of(node), "restores_layout": True}
            for reader in outside:
                reader.replace_input_with(node, restored)
        node.meta["example_value"] = torch.empty_like(value_of(node), memory_format=layout)


def _copy_before(place: Node, source: Node, layout: Any) -> Node:
    """Unlike `contiguous`, `clone` also sets the strides of the axes of size 1, which later operators go by."""
    with place.graph.inserting_before(place):
        return place.graph.call_method("clone", (source,), {"memory_format": layout})
