"""`pycudnn::convolution` and `pycudnn::convolution_backward`: twins of aten's that need no `enable`.

The derivative of each is made of the two, so they are differentiable to any order.
"""

from collections.abc import Callable
from numbers import Integral
from typing import Any

import torch

from pycudnn._core import torch_private as private
from pycudnn.torch._conv import kernels
from pycudnn.torch._conv.second_derivative import ATEN, Operators, second_derivative
from pycudnn.torch._override import Kernel, Tensor
from pycudnn.torch._routing import are_dispatched, is_transformed
from pycudnn.torch._state import STATE, Flags

_GEOMETRY = (
    "SymInt[] stride, SymInt[] padding, SymInt[] dilation, bool transposed, SymInt[] output_padding, SymInt groups"
)
_library = torch.library.Library("pycudnn", "DEF")


def is_integer(value: Any) -> bool:
    """An eager call goes around the dispatcher, which would refuse a float or a bool that equals one."""
    return type(value) is int or (isinstance(value, Integral) and not isinstance(value, bool))


def count_for_torch(tensor: Any) -> None:
    """Notes a call that is handed to one of torch's functions, unless `enable` is going to see it."""
    # Compiled code would depend on the count, and be compiled again for every value.
    if not torch.compiler.is_compiling() and not (
        STATE.settings.is_enabled and isinstance(tensor, torch.Tensor) and tensor.device.type == STATE.device_type
    ):
        STATE.counts["torch"] += 1


def operators_for(*tensors: Tensor | None) -> Operators:
    """The dispatcher and its autograd wrapper cost several times a launch, so an eager call goes around them."""
    if is_transformed():
        return ATEN
    if are_dispatched(*tensors):
        return _DISPATCHED
    return _RECORDED if torch.is_grad_enabled() else _UNRECORDED


def _save_forward(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, w, bias, *ctx.geometry = inputs
    ctx.bias_sizes = None if bias is None else bias.shape
    ctx.save_for_backward(x, w)


def _differentiate_forward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    need = list(ctx.needs_input_grad[:3])
    primals = dy, *ctx.saved_tensors
    gradients = operators_for(*primals).backward(*primals, ctx.bias_sizes, *ctx.geometry, need)
    return *(each if needed else None for each, needed in zip(gradients, need, strict=True)), *[None] * 6


def _save_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor | None, ...]) -> None:
    dy, x, w, _, *ctx.geometry, _ = inputs
    ctx.save_for_backward(dy, x, w)
    ctx.set_materialize_grads(False)


def _differentiate_backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
    primals, need = ctx.saved_tensors, ctx.needs_input_grad[:3]
    operators = operators_for(*primals, *cotangents)
    return *second_derivative(operators, primals, cotangents, ctx.geometry, need), *[None] * 8


def _define(
    name: str, schema: str, ours: Kernel, save: Callable[..., None], differentiate: Callable[..., Any]
) -> tuple[Any, Any, Any]:
    """One computation in three forms: as an operator, as an autograd function, and bare."""
    aten = getattr(torch.ops.aten, name).default

    def kernel(*arguments: Any) -> Any:
        # Once enabled, aten's operator is ours, and counts the call.
        settings = STATE.settings
        result = None if settings.is_enabled else ours(settings, Flags.now(), *arguments).result
        return aten(*arguments) if result is None else result

    uncompiled = private.uncompiled(kernel)

    def forward(ctx: Any, *arguments: Any) -> Any:
        save(ctx, arguments, result := uncompiled(*arguments))
        return result

    _library.define(name + schema, tags=torch.Tag.pt2_compliant_tag)
    operator = getattr(torch.ops.pycudnn, name).default
    _library.impl(name, uncompiled, "CompositeExplicitAutograd")
    torch.library.register_fake(operator, lambda *arguments: aten(*arguments), lib=_library)
    torch.library.register_autograd(operator, differentiate, setup_context=save, lib=_library)
    methods = {"forward": staticmethod(forward), "backward": staticmethod(differentiate)}
    function: Any = type("Pycudnn" + name.title().replace("_", ""), (torch.autograd.Function,), methods)
    # `Function.apply` only adds care for the wrappers of `torch.func`, which never come this way.
    return operator, super(torch.autograd.Function, function).apply, uncompiled


_forwards = _define(
    "convolution",
    f"(Tensor input, Tensor weight, Tensor? bias, {_GEOMETRY}) -> Tensor",
    kernels.convolution,
    _save_forward,
    _differentiate_forward,
)
_backwards = _define(
    "convolution_backward",
    f"(Tensor grad_output, Tensor input, Tensor weight, SymInt[]? bias_sizes, {_GEOMETRY}, bool[3] output_mask)"
    " -> (Tensor, Tensor, Tensor)",
    kernels.convolution_backward,
    _save_backward,
    _differentiate_backward,
)
_DISPATCHED, _RECORDED, _UNRECORDED = map(Operators, _forwards, _backwards)
