"""Finds the residual and the activation that follow a layer, and puts one node in the place of them all."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch

from pycudnn._core.activations import NEGATIVE_SLOPE
from pycudnn.torch._graphs.calls import Node, call_of, hint_of, is_dense, is_size_query, only_reader, value_of
from pycudnn.torch._graphs.memory import Memory

_CLAMPS = {(0, None): "relu", (0, 6): "relu6"}
_GELUS = {"none": "gelu", "tanh": "gelu_tanh"}


class Epilogue(NamedTuple):
    # The layer's nodes, then the sum and the activation. Each but the last is read only by the next.
    chain: tuple[Node, ...]
    # Where the one call must run: at the sum if there is one, since the residual may not exist before that.
    place: Node
    residual: Node | None
    activation: str | None
    negative_slope: float


def epilogue_after(layer: Sequence[Node], memory: Memory, taken: Collection[Node] = ()) -> Epilogue:
    """`layer` is one node, or a chain that stands for one. `taken` has the sums that other layers have claimed."""
    chain, place = list(layer), layer[0]
    reader = next_step(chain, memory)
    residual = None if reader is None or reader in taken else _residual(chain, reader, memory)
    if residual is not None:
        chain.append(place := reader)
        reader = next_step(chain, memory)
    if activation := reader and activation_of(reader):
        chain.append(reader)
    return Epilogue(tuple(chain), place, residual, *(activation or (None, NEGATIVE_SLOPE)))


def next_step(chain: Sequence[Node], memory: Memory) -> Node | None:
    """Returns the only reader of a chain's result, if it keeps the dtype and could run right after the chain."""
    reader = only_reader(chain[-1])
    before, after = value_of(chain[-1]), value_of(reader)
    if not (is_dense(after) and after.dtype == before.dtype):
        return None
    is_recorded = before.requires_grad or after.requires_grad
    return None if is_recorded and memory.switches_mode_between(chain[-1], reader) else reader


def replace(epilogue: Epilogue, make: Callable[[], Node]) -> None:
    """`make` adds the nodes that compute the chain's result, and returns the last of them.

    A chain may read the result of an earlier one, so replace a graph's chains from the last place to the first.
    """
    graph = epilogue.place.graph
    with graph.inserting_before(epilogue.place):
        fused = make()
    fused.meta["example_value"] = value_of(epilogue.chain[-1])
    for node in reversed(epilogue.chain):
        node.replace_all_uses_with(fused)
        graph.erase_node(node)


def _residual(chain: Sequence[Node], node: Node, memory: Memory) -> Node | None:
    name, given, in_place = call_of(node)
    if name != "add" or not given or given["alpha"] != 1:
        return None
    result = chain[-1]
    other = given["other"] if given["input"] is result else given["input"]
    if other is result or not is_dense(value_of(other)) or _form(value_of(other)) != _form(value_of(result)):
        return None
    # One call leaves the residual as it is, so nothing may be waiting for the sum to appear there.
    if in_place and given["input"] is other and not memory.is_unseen(node):
        return None
    queries = (user for each in chain for user in each.users if is_size_query(user))
    if any(memory.position(query) < memory.position(node) for query in queries):
        return None
    return other if all(memory.can_be_delayed(each, node) for each in chain) else None


def _form(tensor: Any) -> tuple[Any, ...]:
    """Returns what the example had. An axis of size 1 has no stride to speak of."""
    shape, strides = ([hint_of(each) for each in numbers] for numbers in (tensor.shape, tensor.stride()))
    return (
        shape,
        [stride for size, stride in zip(shape, strides, strict=True) if size != 1],
        tensor.dtype,
        tensor.device,
    )


def activation_of(node: Node) -> tuple[str, float] | None:
    name, given, _ = call_of(node)
    if not given or len(node.all_input_nodes) > 1:
        return None
    if name == "leaky_relu":
        slope = float(given["negative_slope"])
        return (name, slope) if abs(slope) <= torch.finfo(torch.float32).max else None
    if name == "gelu":
        found = _GELUS.get(given["approximate"])
    # At its bounds, a clamp passes the gradient on and a ReLU does not.
    elif name == "hardtanh" or (name in ("clamp", "clamp_min") and not value_of(node).requires_grad):
        found = _CLAMPS.get((given.get("min_val", given.get("min")), given.get("max_val", given.get("max"))))
    else:
        found = name if name in ("relu", "relu6", "silu", "hardswish") else None
    return None if found is None else (found, NEGATIVE_SLOPE)
