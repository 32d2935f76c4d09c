"""A pass that keeps a graph's meaning and takes out what would hide a pattern from the others."""

from typing import Any

import torch
from torch.nn import functional

from pycudnn.torch._graphs.calls import Call, Node, call_of, first_argument, is_dense, is_size_query, value_of

_DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout")
_CASTS = ("to", "type", "type_as", "half", "bfloat16", "float", "double")
_BROADCASTING = ("add", "sub", "mul", "div")
# The deprecated names of `interpolate`, and the arguments that each implies.
_UPSAMPLES = {"upsample": {}, "upsample_nearest": {}, "upsample_bilinear": {"mode": "bilinear", "align_corners": True}}


def tidy(graph: Any) -> None:
    positions = {node: at for at, node in enumerate(graph.nodes)}
    for node in positions:
        call = call_of(node)
        if _returns_its_input(node, call):
            node.replace_all_uses_with(first_argument(node))
            graph.erase_node(node)
        elif call.in_place and is_dense(value_of(node)) and value_of(node) is value_of(target := first_argument(node)):
            # After the statement `y.relu_()`, the program goes on with y. Now it goes on with the result.
            for user in [each for each in target.users if positions[each] > positions[node]]:
                user.replace_input_with(target, node)
        elif _casts_like_another(node, call):
            like = value_of(node.args[1])
            node.target, node.args = "to", (node.args[0], like.device, like.dtype)
        elif call.name in _BROADCASTING and len(node.args) == 2:
            _leave_to_broadcasting(node, call)
        elif call.name in _UPSAMPLES:
            node.target, node.kwargs = functional.interpolate, {**node.kwargs, **_UPSAMPLES[call.name]}
    for node in reversed(graph.nodes):
        if node.op != "placeholder" and (size := _fixed_size(value_of(node))) is not None:
            for user in list(node.users):
                _put_in(user, node, size)
        if not node.users and (is_size_query(node) or _is_idle_without_users(node)):
            graph.erase_node(node)


def _returns_its_input(node: Node, call: Call) -> bool:
    if call.name in _DROPOUTS:
        return call.arguments.get("training", call.arguments.get("train")) is False or call.arguments.get("p") == 0
    if call.name in ("mul", "div") and node.args[1:] == (1,) and not node.kwargs:
        return _is_new_sum(node.args[0]) and value_of(node.args[0]).dtype == value_of(node).dtype
    is_cast = call.name in _CASTS and "memory_format" not in node.kwargs
    return is_cast and is_dense(value_of(node)) and value_of(node) is value_of(first_argument(node))


def _is_new_sum(node: Any) -> bool:
    """A residual block may scale its sum by 1. Nothing else reads that sum, so the result can take its memory."""
    if not is_dense(value_of(node)) or len(node.users) > 1:
        return False
    name, _, in_place = call_of(node)
    return name == "add" and not in_place and value_of(node).is_floating_point()


def _casts_like_another(node: Node, call: Call) -> bool:
    """`scale.to(y)` reads nothing of y that Dynamo's guards do not fix."""
    is_cast = node.op == "call_method" and call.name in ("to", "type_as") and len(node.args) == 2
    return is_cast and not node.kwargs and is_dense(value_of(node.args[1]))


def _leave_to_broadcasting(node: Node, call: Call) -> None:
    """`y * scale.expand_as(y)` becomes `y * scale`."""
    for at in (1,) if call.in_place else (0, 1):
        expanded, other = node.args[at], node.args[1 - at]
        if is_dense(value_of(expanded)) and call_of(expanded).name == "expand_as" and len(expanded.args) == 2:
            source, like = expanded.args
            has_one_dtype = value_of(source).dtype == value_of(like).dtype
            if has_one_dtype and (other is like or _is_made_from(other, like)):
                node.update_arg(at, source)


def _is_made_from(node: Any, source: Node) -> bool:
    """Returns whether it comes from `source` by steps that can only keep or widen its shape."""
    if not is_dense(value_of(node)) or call_of(node).name not in _BROADCASTING:
        return False
    return source in node.all_input_nodes or _is_made_from(first_argument(node), source)


def _fixed_size(value: Any) -> int | None:
    """Returns the number that a guard has fixed a symbolic size at, as one does for the channels."""
    return int(value) if isinstance(value, torch.SymInt) and value.node.expr.is_number else None


def _put_in(user: Node, node: Node, size: int) -> None:
    if user.op != "output":
        user.args, user.kwargs = torch.fx.node.map_arg(
            (user.args, user.kwargs), lambda each: size if each is node else each
        )


def _is_idle_without_users(node: Node) -> bool:
    name = call_of(node).name
    return name == "expand_as" or (name == "getitem" and isinstance(value_of(node), int | torch.SymInt))
