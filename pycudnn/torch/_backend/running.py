"""Makes a function of one half of a graph. AOTAutograd calls it with a list of inputs, which it empties."""

import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from pycudnn._core.torch_private import compiler
from pycudnn.torch._backend.nodes import aten, calling, replace, results_of
from pycudnn.torch._backend.norms import NEW_MEAN, NEW_VAR
from pycudnn.torch._graphs.calls import Node, is_dense, value_of
from pycudnn.torch._graphs.layouts import packed_layout
from pycudnn.torch._norm.operators import NORM, NORM_IN_PLACE, Inputs
from pycudnn.torch._override import Tensor

Boxed = Callable[[list[Any]], Any]

# torch's copy of many tensors in one launch lacks some of the other dtypes.
_FLOATS = {torch.float16, torch.bfloat16, torch.float32, torch.float64}


def as_python(module: Any, is_backward: bool) -> Boxed:
    """Each operator runs as in eager PyTorch, but the many tiny ones of a model share a few launches."""
    graph = module.graph
    _update_statistics_in_place(graph)
    _count_batches_together(graph)
    _cast_together(graph, is_backward)
    # Real tensors do not always have the strides of the fake ones. In a pure graph, a copy does as well as a view.
    for node in calling(graph, aten.view.default, aten._unsafe_view.default):
        node.target = aten.reshape.default
    run = compiler.freeing_inputs(module)

    def below_autograd(inputs: list[Any]) -> Any:
        with compiler.below_autograd():
            return run(inputs)

    return below_autograd


def by_backend(module: Any, backend: Callable[..., Any]) -> Boxed:
    module.recompile()
    compiled = compiler.compile_alone(
        backend, module, [value_of(node) for node in module.graph.find_nodes(op="placeholder")]
    )

    def run(inputs: list[Any]) -> Any:
        with torch.no_grad():
            return compiled(*inputs)

    return run


def _write_back(target: Node, source: Node | None, reader: Node) -> Node | None:
    """Returns the copy of `source` to an input of the graph, if that and `reader` are all that use the two."""
    if source is None or len(source.users) != 1:
        return None
    (copy,) = source.users
    is_back = copy.target is aten.copy_.default and copy.args == (target, source)
    return copy if is_back and not copy.users and {*target.users} == {reader, copy} else None


def _update_statistics_in_place(graph: Any) -> None:
    for node in calling(graph, NORM):
        given, results = Inputs(*node.args), results_of(node)
        new = [results.get(NEW_MEAN), results.get(NEW_VAR)]
        copies = [_write_back(old, each, node) for old, each in zip(given[4:6], new, strict=True)]
        if not given.updates or all(copies):
            node.target = NORM_IN_PLACE
            for each in filter(None, (*copies, *new)):
                graph.erase_node(each)


def _count_batches_together(graph: Any) -> None:
    counters = []
    for node in calling(graph, aten.add.Tensor):
        counter, step = node.args
        is_counter = step == 1 and not node.kwargs and value_of(node).dtype == torch.int64
        if is_counter and (copy := _write_back(counter, node, node)):
            counters.append(counter)
            graph.erase_node(copy)
            graph.erase_node(node)
    if counters:
        with graph.inserting_before(graph.output_node()):
            graph.call_function(compiler.add_to_each, (counters, 1))


def _cast_together(graph: Any, is_backward: bool) -> None:
    """Under autocast, the forward pass casts each weight and the backward pass each weight's gradient."""
    groups = defaultdict(list)
    for node in calling(graph, aten._to_copy.default):
        source, result = value_of(node.args[0]), value_of(node)
        if is_backward:
            is_at_an_end = all(user.op == "output" for user in node.users)
        else:
            is_at_an_end = node.args[0].op == "placeholder"
        if is_at_an_end and _only_casts(source, result):
            groups[source.dtype, result.dtype, result.device].append(node)
    for (_, dtype, device), nodes in groups.items():
        forms = [(tuple(value_of(node).shape), value_of(node).stride()) for node in nodes]
        with graph.inserting_before(graph.output_node() if is_backward else nodes[0]):
            casts = graph.call_function(cast_each, ([node.args[0] for node in nodes], forms, dtype, device))
            items = [graph.call_function(operator.getitem, (casts, at)) for at in range(len(nodes))]
        for node, item in zip(nodes, items, strict=True):
            item.meta = node.meta
            replace(node, item)


def _only_casts(source: Any, result: Any) -> bool:
    if not (is_dense(source) and source.device == result.device and all(type(size) is int for size in source.shape)):
        return False
    if not {source.dtype, result.dtype} <= _FLOATS:
        return False
    axes = zip(source.shape, source.stride(), result.stride(), strict=True)
    return packed_layout(result) is not None and all(size == 1 or old == new for size, old, new in axes)


def cast_each(tensors: Sequence[Tensor], forms: Iterable[Any], dtype: Any, device: Any) -> list[Tensor]:
    results = [torch.empty_strided(*form, dtype=dtype, device=device) for form in forms]
    compiler.copy_each(results, tensors)
    return results
