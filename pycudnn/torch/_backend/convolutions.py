"""Puts pycudnn's convolutions in the place of aten's, with the residual and the activation that follow them."""

from typing import Any

import torch

from pycudnn._core.activations import NEGATIVE_SLOPE
from pycudnn.torch._backend.nodes import add_before, aten, calling, is_plain_sum, replace
from pycudnn.torch._conv.kernels import Geometry
from pycudnn.torch._fusion.layer import FUSED_CONVOLUTION, Layer
from pycudnn.torch._graphs.calls import Node, value_of
from pycudnn.torch._graphs.epilogues import activation_of
from pycudnn.torch._graphs.layouts import packed_layout
from pycudnn.torch._state import STATE


def fuse_epilogues(graph: Any) -> int:
    """The graph has both passes, so a value that the backward pass needs has a second reader and is kept."""
    count = 0
    # Of two convolutions that are added up, the later takes the sum.
    for node in reversed(list(calling(graph, aten.convolution.default))):
        x, w, bias, *geometry = node.args
        if not _is_ours(node) or len(node.all_input_nodes) > 2 + (bias is not None):
            continue
        chain, residual = [node], None
        if (reader := _only_user(node)) and is_plain_sum(reader) and _are_laid_out_alike(reader, *reader.args):
            residual = reader.args[reader.args[0] is node]
            chain.append(reader)
        if activation := (reader := _only_user(chain[-1])) and activation_of(reader):
            chain.append(reader)
        if len(chain) > 1:
            name, slope = activation or (None, NEGATIVE_SLOPE)
            layer = Layer(Geometry(*geometry), name, slope, is_recorded=False)
            replace(chain[-1], add_before(chain[-1], FUSED_CONVOLUTION, layer.number(), w, bias, x, residual))
            for each in reversed(chain[:-1]):
                graph.erase_node(each)
            count += 1
    return count


def use_our_operators(graph: Any) -> None:
    for name in ("convolution", "convolution_backward"):
        for node in filter(_is_ours, calling(graph, getattr(aten, name).default)):
            node.target = getattr(torch.ops.pycudnn, name).default


def _is_ours(node: Node) -> bool:
    first = value_of(node.args[0])
    return bool(first.is_floating_point() and first.device.type == STATE.device_type)


def _only_user(node: Node) -> Node | None:
    """A user in another checkpointed region, or in the other pass, does not count."""
    users = list(node.users)
    tags = ("recompute", "ac_graph_id", "partitioner_tag")
    return users[0] if len(users) == 1 and all(users[0].meta.get(tag) == node.meta.get(tag) for tag in tags) else None


def _are_laid_out_alike(*nodes: Node) -> bool:
    return {packed_layout(value_of(each)) for each in nodes} in ({True}, {False})
