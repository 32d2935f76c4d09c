"""Carries channels-last through a pure graph, wherever that is faster.

The operators that work in either layout form regions. A region is converted if that spares its convolutions more
transposing than the copies at its border cost.
"""

import operator
from collections.abc import Collection
from typing import Any

from pycudnn._core.strides import layouts_coincide
from pycudnn.torch._backend.converting import convert
from pycudnn.torch._backend.images import (
    CONVOLUTIONS,
    COPY,
    images_read_by,
    is_channels_first,
    needs_strides,
    works_in_either_layout,
)
from pycudnn.torch._backend.nodes import aten, calling, results_of
from pycudnn.torch._graphs.calls import Node, value_of
from pycudnn.torch._graphs.layouts import form_of, is_image, nbytes, packed_layout
from pycudnn.torch._graphs.regions import COPY_COST, regions_of, share_transposed
from pycudnn.torch._state import Flags


def choose_layouts(graph: Any) -> tuple[int, int]:
    """Returns how many contiguous convolutions became channels-last, and how many did not."""
    contiguous = [node for node in calling(graph, aten.convolution.default) if is_channels_first(node)]
    regions = regions_of(list(filter(works_in_either_layout, graph.nodes)), _neighbours)
    converted = {node for region in regions if _gain(region) > _cost(region) for node in region}
    convert(graph, converted)
    moved = len(converted.intersection(contiguous))
    return moved, len(contiguous) - moved


def _neighbours(node: Node) -> list[Node]:
    inputs = (each for each in node.all_input_nodes if is_image(each) or node.target is operator.getitem)
    return [*inputs, *(node.users if is_image(node) or results_of(node) else ())]


def _gain(region: Collection[Node]) -> float:
    """Returns how many bytes are transposed, or read against their grain, while the region stays as it is."""
    total = 0.0
    for node in region:
        images = [*images_read_by(node), *filter(is_image, (node, *results_of(node).values()))]
        first = [each for each in images if is_channels_first(each)]
        if node.target in CONVOLUTIONS:
            total += _share_transposed(node) * sum(map(nbytes, first))
        elif any(packed_layout(value_of(each)) and not layouts_coincide(form_of(value_of(each))[0]) for each in images):
            total += COPY_COST * sum(map(nbytes, first))
    return total


def _share_transposed(convolution: Node) -> float:
    w = value_of(convolution.args[CONVOLUTIONS[convolution.target] + 1])
    has_tensor_cores = w.element_size() == 2 or (w.element_size() == 4 and Flags.now().float32_precision == "tf32")
    groups = convolution.args[-1 - CONVOLUTIONS[convolution.target]]
    return share_transposed(w, groups) if has_tensor_cores else 0


def _cost(region: set[Node]) -> float:
    """A copy that casts anyway changes the layout at no cost."""
    entering = {each for node in region if node.target is not COPY for each in images_read_by(node)} - region
    leaving = {
        node for node in region if node.target is not COPY and any(map(needs_strides, node.users.keys() - region))
    }
    return COPY_COST * sum(nbytes(each) for each in entering | leaving if is_channels_first(each))
