"""Edits of a pure graph of aten's operators, whose nodes each keep a fake value."""

import operator
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from pycudnn.torch._graphs.calls import Node, is_dense, value_of

aten = torch.ops.aten


def calling(graph: Any, *targets: Any) -> Iterator[Node]:
    """The graph may be edited meanwhile."""
    return iter([node for node in graph.nodes if node.op == "call_function" and node.target in targets])


def evaluate(node: Node) -> None:
    arguments, keywords = torch.fx.node.map_arg((node.args, node.kwargs), value_of)
    node.meta["val"] = node.target(*arguments, **keywords)
    node.meta.pop("tensor_meta", None)


def add_before(place: Node, target: Any, *arguments: Any, like: Node = None, **keywords: Any) -> Node:
    """The new node belongs to the same pass and the same checkpointed region as `like`, by default `place`."""
    with place.graph.inserting_before(place):
        node = place.graph.call_function(target, arguments, keywords)
    node.meta = dict((like or place).meta)
    evaluate(node)
    return node


def replace(old: Node, new: Node) -> None:
    old.replace_all_uses_with(new)
    old.graph.erase_node(old)


def results_of(node: Node) -> Mapping[int, Node]:
    """Takes a node with several results."""
    return {user.args[1]: user for user in node.users if user.target is operator.getitem}


def is_output(node: Node) -> bool:
    return any(user.op == "output" for user in node.users)


def is_plain_sum(node: Node) -> bool:
    """Returns whether it adds two different tensors that have its own shape, dtype and device."""
    is_sum = node.target is aten.add.Tensor and not node.kwargs and len(node.all_input_nodes) == 2
    return is_sum and _are_alike(node, *node.args)


def _are_alike(*nodes: Node) -> bool:
    """A size that is symbolic prints as its formula."""
    values = list(map(value_of, nodes))
    return all(map(is_dense, values)) and len({(str(each.shape), each.dtype, each.device) for each in values}) == 1


def remove_aliases(graph: Any) -> None:
    """AOTAutograd leaves these behind, and they would hide who reads a value."""
    for node in calling(graph, aten.detach.default, aten.alias.default):
        if not is_output(node):
            replace(node, node.args[0])
    inputs = {each.untyped_storage() for each in map(value_of, graph.find_nodes(op="placeholder")) if is_dense(each)}
    for node in calling(graph, aten.copy.default):
        source = node.args[1]
        is_written_back = all(user.target is aten.copy_.default and user.args[1] is node for user in node.users)
        # A source that is an input may have been updated by then.
        if is_written_back and _are_alike(node, source) and value_of(source).untyped_storage() not in inputs:
            replace(node, source)
