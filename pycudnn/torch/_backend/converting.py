"""Makes some nodes of a pure graph channels-last. All others, and the outputs, get the strides that they had."""

from collections.abc import Collection
from typing import Any

import torch

from pycudnn._core.strides import layouts_coincide
from pycudnn.torch._backend.images import (
    CONVOLUTIONS,
    COPY,
    REDUCTIONS,
    images_read_by,
    is_channels_first,
    is_view,
    needs_strides,
)
from pycudnn.torch._backend.interpolation import INTERPOLATE, INTERPOLATE_BACKWARD
from pycudnn.torch._backend.nodes import add_before, aten, calling, evaluate, is_output, replace, results_of
from pycudnn.torch._graphs.calls import Node, value_of
from pycudnn.torch._graphs.layouts import form_of, is_image, memory_format, packed_layout
from pycudnn.torch._norm.operators import NORM, NORM_BACKWARD


def convert(graph: Any, nodes: Collection[Node]) -> None:
    _Converter(nodes).run(graph)
    _merge_copies(graph)


class _Converter:
    def __init__(self, converted: Collection[Node]) -> None:
        self._converted = converted
        # For each node that may now lie otherwise, the value that it had.
        self._before: dict[Node, Any] = {}
        self._last: dict[Node, Node] = {}
        # These views stand for tensors that had memory of their own.
        self._broadcasts: set[Node] = set()
        self._restored: dict[Node, Node] = {}

    def run(self, graph: Any) -> None:
        for node in list(graph.nodes):
            if node in self._converted:
                new = self._compute_before_expanding(node) if self._spreads_a_few_values(node) else self._convert(node)
                # The copy of an output belongs to the pass of its source, whichever pass reads it first.
                if is_output(new):
                    self._restore(new, new.next, new)
            elif needs_strides(node):
                for each in filter(self._before.__contains__, node.all_input_nodes):
                    if not self._reads_alike(node, each):
                        node.replace_input_with(each, self._restore(each, node, node))
        for node in reversed(graph.nodes):
            if node in self._before and not node.users:
                graph.erase_node(node)

    def _convert(self, node: Node) -> Node:
        before, arguments, keywords = value_of(node), node.args, node.kwargs
        if not (is_view(node) or node.target in REDUCTIONS):
            for each in filter(is_channels_first, images_read_by(node)):
                node.replace_input_with(each, self._channels_last(each, node))
        if node.target in CONVOLUTIONS:
            self._insist_on_channels_last(node)
        elif node.target in (NORM, NORM_BACKWARD, INTERPOLATE, INTERPOLATE_BACKWARD):
            node.update_arg(len(node.args) - 1, True)
        elif "memory_format" in node.kwargs:
            node.update_kwarg("memory_format", memory_format(before.dim(), True))
        if (node.args, node.kwargs) != (arguments, keywords) or any(
            map(self._before.__contains__, node.all_input_nodes)
        ):
            evaluate(node)
            is_as_it_was = is_image(node) and packed_layout(before) and form_of(before) == form_of(value_of(node))
            if results_of(node) or (is_image(node) and (is_view(node) or not is_as_it_was)):
                self._before[node] = before
        return node

    def _insist_on_channels_last(self, node: Node) -> None:
        """With one channel, x is in both layouts. Then the strides of w decide, although its axis has size 1 too."""
        at = CONVOLUTIONS[node.target]
        x, w = node.args[at : at + 2]
        if (
            layouts_coincide(shape := form_of(value_of(x))[0])
            and set(shape[2:]) != {1}
            and not packed_layout(value_of(w))
        ):
            node.update_arg(at + 1, self._channels_last(w, node))

    def _spreads_a_few_values(self, node: Node) -> bool:
        """The gradient of a mean is expanded and then divided, which writes a whole contiguous tensor."""
        is_division = node.target is aten.div.Scalar and node.args[0].target is aten.expand.default
        return is_division and is_channels_first(node) and node.args[0] in self._converted

    def _compute_before_expanding(self, node: Node) -> Node:
        expanded, divisor = node.args
        divided = add_before(node, node.target, expanded.args[0], divisor)
        spread = add_before(node, aten.expand.default, divided, *expanded.args[1:])
        self._before[spread] = value_of(node)
        self._broadcasts.add(spread)
        replace(node, spread)
        if not expanded.users:
            expanded.graph.erase_node(expanded)
        return spread

    def _channels_last(self, node: Node, user: Node) -> Node:
        if node not in self._last:
            self._last[node] = add_before(user, COPY, node, memory_format=memory_format(value_of(node).dim(), True))
        return self._last[node]

    def _reads_alike(self, user: Node, node: Node) -> bool:
        """A view does not mind the strides of the axes of size 1."""
        is_packed = is_image(node) and packed_layout(value_of(node)) is not None
        is_reshaped = user.target in (aten.view.default, aten.squeeze.dim)
        return is_reshaped and is_packed and layouts_coincide(form_of(value_of(node))[0])

    def _restore(self, node: Node, place: Node, like: Node) -> Node:
        """All users share one copy, so that outputs which were views of each other still are."""
        known = self._restored
        if node in self._before and node not in known:
            if is_view(node) and node not in self._broadcasts:
                # A view keeps its place in its base, which `as_strided` and the graph's aliased outputs rely on.
                arguments = torch.fx.node.map_arg(node.args, lambda each: self._restore(each, place, like))
                known[node] = add_before(place, node.target, *arguments, like=like, **node.kwargs)
            else:
                layout = memory_format(self._before[node].dim(), packed_layout(self._before[node]))
                known[node] = add_before(place, COPY, node, like=like, memory_format=layout)
        return known.get(node, node)


def _merge_copies(graph: Any) -> None:
    """A cast and a change of layout become one copy."""
    for node in calling(graph, COPY):
        inner = node.args[0]
        if (
            inner.target is COPY
            and len(inner.users) == 1
            and {"memory_format"} in (set(inner.kwargs), set(node.kwargs))
        ):
            changes = {name: value for name, value in node.kwargs.items() if value is not torch.preserve_format}
            node.args, node.kwargs = inner.args, {**inner.kwargs, **changes}
            graph.erase_node(inner)
