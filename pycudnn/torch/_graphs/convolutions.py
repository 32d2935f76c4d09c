"""Reads a node as a convolution."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from pycudnn.torch._conv.functions import per_axis
from pycudnn.torch._conv.kernels import Geometry
from pycudnn.torch._conv.operators import is_integer
from pycudnn.torch._graphs.calls import Node, call_of, is_dense, value_of

_NAMES = ("convolution", *(f"{kind}{rank}d" for kind in ("conv", "conv_transpose") for rank in (1, 2, 3)))


class UnsupportedError(Exception):
    """Says in the user's terms why a node must stay as it is."""


class Convolution(NamedTuple):
    node: Node
    x: Node
    w: Node
    bias: Node | None
    geometry: Geometry
    # What `F.pad` must add to x first, where `padding="same"` pads one end more than the other. Else it is empty.
    extra_padding: tuple[int, ...]


def is_convolution(node: Node) -> bool:
    return call_of(node).name in _NAMES


def convolution_of(node: Node) -> Convolution:
    """Raises UnsupportedError unless pycudnn's operators can take its place."""
    name, given, _ = call_of(node)
    x, w, y = value_of(given.get("input")), value_of(given.get("weight")), value_of(node)
    if not all(is_dense(each) and each.is_floating_point() for each in (x, w, y)):
        raise UnsupportedError("its operands are not plain floating-point tensors")
    if not x.dim() == y.dim() == w.dim():
        raise UnsupportedError("its input has no batch axis")

    names = ("stride", "padding", "dilation", "output_padding", "groups")
    stride, padding, dilation, output_padding, groups = (_fixed(given.get(each, 0)) for each in names)
    numbers = per_axis(w.dim() - 2, stride, 0 if isinstance(padding, str) else padding, dilation, output_padding)
    if numbers is None or not is_integer(groups):
        raise UnsupportedError("its stride, padding, dilation or groups depend on the input")
    strides, pads, dilations, output_pads = numbers
    extra: tuple[int, ...] = ()
    if padding == "same":
        pads, extra = _same_padding(w.shape[2:], dilations)
    transposed = bool(given.get("transposed", "transpose" in name))
    geometry = Geometry(strides, pads, dilations, transposed, output_pads, groups)
    return Convolution(node, given["input"], given["weight"], given["bias"], geometry, extra)


def _fixed(argument: Any) -> Any:
    """An integer that the graph takes as an input is fixed by a guard. Dynamo then traces once for each value."""

    def fixed(node: Node) -> Any:
        return int(value_of(node)) if node.op == "placeholder" and isinstance(value_of(node), torch.SymInt) else node

    return torch.fx.node.map_arg(argument, fixed)


def _same_padding(taps: Sequence[Any], dilations: Sequence[int]) -> tuple[list[int], tuple[int, ...]]:
    totals = [dilation * (int(size) - 1) for size, dilation in zip(taps, dilations, strict=True)]
    extra = tuple(amount for total in reversed(totals) for amount in (0, total % 2))
    return [total // 2 for total in totals], extra if any(extra) else ()
