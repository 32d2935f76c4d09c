"""The pass that puts one call in the place of each convolution and what follows it."""

import operator
from collections.abc import Collection
from typing import Any, NamedTuple

from torch.nn import functional

from pycudnn.torch._fusion.constants import Constants, Program
from pycudnn.torch._fusion.folding import fold
from pycudnn.torch._fusion.layer import Layer
from pycudnn.torch._fusion.layout import choose_layouts, readers_past_copy
from pycudnn.torch._fusion.report import Fusion, Skipped
from pycudnn.torch._fusion.scaling import Scaling, scaling_of
from pycudnn.torch._graphs.calls import Node, call_of, is_dense, value_of
from pycudnn.torch._graphs.convolutions import Convolution, UnsupportedError, convolution_of, is_convolution
from pycudnn.torch._graphs.epilogues import Epilogue, epilogue_after, next_step, replace
from pycudnn.torch._graphs.memory import Memory, switches_mode
from pycudnn.torch._graphs.norms import fuse_norms
from pycudnn.torch._graphs.tidying import tidy
from pycudnn.torch._graphs.upsampling import fold_upsampling


class Outcome(NamedTuple):
    """What became of one convolution."""

    row: Fusion | Skipped
    # The position among the graph's inputs of the weight that names it.
    weight: int | None
    # None if the convolution stays torch's.
    layer: Layer | None = None
    # It gives the layer's `Weights`. None if the layer takes the graph's own.
    program: Program | None = None


class _Match(NamedTuple):
    convolution: Convolution
    scalings: list[Scaling]
    epilogue: Epilogue


def rewrite(graph: Any) -> list[Outcome]:
    """The graph then takes two more inputs before its own, which give the functions that compute the layers.

    The first is a list with that of the first outcome. The second is called as late as can be, and returns them all.
    """
    tidy(graph)
    fold_upsampling(graph)
    choose_layouts(graph)
    rewriter = _Rewriter(graph)
    nodes = list(filter(is_convolution, graph.nodes))
    # Of two convolutions that are added up, the later takes the sum.
    outcomes = [rewriter.plan(node) for node in reversed(nodes)][::-1]
    rewriter.apply(dict(zip(nodes, outcomes, strict=True)))
    fuse_norms(graph)
    return outcomes


class _Rewriter:
    def __init__(self, graph: Any) -> None:
        self._graph, self._memory = graph, Memory(graph)
        self._constants = Constants(graph, self._memory)
        self._matches: dict[Node, _Match] = {}
        self._taken: set[Node] = set()

    def plan(self, node: Node) -> Outcome:
        w = call_of(node).arguments.get("weight")
        weight = w and self._constants.nearest_weight(w)
        try:
            if node in self._constants:
                raise UnsupportedError("it convolves weights")
            convolution = convolution_of(node)
        except UnsupportedError as error:
            return Outcome(Skipped(node.name, str(error)), weight)

        _, scalings, epilogue = match = self._match(convolution)
        row: Fusion | Skipped = Fusion(node.name, bool(scalings), epilogue.residual is not None, epilogue.activation)
        if len(epilogue.chain) == 1:
            row = Skipped(node.name, self._why_alone(convolution))
            if not _gains_alone(convolution):
                return Outcome(row, weight)
        self._matches[node] = match
        self._taken.update(epilogue.chain)
        is_recorded = any(value_of(each).requires_grad for each in epilogue.chain)
        layer = Layer(convolution.geometry, epilogue.activation, epilogue.negative_slope, is_recorded)
        return Outcome(row, weight, layer, self._program(convolution, scalings))

    def apply(self, outcomes: dict[Node, Outcome]) -> None:
        graph, indices = self._graph, {node: at for at, node in enumerate(outcomes)}
        with graph.inserting_before(next(iter(graph.nodes))):
            first, get_all = graph.placeholder("first_layer"), graph.placeholder("all_layers")
        places = {node: match.epilogue.place for node, match in self._matches.items()}
        later = {place for node, place in places.items() if indices[node]}
        # Weights are computed in the autocast state that the graph begins in.
        deadline = next(each for each in graph.nodes if each in later or each.op == "output" or switches_mode(each))
        with graph.inserting_before(deadline):
            others = graph.call_function(operator.call, (get_all,))
        for node in sorted(places, key=lambda each: self._memory.position(places[each]), reverse=True):
            index = indices[node]
            self._replace(self._matches[node], others if index else first, index, outcomes[node].program is not None)
        self._constants.remove_unused()

    def _has_constant_weights(self, convolution: Convolution) -> bool:
        return convolution.w in self._constants and convolution.bias in self._constants

    def _match(self, convolution: Convolution) -> _Match:
        chain, scalings = [convolution.node], []
        while self._has_constant_weights(convolution) and (reader := next_step(chain, self._memory)):
            scaling = scaling_of(reader, chain[-1])
            if scaling is None or self._memory.writes(reader) or not all(each in self._constants for each in scaling):
                break
            chain.append(reader)
            scalings.append(scaling)
        return _Match(convolution, scalings, epilogue_after(chain, self._memory, self._taken))

    def _program(self, convolution: Convolution, scalings: Collection[Scaling]) -> Program | None:
        node, _, w, bias, geometry, _ = convolution
        dtype = value_of(node).dtype
        is_as_given = not scalings and w.op == "placeholder" and value_of(w).dtype == dtype
        if is_as_given or not self._has_constant_weights(convolution):
            return None
        return self._constants.program(
            fold, w, bias, geometry.groups, geometry.transposed, [*map(tuple, scalings)], dtype
        )

    def _replace(self, match: _Match, functions: Node, index: int, is_bound: bool) -> None:
        graph, (convolution, _, epilogue) = self._graph, match
        dtype = value_of(convolution.node).dtype

        def cast(node: Node | None) -> Node | None:
            """Autocast would, but it knows nothing of our operator."""
            return node if node is None or value_of(node).dtype == dtype else graph.call_method("to", (node, dtype))

        def make() -> Node:
            x = cast(convolution.x)
            if convolution.extra_padding:
                x = graph.call_function(functional.pad, (x, convolution.extra_padding))
            weights = () if is_bound else (cast(convolution.w), cast(convolution.bias))
            function = graph.call_function(operator.getitem, (functions, index))
            return graph.call_function(operator.call, (function, *weights, x, epilogue.residual))

        replace(epilogue, make)

    def _why_alone(self, convolution: Convolution) -> str:
        node, readers = convolution.node, readers_past_copy(convolution.node)
        if any(reader.op == "output" for reader in readers):
            return "its result is returned, stored, or handed to Python that Dynamo cannot trace"
        if len(readers) != 1:
            return f"its result is used in {len(readers)} places"
        name, given, _ = call_of(reader := readers[0])
        name = name or getattr(reader.target, "__name__", reader.name)
        if reader in self._taken:
            return "the sum that follows it is fused into the other convolution"
        if is_dense(value_of(reader)) and value_of(reader).dtype != value_of(node).dtype:
            return f"the {name} that follows it gives another dtype"
        if name == "batch_norm" and given.get("training") is not False:
            return "the batch norm that follows it uses the statistics of the batch"
        if scaling_of(reader, node) is not None:
            return f"its weights or those of the {name} that follows it change, depend on the input or need a gradient"
        if name == "add" and given.get("alpha") == 1:
            return "what is added to it has another shape or layout, or an operand of the two is updated in place"
        return f"the {name} that follows it cannot be fused"


def _gains_alone(convolution: Convolution) -> bool:
    """torch adds a bias in a second pass, and our depthwise kernels are faster than its own."""
    return convolution.bias is not None or (convolution.geometry.groups > 1 and value_of(convolution.w).shape[1] == 1)
