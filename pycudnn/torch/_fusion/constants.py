"""The nodes of a graph whose results depend only on the model's weights, and programs that compute them."""

from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, NamedTuple

import torch

from pycudnn._core.torch_private import compiler
from pycudnn.torch._graphs.calls import Node, call_of, is_dense, overloads_of, tensors_of
from pycudnn.torch._graphs.memory import Memory

# aten has no operator of these names.
_PYTHONS_OWN = ("getitem", "getattr", "half", "bfloat16", "float", "double", "type", "normalize")


class Program(NamedTuple):
    graph: Any
    # The positions of its inputs among those of the model's graph.
    inputs: tuple[int, ...]
    # Programs with equal texts compute the same from the same memory.
    text: str

    def run(self, tensors: Iterable[Any]) -> Any:
        return torch.fx.Interpreter(torch.nn.Module(), graph=self.graph).run(*tensors)


class Constants:
    def __init__(self, graph: Any, memory: Memory) -> None:
        self._inputs = {node: at for at, node in enumerate(graph.find_nodes(op="placeholder"))}
        self._nodes: dict[Node, None] = {}
        # Dynamo calls its backend in the grad mode that the graph begins in.
        may_record = torch.is_grad_enabled() or any(map(compiler.sets_grad_mode, graph.nodes))
        open_autocasts = 0
        for node in graph.nodes:
            open_autocasts += compiler.autocasts_opened_by(node)
            tensors = tensors_of(node)
            are_fixed = all(is_dense(each) and not (may_record and each.requires_grad) for each in tensors)
            if not (tensors and are_fixed) or memory.is_ever_written(node):
                continue
            if node.op == "placeholder":
                is_constant = compiler.is_weight(node) and not any(
                    isinstance(each, torch.SymInt) for each in tensors[0].shape
                )
            else:
                is_pure = _is_repeatable(call_of(node).name) and not memory.writes(node) and not open_autocasts
                is_constant = is_pure and all(each in self._nodes for each in node.all_input_nodes)
            if is_constant:
                self._nodes[node] = None

    def __contains__(self, argument: Any) -> bool:
        """Numbers and None are constant too."""
        return not isinstance(argument, torch.fx.Node) or argument in self._nodes

    def program(self, function: Callable[..., Any], *arguments: Any) -> Program:
        """Returns a program that calls the function. The arguments may hold constant nodes, in tuples and lists."""
        graph, copies = torch.fx.Graph(), {}
        inputs: list[Node] = []

        def copy_of(node: Node) -> Node:
            if node not in copies and node.op == "placeholder":
                copies[node] = graph.placeholder(f"weight_{len(inputs)}")
                inputs.append(node)
            elif node not in copies:
                args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), copy_of)
                copies[node] = graph.create_node(node.op, node.target, args, kwargs)
            return copies[node]

        graph.output(graph.call_function(function, torch.fx.node.map_arg(arguments, copy_of)))
        forms = [(each.shape, each.stride(), each.dtype, each.device) for node in copies for each in tensors_of(node)]
        return Program(graph, tuple(self._inputs[node] for node in inputs), f"{graph}\n{forms}")

    def nearest_weight(self, node: Node) -> int | None:
        """Returns the position of the input that is a weight, and that a node is most directly computed from."""
        queue, seen = [node], {node}
        for each in queue:
            if each.op == "placeholder" and compiler.is_weight(each):
                return self._inputs[each]
            queue += [source for source in each.all_input_nodes if source not in seen]
            seen.update(each.all_input_nodes)
        return None

    def remove_unused(self) -> None:
        for node in reversed(self._nodes):
            if node.op != "placeholder" and not node.users:
                node.graph.erase_node(node)


@cache
def _is_repeatable(name: str) -> bool:
    overloads = overloads_of(name).values() if name else ()
    is_random = any(torch.Tag.nondeterministic_seeded in each.tags for each in overloads)
    return name in _PYTHONS_OWN or (bool(overloads) and not is_random and "empty" not in name)
