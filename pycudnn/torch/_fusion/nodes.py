"""Questions about the nodes of a trace, and the removal of those that do nothing in inference."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import functional

from pycudnn._core import torch_private as private

Node = Any


def calls(node: Any, *targets: Any) -> bool:
    """A string is a method's name."""
    return isinstance(node, torch.fx.Node) and node.op in ("call_function", "call_method") and node.target in targets


def arguments_of(node: Node, names: Sequence[str]) -> dict[str, Any]:
    return dict(zip(names, node.args, strict=False)) | dict(node.kwargs)


def only_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def remove_idle(graph: Any) -> None:
    """They would stand between a convolution and what follows it. Other nodes without users may work in place."""
    for node in reversed(graph.nodes):
        if _is_switched_off(node):
            node.replace_all_uses_with(node.args[0])
            graph.erase_node(node)
        elif _asserts_rank(node) or (not node.users and (node.op == "get_attr" or calls(node, getattr, operator.eq))):
            graph.erase_node(node)


def _is_switched_off(node: Node) -> bool:
    if calls(node, functional.dropout):
        return arguments_of(node, ("input", "p", "training")).get("training") is False
    if getattr(node.target, "__module__", None) == "torchvision.ops.stochastic_depth":
        return bool(node.args) and arguments_of(node, ("input", "p", "mode", "training")).get("training") is False
    return False


def _asserts_rank(node: Node) -> bool:
    """As timm's norms do. It held for the examples, whose ranks a fused model insists on."""
    if not (calls(node, private.traceable_assert) and node.args and calls(condition := node.args[0], operator.eq)):
        return False
    return calls(left := condition.args[0], getattr) and left.args[1] == "ndim"
