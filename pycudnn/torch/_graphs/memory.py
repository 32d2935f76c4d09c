"""Which results of a graph may share memory, and which nodes may write to it."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch

from pycudnn._core import torch_private as private
from pycudnn.torch._graphs.calls import (
    Call,
    Node,
    call_of,
    first_argument,
    is_dense,
    only_reader,
    overloads_of,
    tensors_of,
)

# These write to an argument although neither their names nor their schemas say so.
_WRITE_STATISTICS = {"batch_norm": "training", "native_batch_norm": "training", "instance_norm": "use_input_stats"}
_WRITE_ANY = ("embedding", "embedding_bag", "fused_moving_avg_obs_fake_quant", "cudnn_batch_norm", "backward")


@dataclass(eq=False)
class _Block:
    """Memory that some results may share."""

    nodes: set[Node] = field(default_factory=set)
    writers: set[Node] = field(default_factory=set)

    @property
    def is_given(self) -> bool:
        return any(node.op in ("placeholder", "get_attr") for node in self.nodes)


class Memory:
    """The analysis of a graph as it is now. Where it cannot tell, results share memory and nodes write.

    A node that works in place on a new tensor, which nothing else reads, counts as making another new one.
    """

    def __init__(self, graph: Any) -> None:
        self._nodes = list(graph.nodes)
        self._positions = {node: at for at, node in enumerate(self._nodes)}
        self._blocks: dict[Node, _Block] = {}
        self._writers: set[Node] = set()
        # The latest node whose example lies in each fake storage.
        self._owners: dict[Any, Node] = {}
        for node in self._nodes:
            self._add(node)
        self._writers_of_inputs = {
            writer for block in set(self._blocks.values()) if block.is_given for writer in block.writers
        }

    def position(self, node: Node) -> int:
        return self._positions[node]

    def writes(self, node: Node) -> bool:
        return node in self._writers

    def is_ever_written(self, node: Node) -> bool:
        return bool(self._blocks[node].writers)

    def switches_mode_between(self, first: Node, last: Node) -> bool:
        return any(map(switches_mode, self._between(first, last)))

    def can_be_delayed(self, node: Node, until: Node) -> bool:
        """Returns whether a node gives the same result if it runs just before a later one."""
        blocks = [self._blocks[each] for each in node.all_input_nodes]
        writers = {writer for block in blocks for writer in block.writers}
        # The next call may pass inputs that overlap, although the examples do not.
        if any(block.is_given for block in blocks):
            writers |= self._writers_of_inputs
        return writers.isdisjoint(self._between(node, until)) and not self.switches_mode_between(node, until)

    def is_unseen(self, writer: Node) -> bool:
        """Returns whether what a node writes in place can be read only through its own result."""
        block, at = self._blocks[first_argument(writer)], self._positions[writer]
        earlier = (node for node in block.nodes if self._positions[node] < at)
        return not block.is_given and all(self._positions[user] <= at for node in earlier for user in node.users)

    def _between(self, first: Node, last: Node) -> list[Node]:
        return self._nodes[self._positions[first] + 1 : self._positions[last]]

    def _add(self, node: Node) -> None:
        call, storages = call_of(node), _storages(node)
        self._blocks[node] = _Block({node})
        written = _written_by(node, call)
        if not (call.in_place and len(written) == 1 and self._is_only_for(written[0], node)):
            shared = [self._owners[each] for each in storages if each in self._owners]
            self._join(node, [*shared, *_viewed_by(node, call)])
            for each in written:
                self._blocks[each].writers.add(node)
                self._writers.add(node)
        self._owners |= dict.fromkeys(storages, node)

    def _is_only_for(self, node: Node, reader: Node) -> bool:
        block = self._blocks[node]
        return len(block.nodes) == 1 and not block.is_given and only_reader(node) is reader

    def _join(self, node: Node, others: Iterable[Node]) -> None:
        for other in others:
            if (block := self._blocks[other]) is not (joined := self._blocks[node]):
                block.nodes |= joined.nodes
                block.writers |= joined.writers
                self._blocks |= dict.fromkeys(joined.nodes, block)


def switches_mode(node: Node) -> bool:
    """Returns whether a node may change how later ones run: autocast, grad mode or the stream, for example."""
    is_check = any(word in getattr(node.target, "__name__", "") for word in ("assert", "check"))
    return node.op == "call_function" and not (is_check or tensors_of(node) or _is_known(node))


def _is_known(node: Node) -> bool:
    """Of torch's own functions, only those that compute from other nodes are taken to be harmless."""
    return bool(call_of(node).name and node.all_input_nodes)


def _storages(node: Node) -> list[Any]:
    return [each.untyped_storage() for each in tensors_of(node) if is_dense(each)]


def _tensor_nodes(arguments: Any) -> list[Node]:
    nodes: list[Node] = []
    torch.fx.node.map_arg(arguments, nodes.append)
    return [node for node in nodes if tensors_of(node)]


def _written_by(node: Node, call: Call) -> list[Node]:
    everything = node.args, node.kwargs
    if node.op == "output":
        return []
    if not call.name or call.name in _WRITE_ANY or _has_mutable_schema(call.name):
        return _tensor_nodes(everything)
    if call.name in _WRITE_STATISTICS and call.arguments.get(_WRITE_STATISTICS[call.name]) is not False:
        statistics = [call.arguments.get(name) for name in ("running_mean", "running_var")]
        return _tensor_nodes(statistics if call.arguments else everything)
    return _tensor_nodes([first_argument(node) if call.in_place else None, node.kwargs.get("out")])


def _viewed_by(node: Node, call: Call) -> list[Node]:
    """Returns the arguments that the result may share memory with, although its example need not."""
    results = tensors_of(node)
    if node.op != "output" and (not call.name or call.name == "set" or not all(map(is_dense, results))):
        return _tensor_nodes((node.args, node.kwargs))
    return _tensor_nodes(first_argument(node)) if results and (call.in_place or _may_give_view(call.name)) else []


@cache
def _has_mutable_schema(name: str) -> bool:
    schemas = map(private.schema_of, overloads_of(name).values())
    tensors = (each for schema in schemas for each in schema.arguments if str(each.type) == "Tensor")
    return any(each.alias_info and each.alias_info.is_write for each in tensors)


@cache
def _may_give_view(name: str) -> bool:
    """`reshape` and `contiguous` copy for some strides only, and fake tensors do not always have the real ones."""
    return any(
        each.alias_info for overload in overloads_of(name).values() for each in private.schema_of(overload).returns
    )
