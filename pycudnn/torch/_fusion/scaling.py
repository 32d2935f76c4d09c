"""Reads a node as a scale and a shift for each channel, which a convolution's weights can take in."""

from typing import Any, NamedTuple

import torch

from pycudnn.torch._graphs.calls import Node, call_of, is_dense, value_of


class Scaling(NamedTuple):
    """(y - mean) / sqrt(variance + eps) / divisor * factor * sign + shift * shift_sign.

    Each field is a node or a number, and later a tensor or a number. The two signs may be any numbers.
    """

    mean: Any = 0
    variance: Any = None
    eps: Any = 0
    divisor: Any = 1
    factor: Any = 1
    sign: Any = 1
    shift: Any = 0
    shift_sign: Any = 1


def scaling_of(node: Node, y: Node) -> Scaling | None:
    """Returns what a node does to y, if that is of this kind. Its other arguments may or may not be constant."""
    name, given, _ = call_of(node)
    if [each for each in given.values() if each is y] != [y]:
        return None
    if name == "batch_norm":
        return _normalisation(given) if given["input"] is y and given["training"] is False else None
    if name not in ("add", "sub", "mul", "div", "neg", "addcmul"):
        return None
    if not all(each is y or _is_per_channel(each, value_of(y)) for each in given.values()):
        return None
    is_first = given.get("input") is y
    other = given.get("other" if is_first else "input")
    if name in ("add", "sub") and not isinstance(given["alpha"], torch.fx.Node):
        sign = given["alpha"] if name == "add" else -given["alpha"]
        return Scaling(shift=other, shift_sign=sign) if is_first else Scaling(shift=other, sign=sign)
    if name == "addcmul" and not is_first:
        factor = given["tensor2" if given["tensor1"] is y else "tensor1"]
        return Scaling(factor=factor, sign=given["value"], shift=other)
    if name == "div" and is_first:
        return Scaling(divisor=other)
    return {"mul": Scaling(factor=other), "neg": Scaling(sign=-1)}.get(name)


def _normalisation(given: Any) -> Scaling:
    optional = {"factor": given["weight"], "shift": given["bias"]}
    affine = {name: each for name, each in optional.items() if each is not None}
    return Scaling(given["running_mean"], given["running_var"], given["eps"], **affine)


def _is_per_channel(argument: Any, y: Any) -> bool:
    if not isinstance(argument, torch.fx.Node):
        return isinstance(argument, int | float)
    if not is_dense(value := value_of(argument)) or value.dim() > y.dim():
        return False
    # Comparing a symbolic size would add a guard.
    sizes = [1] * (y.dim() - value.dim()) + [each if isinstance(each, int) else None for each in value.shape]
    return set(sizes[:1] + sizes[2:]) == {1} and (sizes[1] == 1 or (sizes[1] is not None and sizes[1] == y.shape[1]))
