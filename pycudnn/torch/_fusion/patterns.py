"""Finds convolution, batch normalisation, residual and activation in a trace, and puts one layer in their place."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx, nn
from torch.nn import functional

from pycudnn._core import torch_private as private
from pycudnn.torch._conv.functions import per_axis
from pycudnn.torch._conv.kernels import Geometry
from pycudnn.torch._conv.operators import is_integer
from pycudnn.torch._fusion.checking import Form
from pycudnn.torch._fusion.layer import BatchNorm, FusedConv, folded
from pycudnn.torch._fusion.nodes import Node, arguments_of, calls, only_user, remove_idle
from pycudnn.torch._fusion.tracing import in_place

# Each function's parameters, in order.
_CONVOLUTIONS = {
    **dict.fromkeys(
        (torch.conv1d, torch.conv2d, torch.conv3d),
        ("input", "weight", "bias", "stride", "padding", "dilation", "groups"),
    ),
    **dict.fromkeys(
        (torch.conv_transpose1d, torch.conv_transpose2d, torch.conv_transpose3d),
        ("input", "weight", "bias", "stride", "padding", "output_padding", "groups", "dilation"),
    ),
}
_DEFAULTS: dict[str, Any] = {"bias": None, "stride": 1, "padding": 0, "dilation": 1, "output_padding": 0, "groups": 1}
_NORM_PARAMETERS = ("input", "running_mean", "running_var", "weight", "bias", "training", "momentum", "eps")
_NORM_MODULES = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_ACTIVATIONS = {
    **dict.fromkeys((functional.relu, torch.relu, torch.relu_, "relu", "relu_"), "relu"),
    **{getattr(functional, name): name for name in ("relu6", "silu", "hardswish")},
}


class Fusion(NamedTuple):
    # The path of the convolution's weight in the model, without ".weight".
    layer: str
    batch_norm: bool
    residual: bool
    activation: str | None

    def __str__(self) -> str:
        parts = ["conv", *["batch norm"] * self.batch_norm, *["residual"] * self.residual, self.activation]
        return f"{self.layer}: {' + '.join(filter(None, parts))}"


def rewrite(traced: Any, forms: Mapping[Node, Form]) -> list[Fusion]:
    """Adds the fused layers to `traced` and its graph, which then takes their shortcut as a second argument."""
    remove_idle(traced.graph)
    rewriter = _Rewriter(traced, forms)
    fusions = [rewriter.fuse(node) for node in list(traced.graph.nodes) if calls(node, *_CONVOLUTIONS)]
    remove_idle(traced.graph)
    return [fusion for fusion in fusions if fusion]


class _Rewriter:
    def __init__(self, traced: Any, forms: Mapping[Node, Form]) -> None:
        self._traced, self._forms = traced, dict(forms)
        with traced.graph.inserting_after(*traced.graph.find_nodes(op="placeholder")):
            self._shortcut = traced.graph.placeholder("shortcut")
        attributes = traced.graph.find_nodes(op="get_attr")
        self._variable = {id(self._attribute(node)) for node in attributes if not all(map(_only_reads, node.users))}

    def fuse(self, conv: Node) -> Fusion | None:
        given = _DEFAULTS | arguments_of(conv, _CONVOLUTIONS[conv.target])
        weights = self._constants(given["weight"], given["bias"])
        geometry = weights and _geometry(given, weights[0].shape[2:], "output_padding" in _CONVOLUTIONS[conv.target])
        if not (weights and geometry and self._is_ordinary(conv, weights[0])):
            return None

        chain, w, bias = [conv], *weights
        if (norm := self._batch_norm(chain[-1])) and (both := folded(w, bias, geometry, norm)):
            w, bias = both
            chain += chain[-1].users
        has_norm = len(chain) > 1
        if (residual := self._residual(chain)) is not None:
            chain += chain[-1].users
        if activation := _activation(chain[-1]):
            chain += chain[-1].users
        # Alone, it gains only where torch adds a bias in a second pass, or from our depthwise kernels.
        if len(chain) == 1 and bias is None and (geometry.groups == 1 or w.shape[1] > 1):
            return None

        fused = FusedConv(w, bias, geometry, activation, any(map(_adds_in_place, chain)))
        self._replace(chain, fused, given["input"], residual)
        layer = given["weight"].target.removeprefix("model.").removesuffix(".weight")
        return Fusion(layer, has_norm, residual is not None, activation) if len(chain) > 1 else None

    def _is_ordinary(self, conv: Node, w: Any) -> bool:
        """Without a batch axis, batch normalisation would take another axis for the channels."""
        form = self._forms.get(conv)
        return form is not None and len(form.shape) == w.dim() and w.is_floating_point()

    def _attribute(self, node: Node) -> Any:
        return operator.attrgetter(node.target)(self._traced)

    def _constants(self, *nodes: Node | None) -> list[Any] | None:
        """Their values, if all are None or plain tensors of the model that stay as they are."""
        if not all(node is None or (isinstance(node, fx.Node) and node.op == "get_attr") for node in nodes):
            return None
        values = [node and self._attribute(node) for node in nodes]
        return values if all(map(self._is_constant, values)) else None

    def _is_constant(self, value: Any) -> bool:
        return value is None or (type(value) in (torch.Tensor, nn.Parameter) and id(value) not in self._variable)

    def _batch_norm(self, node: Node) -> BatchNorm | None:
        if not (user := only_user(node)):
            return None
        names = BatchNorm._fields[:4]
        if user.op == "call_module" and type(module := self._attribute(user)) in _NORM_MODULES:
            values, eps = [getattr(module, name) for name in names], module.eps
            if private.has_forward_hooks(module) or not all(map(self._is_constant, values)):
                return None
        elif calls(user, functional.batch_norm):
            given = arguments_of(user, _NORM_PARAMETERS)
            values, eps = self._constants(*map(given.get, names)) or [None], given["eps"]
            if given["training"] is not False or isinstance(eps, fx.Node):
                return None
        else:
            return None
        # Without running statistics, it uses those of the batch.
        return None if values[0] is None else BatchNorm._make([*values, eps])

    def _residual(self, chain: Sequence[Node]) -> Node | None:
        if not (user := only_user(node := chain[-1])) or user.kwargs:
            return None
        if not (_adds_in_place(user) or (calls(user, operator.add, torch.add, "add") and len(user.args) == 2)):
            return None
        left, right = user.args[-2:]
        other = right if left is node else left
        if not isinstance(other, fx.Node) or other is node or self._forms.get(other) != self._forms[node]:
            return None
        # The fused layer leaves the residual as it is, so nobody must be waiting for the sum to appear there.
        if _adds_in_place(user) and other is left and not (len(other.users) == 1 and self._is_new(other)):
            return None
        # It runs in the convolution's place, so nothing since then may have made or changed the residual.
        between = chain[0].next
        while between in chain or (between.op == "get_attr" and between is not other):
            between = between.next
        return other if between is user else None

    def _is_new(self, node: Node) -> bool:
        """Whether its result is certain to share no memory."""
        if node.op == "call_module":
            return type(self._attribute(node)) is FusedConv
        return calls(node, *_CONVOLUTIONS)

    def _replace(self, chain: Sequence[Node], layer: FusedConv, x: Node, residual: Node | None) -> None:
        graph, name = self._traced.graph, f"fused_{chain[0].name}"
        self._traced.add_module(name, layer)
        with graph.inserting_before(chain[0]):
            fused = graph.call_module(name, (self._shortcut, x, residual))
        self._forms[fused] = self._forms[chain[-1]]
        chain[-1].replace_all_uses_with(fused)
        for node in reversed(chain):
            graph.erase_node(node)


def _adds_in_place(node: Node) -> bool:
    return calls(node, "add_") or (calls(node, in_place) and node.args[0] == "iadd")


def _only_reads(node: Node) -> bool:
    """Whether it is certain to leave a weight as it is, and to hand on no view of it."""
    if calls(node, getattr):
        return node.args[1] in ("dtype", "device", "shape")
    return calls(node, *_CONVOLUTIONS, functional.batch_norm)


def _geometry(given: Mapping[str, Any], taps: Sequence[int], transposed: bool) -> Geometry | None:
    """None if it depends on the input, or pads one end more than the other."""
    padding = given["padding"]
    numbers = given["stride"], 0 if isinstance(padding, str) else padding, given["dilation"], given["output_padding"]
    if not (expanded := per_axis(len(taps), *numbers)) or not is_integer(given["groups"]):
        return None
    strides, pads, dilations, output_pads = expanded
    if padding == "same":
        totals = [dilation * (size - 1) for size, dilation in zip(taps, dilations, strict=True)]
        if any(total % 2 for total in totals):
            return None
        pads = [total // 2 for total in totals]
    return Geometry(strides, pads, dilations, transposed, output_pads, given["groups"])


def _activation(node: Node) -> str | None:
    if not (user := only_user(node)):
        return None
    if calls(user, functional.gelu):
        return {"none": "gelu", "tanh": "gelu_tanh"}.get(user.kwargs.get("approximate", "none"))
    if calls(user, functional.hardtanh):
        given = arguments_of(user, ("input", "min_val", "max_val"))
        return "relu6" if (given.get("min_val"), given.get("max_val")) == (0, 6) else None
    return _ACTIVATIONS[user.target] if calls(user, *_ACTIVATIONS) else None
