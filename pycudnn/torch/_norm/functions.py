"""Computes the norms of `torch.nn.functional` with an epilogue: activation(norm(input) + residual).

Tensors that are out of the ordinary, or not on a GPU, go to torch's functions.
"""

import math

import torch
from torch.nn import functional

from pycudnn._core import checks
from pycudnn._core.activations import NEGATIVE_SLOPE, checked_activation
from pycudnn._norm.functions import checked_eps
from pycudnn.errors import ArgumentError, ArgumentTypeError
from pycudnn.torch._activations import activated
from pycudnn.torch._norm.derivatives import recorded_norm
from pycudnn.torch._norm.operators import ACTIVATION_CODES, NORM, NORM_IN_PLACE, Inputs
from pycudnn.torch._override import Tensor
from pycudnn.torch._routing import are_dispatched, are_plain, are_unobserved


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    activation: str | None = None,
    negative_slope: float = NEGATIVE_SLOPE,
    residual: Tensor | None = None,
) -> Tensor:
    """Computes `torch.nn.functional.batch_norm` with pycudnn, together with the residual and the activation."""
    tensors = input, weight, bias, residual, running_mean, running_var
    if not _are_ours(*tensors):
        _check_epilogue(input, residual, activation, negative_slope)
        y = functional.batch_norm(input, running_mean, running_var, weight, bias, training, momentum, eps)
        return _epilogue(y, residual, activation, negative_slope)
    training = checks.flag("training", training)
    return normalize(_inputs(tensors, momentum, eps, 0, training, activation, negative_slope))[0]


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    activation: str | None = None,
    negative_slope: float = NEGATIVE_SLOPE,
    residual: Tensor | None = None,
) -> Tensor:
    """Computes `torch.nn.functional.group_norm` with pycudnn, together with the residual and the activation.

    The result keeps the input's layout. Under autocast it is float32, as torch's is.
    """
    tensors: tuple[Tensor, ...] = input, weight, bias, residual, None, None
    if not _are_ours(*tensors):
        _check_epilogue(input, residual, activation, negative_slope)
        y = functional.group_norm(input, num_groups, weight, bias, eps)
        return _epilogue(y, residual, activation, negative_slope)
    if input.is_cuda and torch.is_autocast_enabled("cuda") and input.dtype != torch.float64:
        tensors = *(None if each is None else each.float() for each in tensors[:4]), None, None
    groups = checks.integer("num_groups", num_groups, 1)
    return normalize(_inputs(tensors, 1.0, eps, groups, True, activation, negative_slope))[0]


def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    activation: str | None = None,
    negative_slope: float = NEGATIVE_SLOPE,
    residual: Tensor | None = None,
) -> Tensor:
    """Computes `torch.nn.functional.instance_norm` with pycudnn, together with the residual and the activation.

    The result keeps the input's layout.
    """
    tensors, running = (input, weight, bias, residual), (running_mean, running_var)
    if not _are_ours(*tensors, *running) or not input.numel():
        _check_epilogue(input, residual, activation, negative_slope)
        y = functional.instance_norm(input, *running, weight, bias, use_input_stats, momentum, eps)
        return _epilogue(y, residual, activation, negative_slope)
    if not use_input_stats:
        return normalize(_inputs((*tensors, *running), momentum, eps, 0, False, activation, negative_slope))[0]
    if math.prod(input.shape[2:]) == 1:
        raise ArgumentError(f"input.shape={tuple(input.shape)} has one value per channel; training needs more")
    _check_running(input, running_mean=running_mean, running_var=running_var)
    return normalize_instances(_inputs((*tensors, *running), momentum, eps, 0, True, activation, negative_slope))


def normalize_instances(given: Inputs) -> Tensor:
    """Returns y of an instance norm. Its running statistics follow the average of the samples'."""
    x, momentum, size = given.x, given.momentum, math.prod(given.x.shape[2:])
    y, mean, inv_std = normalize(given._replace(running_mean=None, running_var=None, groups=int(x.shape[1])))
    if given.running_mean is not None:
        given.running_mean.copy_(given.running_mean * (1 - momentum) + mean.mean(0) * momentum)
    if given.running_var is not None:
        variance = (inv_std**-2 - given.eps).clamp_min(0).mean(0) * (size / (size - 1))
        given.running_var.copy_(given.running_var * (1 - momentum) + variance * momentum)
    return y


def normalize(given: Inputs) -> tuple[Tensor, Tensor, Tensor]:
    """Returns y, mean and inv_std, by the cheapest way that autograd and the compilers allow."""
    if not are_dispatched(*given[:6]):
        y, mean, inv_std = (NORM_IN_PLACE if are_unobserved(*given[:6]) else recorded_norm)(*given)
        return y, mean, inv_std
    y, mean, inv_std, *new = NORM(*given)
    if given.updates:
        old: Tensor
        for old, each in zip(given[4:6], new, strict=True):
            old.copy_(each)
    return y, mean, inv_std


def _inputs(
    tensors: tuple[Tensor, ...], momentum: float, eps: float, groups: int, training: bool, *activation: object
) -> Inputs:
    name, slope = checked_activation(*activation)
    x, weight, bias, residual, running_mean, running_var = tensors
    channels_last = x.dim() > 2 and x.stride(1) == 1 and not x.is_contiguous()
    layer = checks.real("momentum", momentum), checked_eps(eps), groups, training
    code = ACTIVATION_CODES.index(name)
    return Inputs(x, weight, bias, residual, running_mean, running_var, *layer, code, slope, channels_last)


def _are_ours(x: Tensor, *others: Tensor | None) -> bool:
    """Returns whether the kernels take these. The last two are the running statistics, which can have no gradient."""
    is_fixed = not any(getattr(each, "requires_grad", False) for each in others[-2:])
    return are_plain(x, *(each for each in others if each is not None)) and x.dim() <= 5 and is_fixed


def _check_epilogue(x: Tensor, residual: Tensor | None, activation: str | None, negative_slope: float) -> None:
    """Refuses a wrong residual or activation before torch's norm has updated the running statistics."""
    checked_activation(activation, negative_slope)
    if residual is None:
        return
    if not isinstance(residual, torch.Tensor) or residual.dtype != x.dtype:
        raise ArgumentTypeError(f"residual must be a tensor of the input's dtype, {x.dtype}")
    if residual.shape != x.shape:
        raise ArgumentError(f"residual.shape={tuple(residual.shape)} must be {tuple(x.shape)}")
    if residual.device != x.device:
        raise ArgumentError(f"residual is on device='{residual.device}' but the input is on device='{x.device}'")


def _check_running(x: Tensor, **statistics: Tensor | None) -> None:
    for name, each in statistics.items():
        if each is not None and each.shape != x.shape[1:2]:
            raise ArgumentError(f"{name}.shape={tuple(each.shape)} must be {tuple(x.shape[1:2])}")
        if each is not None and each.dtype not in (x.dtype, torch.promote_types(x.dtype, torch.float32)):
            raise ArgumentTypeError(f"{name}.dtype={each.dtype} does not go with the input's, {x.dtype}")
        if each is not None and each.device != x.device:
            raise ArgumentError(f"{name} is on device='{each.device}' but the input is on device='{x.device}'")


def _epilogue(y: Tensor, residual: Tensor | None, activation: str | None, negative_slope: float) -> Tensor:
    return activated(y if residual is None else y + residual, activation, negative_slope)
