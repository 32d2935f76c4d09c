"""Which values of a pure graph are images, and which operators take them in either layout."""

import operator
from collections.abc import Sequence
from typing import Any

import torch

from pycudnn.torch._backend.interpolation import INTERPOLATE, INTERPOLATE_BACKWARD
from pycudnn.torch._backend.nodes import aten, results_of
from pycudnn.torch._graphs.calls import Node, hint_of, value_of
from pycudnn.torch._graphs.layouts import form_of, is_image, packed_layout
from pycudnn.torch._norm.operators import NORM, NORM_BACKWARD

COPY = aten._to_copy.default
CONVOLUTIONS = {aten.convolution.default: 0, aten.convolution_backward.default: 1}
_VIEWS = (aten.slice.Tensor, aten.expand.default, aten.split.Tensor, aten.split_with_sizes.default)
# These read their input where it lies.
REDUCTIONS = (
    aten.mean.dim,
    aten.sum.dim_IntList,
    aten.amax.default,
    aten.var.correction,
    aten.linalg_vector_norm.default,
)
# These read only the sizes, the dtype or the device.
_BLIND_TO_STRIDES = frozenset(
    (
        aten.sym_size.int,
        *(getattr(aten, name).default for name in ("sym_numel", "new_empty", "new_zeros", "new_ones", "new_full")),
    )
)
_WITH_BACKWARD = (
    *("hardswish", "hardtanh", "leaky_relu", "hardsigmoid", "mish", "elu", "softplus", "_prelu_kernel"),
    *("max_pool2d_with_indices", "max_pool3d_with_indices", "avg_pool2d"),
)
# Those that torch tags as pointwise work in either layout too.
_EITHER_LAYOUT = frozenset(
    (
        *(*CONVOLUTIONS, NORM, NORM_BACKWARD, INTERPOLATE, INTERPOLATE_BACKWARD, *_VIEWS, *REDUCTIONS),
        *(COPY, aten.cat.default, aten.constant_pad_nd.default),
        *(getattr(aten, name + ending).default for name in _WITH_BACKWARD for ending in ("", "_backward")),
    )
)


def is_channels_first(node: Node) -> bool:
    """Returns whether it is an image in which some spatial axis varies faster than the channels."""
    if not is_image(node):
        return False
    shape, strides = form_of(value_of(node))
    spatial = zip(shape[2:], strides[2:], strict=True)
    return shape[1] > 1 and any(size > 1 and 0 < stride < strides[1] for size, stride in spatial)


def is_view(node: Node) -> bool:
    return (node.args[0] if node.target is operator.getitem else node).target in _VIEWS


def works_in_either_layout(node: Node) -> bool:
    if node.target is operator.getitem:
        return works_in_either_layout(node.args[0])
    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ()) and not node.is_impure()
    if not ((is_pointwise or node.target in _EITHER_LAYOUT) and any(map(is_image, node.all_input_nodes))):
        return False
    results = [each for each in (node, *results_of(node).values()) if _rank(each) >= 4]
    tensors = [*results, *(each for each in node.all_input_nodes if _rank(each) >= 4)]
    # Tensors of several ranks broadcast in ways that a memory format does not describe.
    if not all(map(is_image, tensors)) or len(set(map(_rank, tensors))) > 1:
        return False
    can_be_restored = is_view(node) or all(packed_layout(value_of(each)) is not None for each in results)
    return can_be_restored and not _lacks_channels_last_kernel(node, list(map(value_of, tensors)))


def _rank(node: Node) -> int:
    return int(value.dim()) if isinstance(value := value_of(node), torch.Tensor) else 0


def _lacks_channels_last_kernel(node: Node, images: Sequence[Any]) -> bool:
    """Returns whether it is a pooling or an interpolation that torch would do wrongly or slowly in channels-last."""
    name = node.args[2] if node.target in (INTERPOLATE, INTERPOLATE_BACKWARD) else node.target.__name__
    if "pool" not in name and "upsample" not in name:
        return False
    return (
        # In torch 2.11, this kernel forgets the padding.
        (node.target is aten.avg_pool2d_backward.default and any(node.args[4]))
        # These kernels give each thread a position, and loop over the channels.
        or name in ("upsample_bicubic2d", "upsample_trilinear3d")
        # A volume without a batch axis has no such layout.
        or ("3d" in name and images[0].dim() == 4)
        # The kernels count in 32 bits.
        or any(hint_of(each.numel()) >= 2**31 for each in images)
    )


def images_read_by(node: Node) -> list[Node]:
    """A filter counts only if it is being cast anyway. Otherwise the convolution repacks it, in either layout."""
    w = node.args[CONVOLUTIONS[node.target] + 1] if node.target in CONVOLUTIONS else None
    return [each for each in node.all_input_nodes if is_image(each) and (each is not w or w.target is COPY)]


def needs_strides(user: Node) -> bool:
    return user.target not in _BLIND_TO_STRIDES
