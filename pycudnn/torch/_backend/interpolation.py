"""Keeps `F.interpolate` one operator. AOTAutograd would spell it as indexing, which is slow unless it is compiled."""

import math
from collections.abc import Collection, Sequence
from typing import Any

import torch

from pycudnn.torch._graphs.calls import Node, call_of, is_dense, value_of
from pycudnn.torch._graphs.layouts import memory_format, packed_layout
from pycudnn.torch._override import Tensor

# The operator of each mode, but for the number of spatial axes.
_OPERATORS = {"nearest": "upsample_nearest", "nearest-exact": "_upsample_nearest_exact"}
_OPERATORS |= {mode: f"upsample_{mode}" for mode in ("linear", "bilinear", "trilinear", "bicubic")}
_library = torch.library.Library("pycudnn", "FRAGMENT")


def keep_interpolations_whole(graph: Any, returned: Collection[Node]) -> None:
    """Dynamo misses that autocast interpolates in float32. What the graph only returns can still have that dtype."""
    # With deterministic algorithms, eager PyTorch indexes too.
    for node in () if torch.are_deterministic_algorithms_enabled() else graph.nodes:
        name, given, _ = call_of(node)
        if name != "interpolate" or given.get("mode") not in _OPERATORS or given["antialias"]:
            continue
        x, y = value_of(given["input"]), value_of(node)
        factors = given["scale_factor"] if isinstance(given["scale_factor"], Sequence) else [given["scale_factor"]]
        if is_dense(x) and not any(isinstance(each, torch.fx.Node) for each in factors):
            names = "input", "size", "scale_factor", "mode", "align_corners", "recompute_scale_factor"
            node.target, node.kwargs = _interpolate, {}
            node.args = *(given[each] for each in names), y.dtype, node in returned, bool(packed_layout(y))


def _interpolate(
    x: Tensor, size: Any, scale: Any, mode: str, aligns: Any, recomputes: Any, dtype: Any, widens: bool, last: bool
) -> Tensor:
    rank = x.dim() - 2
    size, scale = (each if isinstance(each, Sequence | None) else [each] * rank for each in (size, scale))
    if size is None:
        pairs = zip(x.shape[2:], scale, strict=True)
        size = [before * int(by) if by == math.floor(by) else torch.sym_int(before * by) for before, by in pairs]
    scales = None if scale is None or recomputes else list(map(float, scale))
    corners = None if mode.startswith("nearest") else bool(aligns)
    if widens and x.is_cuda and x.is_floating_point() and torch.is_autocast_enabled("cuda"):
        dtype = torch.promote_types(dtype, torch.float32)
    return INTERPOLATE(x.to(dtype), size, f"{_OPERATORS[mode]}{rank}d", corners, scales, last)


def _forward(x: Tensor, size: Sequence[int], name: str, *others: Any) -> Tensor:
    return _call(name, x, (size,), *others)


def _backward(dy: Tensor, size: Sequence[int], name: str, *others: Any) -> Tensor:
    return _call(f"{name}_backward", dy, (dy.shape[2:], (*dy.shape[:2], *size)), *others)


def _call(name: str, given: Tensor, sizes: Any, corners: bool | None, scales: Any, channels_last: bool) -> Tensor:
    result = getattr(torch.ops.aten, name).default(given, *sizes, *[corners] * (corners is not None), *scales or ())
    return result.contiguous(memory_format=memory_format(given.dim(), channels_last))


def _fake(given: Tensor, size: Sequence[int], *others: Any) -> Tensor:
    layout = memory_format(given.dim(), others[-1])
    return torch.empty((*given.shape[:2], *size), dtype=given.dtype, device=given.device, memory_format=layout)


def _save(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    ctx.arguments = inputs[0].shape[2:], *inputs[2:]


def _define(name: str, kernel: Any) -> Any:
    """`size` is that of the result's spatial axes."""
    _library.define(f"{name}(Tensor x, SymInt[] size, str name, bool? corners, float[]? scales, bool last) -> Tensor")
    _library.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"pycudnn::{name}", _fake, lib=_library)
    return getattr(torch.ops.pycudnn, name).default


INTERPOLATE, INTERPOLATE_BACKWARD = _define("interpolate", _forward), _define("interpolate_backward", _backward)
torch.library.register_autograd(
    INTERPOLATE, lambda ctx, dy: (INTERPOLATE_BACKWARD(dy, *ctx.arguments), *[None] * 5), setup_context=_save
)
