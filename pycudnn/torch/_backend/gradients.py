"""Passes that spare the backward graph a sweep over a tensor, or the memory of one."""

from typing import Any

from pycudnn.torch._backend.nodes import add_before, aten, calling, is_plain_sum, replace
from pycudnn.torch._graphs.calls import is_dense, value_of
from pycudnn.torch._graphs.layouts import form_of, packed_layout
from pycudnn.torch._norm.operators import NORM_BACKWARD, BackwardInputs


def add_inside_norms(graph: Any) -> None:
    """The gradient of a residual block's output is a sum of two, which its norm can add as it reads them."""
    for node in calling(graph, NORM_BACKWARD):
        given = BackwardInputs(*node.args)
        writes_dz = given.wanted[-1] and given.second_dy is None
        if writes_dz and len(given.dy.users) == 1 and is_plain_sum(given.dy):
            node.args = tuple(given._replace(dy=given.dy.args[0], second_dy=given.dy.args[1]))
            graph.erase_node(given.dy)


def add_inside_products(graph: Any) -> None:
    """Behind a squeeze-and-excitation, dx is dy times the gate plus the broadcast gradient of the mean."""
    for node in filter(is_plain_sum, calling(graph, aten.add.Tensor)):
        product, addend = sorted(node.args, key=lambda each: each.target is aten.expand.default)
        is_alone = product.target is aten.mul.Tensor and len(product.users) == 1 and len(product.all_input_nodes) == 2
        if addend.target is not aten.expand.default or not is_alone:
            continue
        if all(
            is_dense(value) and value.dtype == value_of(node).dtype and value.dim()
            for value in map(value_of, product.args)
        ):
            fused = add_before(node, aten.addcmul.default, addend, *product.args)
            if form_of(value_of(fused)) == form_of(value_of(node)) and value_of(fused).is_floating_point():
                replace(node, fused)
                graph.erase_node(product)
            else:
                graph.erase_node(fused)


def forget_pooled_inputs(graph: Any) -> None:
    """The gradient of a pooling reads only the form of its input, which therefore need not be saved."""
    names = "max_pool2d_with_indices", "max_pool3d_with_indices", "avg_pool2d", "avg_pool3d"
    for node in calling(graph, *(getattr(aten, f"{name}_backward").default for name in names)):
        dy, x = node.args[0], value_of(node.args[1])
        if all(type(each) is int for each in (*x.shape, *x.stride())) and packed_layout(x) is not None:
            node.update_arg(1, add_before(node, aten.new_empty_strided.default, dy, list(x.shape), list(x.stride())))
