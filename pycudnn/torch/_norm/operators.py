"""`pycudnn::norm` and its companions: a norm with its residual and activation as one operator.

`norm` returns the new running statistics, as compilers want. `norm_` updates them in place, for eager calls.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from pycudnn._core import torch_private as private
from pycudnn._core.activations import ACTIVATIONS
from pycudnn._core.strides import fastest_first
from pycudnn._engine.calls.arguments import Arguments
from pycudnn._engine.calls.call import Call
from pycudnn._engine.calls.dispatch import Function
from pycudnn._norm.binding import Layer, bound, problem_of
from pycudnn._norm.problem import GRADIENTS, NEW_RUNNING, STATISTICS
from pycudnn.torch import _override
from pycudnn.torch._override import Operator, Outcome, Tensor
from pycudnn.torch._state import Flags, Settings

# An operator takes an activation's place in this list. Exported programs hold those numbers.
ACTIVATION_CODES = (None, *ACTIVATIONS)
_library = torch.library.Library("pycudnn", "FRAGMENT")


class Inputs(NamedTuple):
    """The arguments of `norm` and `norm_`. With 0 groups it is a batch norm."""

    x: Tensor
    weight: Tensor | None
    bias: Tensor | None
    residual: Tensor | None
    running_mean: Tensor | None
    running_var: Tensor | None
    momentum: float
    eps: float
    groups: int
    training: bool
    activation: int
    negative_slope: float
    channels_last: bool

    @property
    def updates(self) -> bool:
        return self.training and self.running_mean is not None


class BackwardInputs(NamedTuple):
    """The arguments of `norm_backward`. It gives dresidual too if it has a second_dy, a residual or y."""

    x: Tensor
    dy: Tensor
    second_dy: Tensor | None
    mean: Tensor
    inv_std: Tensor
    weight: Tensor | None
    bias: Tensor | None
    residual: Tensor | None
    y: Tensor | None
    # Which of dx, dweight and dbias are wanted.
    mask: Sequence[bool]
    groups: int
    training: bool
    activation: int
    negative_slope: float
    channels_last: bool

    @property
    def wanted(self) -> tuple[bool, ...]:
        return *self.mask, any(each is not None for each in (self.second_dy, self.residual, self.y))


def _forward(results: tuple[str, ...], settings: Settings, flags: Flags, *arguments: Any) -> Outcome:
    given = Inputs(*arguments)
    # As in torch, autograd is not told that the running statistics change.
    running = (None if each is None else each.data for each in given[4:6])
    arrays = [*given[:4], *running, *[None] * 5]
    layer = _layer(results if given.updates else results[:3], given.eps, given)
    call = _FORWARD.invoke(arrays, layer, given.momentum, 0.0, None, settings.options or flags.options())
    return Outcome(tuple(arrays[6 : 6 + len(results)]), call)


def _backward(settings: Settings, flags: Flags, *arguments: Any) -> Outcome:
    given = BackwardInputs(*arguments)
    arrays = [*given[:9], *[None] * len(GRADIENTS)]
    layer = _layer(tuple(name for name, wanted in zip(GRADIENTS, given.wanted, strict=True) if wanted), 0.0, given)
    call = _BACKWARD.invoke(arrays, layer, 1.0, 0.0, None, settings.options or flags.options())
    return Outcome(tuple(arrays[9:]), call)


def _layer(results: tuple[str, ...], eps: float, given: Inputs | BackwardInputs) -> tuple[Layer, bool]:
    activation = ACTIVATION_CODES[given.activation], given.negative_slope
    return Layer(results, given.groups or None, given.training, eps, *activation), given.channels_last


def _bind(arguments: Arguments) -> Call:
    return bound(problem_of(arguments, *arguments.keywords), arguments)


def _like_x(given: Inputs | BackwardInputs) -> Tensor:
    x = given.x
    return torch.empty_permuted(
        x.shape, fastest_first(x.dim(), given.channels_last)[::-1], dtype=x.dtype, device=x.device
    )


def _fake_forward(*arguments: Any) -> tuple[Tensor | None, ...]:
    x = (given := Inputs(*arguments)).x
    shape = (x.shape[0], given.groups) if given.groups else (x.shape[1],)
    statistics = (x.new_empty(shape, dtype=torch.promote_types(x.dtype, torch.float32)) for _ in STATISTICS)
    running = (each.new_empty(each.shape) if given.updates else None for each in arguments[4:6])
    return _like_x(given), *statistics, *running


def _fake_backward(*arguments: Any) -> tuple[Tensor | None, ...]:
    given = BackwardInputs(*arguments)
    parameters = (None if each is None else each.new_empty(each.shape) for each in (given.weight, given.bias))
    gradients = _like_x(given), *parameters, _like_x(given)
    return tuple(each if wanted else None for each, wanted in zip(gradients, given.wanted, strict=True))


def _define(
    name: str, schema: str, results: tuple[str, ...], kernel: _override.Kernel, fake: Callable[..., Any]
) -> Any:
    _library.define(f"{name}({schema}) -> ({', '.join(['Tensor'] * len(results))})", tags=torch.Tag.pt2_compliant_tag)
    slots = {each: each for each in (*Inputs._fields[:6], *BackwardInputs._fields[:9])} | {"momentum": "alpha"}
    operator = Operator(f"pycudnn::{name}", kernel, slots, results, advances_versions=False)
    _library.impl(name, private.uncompiled(_override.default_kernel(operator)), "CompositeExplicitAutograd")
    torch.library.register_fake(operator.overload, fake, lib=_library)
    return operator.overload


_RESULTS = ("y", *STATISTICS, *NEW_RUNNING)
_FORWARD = Function(("x",), (), _bind, (*Inputs._fields[1:6], *_RESULTS), keyed=True)
_BACKWARD = Function(("x",), (), _bind, (*BackwardInputs._fields[1:9], *GRADIENTS), keyed=True)

_LAYER = "int groups, bool training, int activation, float negative_slope, bool channels_last"
_SCHEMA = (
    "Tensor x, Tensor? weight, Tensor? bias, Tensor? residual, Tensor{}? running_mean, Tensor{}? running_var, "
    f"float momentum, float eps, {_LAYER}"
)
NORM = _define("norm", _SCHEMA.format("", ""), _RESULTS, lambda *given: _forward(_RESULTS, *given), _fake_forward)
NORM_IN_PLACE = _define(
    "norm_",
    _SCHEMA.format("(a!)", "(b!)"),
    _RESULTS[:3],
    lambda *given: _forward(_RESULTS[:3], *given),
    lambda *given: _fake_forward(*given)[:3],
)
NORM_BACKWARD = _define(
    "norm_backward",
    "Tensor x, Tensor dy, Tensor? second_dy, Tensor mean, Tensor inv_std, Tensor? weight, Tensor? bias, "
    f"Tensor? residual, Tensor? y, bool[3] mask, {_LAYER}",
    GRADIENTS,
    _backward,
    _fake_backward,
)
for _name in ("norm_", "norm_backward"):
    _library.impl(_name, torch.library.fallthrough_kernel, "Autograd")
