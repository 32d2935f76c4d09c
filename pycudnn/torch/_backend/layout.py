"""Carries channels-last through a pure graph, wherever that is faster.

The operators that work in either layout form regions. A region is converted if that spares its convolutions more
transposing than the copies at its border cost. All else, and whatever leaves the graph, gets the strides it had.
"""

import operator
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch

from pycudnn._core.strides import layouts_coincide
from pycudnn.torch._backend.interpolation import INTERPOLATE, INTERPOLATE_BACKWARD
from pycudnn.torch._backend.nodes import add_before, aten, calling, evaluate, replace, results_of
from pycudnn.torch._graphs.calls import Node, hint_of, is_dense, value_of
from pycudnn.torch._graphs.layouts import form_of, memory_format, packed_layout
from pycudnn.torch._norm.operators import NORM, NORM_BACKWARD
from pycudnn.torch._state import STATE, Flags

_COPY = aten._to_copy.default
_CONVOLUTIONS = {aten.convolution.default: 0, aten.convolution_backward.default: 1}
_VIEWS = (aten.slice.Tensor, aten.expand.default, aten.split.Tensor, aten.split_with_sizes.default)
# These read their input where it lies.
_REDUCTIONS = (aten.mean.dim, aten.sum.dim_IntList, aten.amax.default, aten.new_zeros.default)
_WITH_BACKWARD = (
    *("hardswish", "hardtanh", "leaky_relu", "hardsigmoid", "mish", "elu"),
    *("max_pool2d_with_indices", "max_pool3d_with_indices", "avg_pool2d"),
)
# Those that torch tags as pointwise work in either layout too.
_EITHER_LAYOUT = frozenset(
    (
        *(*_CONVOLUTIONS, NORM, NORM_BACKWARD, INTERPOLATE, INTERPOLATE_BACKWARD, *_VIEWS, *_REDUCTIONS),
        *(_COPY, aten.cat.default, aten.constant_pad_nd.default),
        *(getattr(aten, name + ending).default for name in _WITH_BACKWARD for ending in ("", "_backward")),
    )
)
# torch's transposing copies take about twice as long as those inside a convolution.
_COPY_COST = 2


def choose_layouts(graph: Any) -> tuple[int, int]:
    """Returns how many contiguous convolutions became channels-last, and how many did not."""
    contiguous = [node for node in calling(graph, aten.convolution.default) if _lies_first(node)]
    converted = {node for region in _regions(graph) if _gain(region) >= _cost(region) for node in region}
    _Converter(converted).run(graph)
    _merge_copies(graph)
    moved = len(converted.intersection(contiguous))
    return moved, len(contiguous) - moved


def _is_image(node: Node) -> bool:
    value = value_of(node)
    is_ours = is_dense(value) and value.dim() in (4, 5) and value.device.type == STATE.device_type
    return is_ours and all(map(hint_of, value.shape))


def _lies_first(node: Node) -> bool:
    """Returns whether it is an image in which some spatial axis varies faster than the channels."""
    if not _is_image(node):
        return False
    shape, strides = form_of(value_of(node))
    spatial = zip(shape[2:], strides[2:], strict=True)
    return shape[1] > 1 and any(size > 1 and 0 < stride < strides[1] for size, stride in spatial)


def _nbytes(node: Node) -> int:
    return int(hint_of(value_of(node).numel()) * value_of(node).element_size())


def _is_view(node: Node) -> bool:
    return (node.args[0] if node.target is operator.getitem else node).target in _VIEWS


def _works_in_either_layout(node: Node) -> bool:
    if node.target is operator.getitem:
        return _works_in_either_layout(node.args[0])
    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ()) and not node.is_impure()
    if not ((is_pointwise or node.target in _EITHER_LAYOUT) and any(map(_is_image, node.all_input_nodes))):
        return False
    if _is_unsafe(node):
        return False
    # Inputs of several ranks broadcast in ways that a memory format does not describe.
    ranks = {value_of(each).dim() for each in (node, *node.all_input_nodes) if _is_image(each)}
    images = filter(_is_image, (node, *results_of(node).values()))
    can_be_restored = _is_view(node) or all(packed_layout(value_of(each)) is not None for each in images)
    return len(ranks) == 1 and can_be_restored and (node.target is not _COPY or _is_image(node))


def _is_unsafe(node: Node) -> bool:
    """Returns whether torch's channels-last kernel for it cannot be trusted.

    That for the gradient of an average pool forgets the padding, in torch 2.11. Others count in 32 bits.
    """
    if node.target is aten.avg_pool2d_backward.default and any(node.args[4]):
        return True
    is_resampling = "pool" in node.target.__name__ or node.target in (INTERPOLATE, INTERPOLATE_BACKWARD)
    images = filter(_is_image, (node, *node.all_input_nodes))
    return is_resampling and any(hint_of(value_of(each).numel()) >= 2**31 for each in images)


def _regions(graph: Any) -> Iterator[set[Node]]:
    left = {node for node in graph.nodes if _works_in_either_layout(node)}
    while left:
        region, border = set(), [left.pop()]
        while border:
            region.add(node := border.pop())
            has_images = _is_image(node) or results_of(node)
            inputs = (each for each in node.all_input_nodes if _is_image(each) or node.target is operator.getitem)
            neighbours = left.intersection((*inputs, *(node.users if has_images else ())))
            left -= neighbours
            border += neighbours
        yield region


def _gain(region: Collection[Node]) -> float:
    """Returns how many bytes are transposed, or read against their grain, while the region stays as it is."""
    total = 0.0
    for node in region:
        images = [each for each in (*node.all_input_nodes, *results_of(node).values(), node) if _is_image(each)]
        first = [each for each in images if _lies_first(each)]
        if node.target in _CONVOLUTIONS:
            total += _share_transposed(node) * sum(map(_nbytes, first))
        elif any(packed_layout(value_of(each)) and not layouts_coincide(form_of(value_of(each))[0]) for each in images):
            total += _COPY_COST * sum(map(_nbytes, first))
    return total


def _share_transposed(convolution: Node) -> float:
    """The tensor cores want channels-last. Our depthwise kernels do not mind, and a 1x1 is a product either way."""
    w = value_of(convolution.args[_CONVOLUTIONS[convolution.target] + 1])
    (_, per_group, *taps), _ = form_of(w)
    has_tensor_cores = w.element_size() == 2 or (w.element_size() == 4 and Flags.now().float32_precision == "tf32")
    groups = convolution.args[-1 - _CONVOLUTIONS[convolution.target]]
    return 0 if not has_tensor_cores or (per_group == 1 and groups != 1) else 0.5 if set(taps) == {1} else 1


def _cost(region: set[Node]) -> float:
    """A copy that casts anyway changes the layout at no cost."""
    entering = {each for node in region if node.target is not _COPY for each in node.all_input_nodes} - region
    leaving = {
        node for node in region if node.target is not _COPY and any(map(_needs_strides, node.users.keys() - region))
    }
    return _COPY_COST * sum(_nbytes(each) for each in entering | leaving if _lies_first(each))


def _needs_strides(user: Node) -> bool:
    return user.target not in (aten.sym_size.int, aten.sym_numel.default)


class _Converter:
    def __init__(self, converted: Collection[Node]) -> None:
        self._converted = converted
        # For each node that may now lie otherwise, the value that it had.
        self._before: dict[Node, Any] = {}
        self._last: dict[Node, Node] = {}
        # The outputs have copies of their own, which belong to the pass of their sources.
        self._restored = defaultdict[bool, dict[Node, Node]](dict)

    def run(self, graph: Any) -> None:
        for node in list(graph.nodes):
            if node in self._converted:
                self._convert(node)
            elif _needs_strides(node):
                for each in filter(self._before.__contains__, node.all_input_nodes):
                    if not self._reads_alike(node, each):
                        node.replace_input_with(each, self._restore(each, node))
        for node in reversed(graph.nodes):
            if node in self._before and not node.users:
                graph.erase_node(node)

    def _convert(self, node: Node) -> None:
        before, arguments, keywords = value_of(node), node.args, node.kwargs
        if self._spreads_a_few_values(node):
            return self._compute_before_expanding(node)
        if not (_is_view(node) or node.target in _REDUCTIONS):
            # A convolution repacks its filter faster than torch would, unless that is being cast anyway.
            w = node.args[_CONVOLUTIONS[node.target] + 1] if node.target in _CONVOLUTIONS else None
            for each in filter(_lies_first, node.all_input_nodes):
                if each is not w or w.target is _COPY:
                    node.replace_input_with(each, self._channels_last(each, node))
        if node.target in _CONVOLUTIONS:
            self._insist_on_channels_last(node)
        elif node.target in (NORM, NORM_BACKWARD, INTERPOLATE, INTERPOLATE_BACKWARD):
            node.update_arg(len(node.args) - 1, True)
        elif "memory_format" in node.kwargs:
            node.update_kwarg("memory_format", memory_format(before.dim(), True))
        if (node.args, node.kwargs) != (arguments, keywords) or any(
            map(self._before.__contains__, node.all_input_nodes)
        ):
            evaluate(node)
            is_as_it_was = _is_image(node) and packed_layout(before) and form_of(before) == form_of(value_of(node))
            if results_of(node) or (_is_image(node) and (_is_view(node) or not is_as_it_was)):
                self._before[node] = before
        return None

    def _insist_on_channels_last(self, node: Node) -> None:
        """With one channel, x is in both layouts. Then the strides of w decide, although its axis has size 1 too."""
        at = _CONVOLUTIONS[node.target]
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
        return is_division and _lies_first(node) and self._converted.__contains__(node.args[0])

    def _compute_before_expanding(self, node: Node) -> None:
        expanded, divisor = node.args
        divided = add_before(node, node.target, expanded.args[0], divisor)
        spread = add_before(node, aten.expand.default, divided, *expanded.args[1:])
        # As a plain copy it is restored by copying, and not by expanding again.
        self._before[spread] = value_of(node)
        spread.meta["is_broadcast"] = True
        replace(node, spread)
        if not expanded.users:
            expanded.graph.erase_node(expanded)

    def _channels_last(self, node: Node, user: Node) -> Node:
        if node not in self._last:
            self._last[node] = add_before(user, _COPY, node, memory_format=memory_format(value_of(node).dim(), True))
        return self._last[node]

    def _reads_alike(self, user: Node, node: Node) -> bool:
        """A view does not mind the strides of the axes of size 1."""
        is_packed = _is_image(node) and packed_layout(value_of(node)) is not None
        return user.target is aten.view.default and is_packed and layouts_coincide(form_of(value_of(node))[0])

    def _restore(self, node: Node, user: Node) -> Node:
        known = self._restored[user.op == "output"]
        if node in self._before and node not in known:
            place, like = (node.next, node) if user.op == "output" else (user, user)
            if _is_view(node) and not node.meta.get("is_broadcast"):
                # A view keeps its place in its base, which `as_strided` and the graph's aliased outputs rely on.
                arguments = torch.fx.node.map_arg(node.args, lambda each: self._restore(each, user))
                known[node] = add_before(place, node.target, *arguments, like=like, **node.kwargs)
            else:
                layout = memory_format(self._before[node].dim(), packed_layout(self._before[node]))
                known[node] = add_before(place, _COPY, node, like=like, memory_format=layout)
        return known.get(node, node)


def _merge_copies(graph: Any) -> None:
    """A cast and a change of layout become one copy."""
    for node in calling(graph, _COPY):
        inner = node.args[0]
        if (
            inner.target is _COPY
            and len(inner.users) == 1
            and {"memory_format"} in (set(inner.kwargs), set(node.kwargs))
        ):
            formats = _formats((node, inner))
            node.args, node.kwargs = inner.args, {**inner.kwargs, **node.kwargs, "memory_format": formats[0]}
            graph.erase_node(inner)


def _formats(copies: Sequence[Node]) -> list[Any]:
    formats = (each.kwargs.get("memory_format") for each in copies)
    return [each for each in formats if each not in (None, torch.preserve_format)] or [torch.preserve_format]
