"""`pycudnn::convolution` and `pycudnn::convolution_backward`: twins of aten's that need no `enable`.

The derivative of each is made of the two, so they are differentiable to any order.
"""

from collections.abc import Callable
from numbers import Integral
from typing import Any

import torch

from pycudnn import _torch_private as private
from pycudnn.torch import _kernels
from pycudnn.torch._override import Kernel, Tensor
from pycudnn.torch._second_derivative import ATEN, Operators, second_derivative
from pycudnn.torch._state import STATE, Flags

_GEOMETRY = (
    "SymInt[] stride, SymInt[] padding, SymInt[] dilation, bool transposed, SymInt[] output_padding, SymInt groups"
)
_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
# Unless it is strict, torch.export runs the program on stand-ins.
_PLAIN_OR_EXPORTED_TYPES = (*_PLAIN_TYPES, private.FakeTensor)
_library = torch.library.Library("pycudnn", "DEF")


def _is_transformed() -> bool:
    """Whether `torch.func` or forward-mode AD is at work. They have rules for aten's operators only."""
    return bool(private.are_functorch_transforms_active() or private.is_in_forward_mode())


def are_plain(*tensors: Any) -> bool:
    """Whether pycudnn's operators mean for these what aten's do."""
    return (
        private.IS_COMPLETE
        and not _is_transformed()
        and all(
            type(tensor) in _PLAIN_OR_EXPORTED_TYPES
            and tensor.device.type == STATE.device_type
            and tensor.layout == torch.strided
            and not tensor.is_nested
            and tensor.is_floating_point()
            for tensor in tensors
        )
    )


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
    if _is_transformed():
        return ATEN
    if torch.compiler.is_compiling() or private.active_dispatch_modes() or torch.jit.is_tracing():
        return _DISPATCHED
    for tensor in tensors:
        if tensor is not None and not _holds_its_values(tensor):
            return _DISPATCHED
    return _RECORDED if torch.is_grad_enabled() else _UNRECORDED


def are_dispatched(*tensors: Tensor | None) -> bool:
    """Returns whether a compiler, a tracer or a dispatch mode must see an operator on these."""
    return operators_for(*tensors) is _DISPATCHED


def are_unobserved(*tensors: Tensor | None) -> bool:
    """Whether neither autograd nor a compiler needs to see an operator on these."""
    operators = operators_for(*tensors)
    if operators is _RECORDED:
        return not any(tensor is not None and tensor.requires_grad for tensor in tensors)
    return operators is _UNRECORDED


def _holds_its_values(tensor: Tensor) -> bool:
    return bool(
        type(tensor) in _PLAIN_TYPES
        and private.has_storage(tensor)
        and not (tensor.is_neg() or private.is_zero_tensor(tensor))
    )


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
    _kernels.convolution,
    _save_forward,
    _differentiate_forward,
)
_backwards = _define(
    "convolution_backward",
    f"(Tensor grad_output, Tensor input, Tensor weight, SymInt[]? bias_sizes, {_GEOMETRY}, bool[3] output_mask)"
    " -> (Tensor, Tensor, Tensor)",
    _kernels.convolution_backward,
    _save_backward,
    _differentiate_backward,
)
_DISPATCHED, _RECORDED, _UNRECORDED = map(Operators, _forwards, _backwards)
