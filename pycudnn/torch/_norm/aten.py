"""Computes the operators that torch's batch, group and instance norms reach, or leaves a call to torch.

Which results they have, and with what dtypes and strides, varies with the arguments and with torch's release. So
torch's own kernel runs once for each kind of call, and its results are the pattern for ours. It raises the errors too.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from operator import attrgetter
from typing import Any, NamedTuple

import torch

from pycudnn._core import torch_private as private
from pycudnn._core.cache import Cache
from pycudnn._engine.calls.arguments import Arguments
from pycudnn._engine.calls.call import Call
from pycudnn._engine.calls.dispatch import Function
from pycudnn._norm.binding import Layer, bound, problem_of
from pycudnn._norm.problem import RUNNING, STATISTICS
from pycudnn.errors import ArgumentError, ArgumentTypeError, NotSupportedError
from pycudnn.torch import _override
from pycudnn.torch._fallback import DEFERRED, Refusal, attempt, may_defer, upgrade_at_new_size
from pycudnn.torch._override import Operator, Outcome, Tensor
from pycudnn.torch._state import STATE, Flags, Settings

# The slot that an argument fills, by each name that it has in one of the schemas.
_OPERANDS = {
    "input": "x",
    **{name: name for name in ("weight", "bias", *RUNNING)},
    **dict.fromkeys(("grad_out", "grad_output"), "dy"),
    **dict.fromkeys(("mean", "save_mean"), "mean"),
    **dict.fromkeys(("rstd", "save_invstd", "save_var"), "inv_std"),
    **dict.fromkeys(("momentum", "exponential_average_factor"), "alpha"),
}
_FORWARD, _BACKWARD = ("y", *STATISTICS), ("dx", "dweight", "dbias")
_SLOTS = ("dy", "weight", "bias", *RUNNING, *STATISTICS, "y", *_BACKWARD)


class _Form(NamedTuple):
    shape: Sequence[int]
    strides: Sequence[int]
    dtype: Any
    device: Any


# This maps the forms of a call's arguments to those of torch's results.
_patterns = Cache[tuple[_Form | None, ...]](4096, "torch's norms")


def _batch_norm(named: Mapping[str, Any]) -> Layer | None:
    # cuDNN's backward pass is only for training.
    training = named.get("training", named.get("train", True))
    return Layer((), None, training, named.get("eps", named.get("epsilon")))


def _group_norm(named: Mapping[str, Any]) -> Layer | None:
    shape = named["input"].shape
    is_plain = len(shape) >= 2 and (named["N"], named["C"], named["HxW"]) == (*shape[:2], math.prod(shape[2:]))
    return Layer((), named["group"], True, named.get("eps", 0.0)) if is_plain and named["group"] > 0 else None


@cache
def _operator(name: str) -> Operator:
    names = [each.name for each in private.schema_of(getattr(torch.ops.aten, name).default).arguments]
    results = _BACKWARD if name.endswith("backward") else _FORWARD
    layer_of = _group_norm if "group" in name else _batch_norm
    kernel = partial(_kernel, f"aten::{name}", names, results, layer_of)
    return Operator(f"aten::{name}", kernel, _OPERANDS, results, attrgetter("norms"), advances_versions=False)


def aten_operators() -> list[Operator]:
    """Returns the operators to replace. An instance norm reaches those of a batch norm."""
    if STATE.device_type == "cuda" and not torch.version.cuda:
        return []  # A build without CUDA has no kernels to replace.
    libraries = ("native", "cudnn") if STATE.device_type == "cuda" else ("native",)
    forwards = (*(f"{library}_batch_norm" for library in libraries), "native_group_norm")
    return [_operator(name + ending) for name in forwards for ending in ("", "_backward")]


def _kernel(
    operator: str,
    names: Sequence[str],
    result_slots: Sequence[str],
    layer_of: Callable[[Mapping[str, Any]], Layer | None],
    settings: Settings,
    flags: Flags,
    *arguments: Any,
) -> Outcome:
    named = dict(zip(names, arguments, strict=True))
    if not flags.is_cudnn_enabled or not named["input"].numel() or (layer := layer_of(named)) is None:
        return Outcome()
    x, options = named["input"], settings.options or flags.options()
    if "cudnn" in operator and _cudnn_is_as_fast(x, layer):
        return Outcome()
    upgrade = upgrade_at_new_size((operator, layer, x.shape[:2]), x) if may_defer(settings, options) else None
    # A capture is no exception. To learn the forms of the results would put torch's kernel into the graph beside ours.
    if upgrade and not upgrade.is_due():
        return DEFERRED
    given = {_OPERANDS[name]: value for name, value in named.items() if name in _OPERANDS}
    momentum = given.pop("alpha", 1.0)
    if "dy" in given:
        given = {slot: each for slot, each in given.items() if slot not in (RUNNING if layer.training else STATISTICS)}
    # torch changes them without telling autograd, which has saved them.
    given |= {slot: given[slot].data for slot in RUNNING if given.get(slot) is not None}

    key = operator, *(_described(value) for name, value in named.items() if _OPERANDS.get(name) != "alpha")
    pattern = _patterns.get_or_build(key, partial(_torchs_results, operator, named))
    results = [form and torch.empty_strided(*form[:2], dtype=form.dtype, device=form.device) for form in pattern]
    has_data = [each is not None and each.numel() > 0 for each in results]
    # cuDNN may ask for memory in which its forward pass leaves something to its backward pass.
    if any(has_data[len(result_slots) :]) or not any(has_data):
        return Outcome()
    given |= {slot: each for slot, each, is_wanted in zip(result_slots, results, has_data, strict=False) if is_wanted}
    arrays = [given["x"], *map(given.get, _SLOTS)]
    try:
        call = attempt(_NORM, settings, options, arrays, layer, momentum, upgrade)
    except ArgumentError:
        return Outcome(repeats=False)  # The running statistics overlap another argument, which torch allows.
    return call if isinstance(call, Outcome) else Outcome(tuple(results), call)


def _cudnn_is_as_fast(x: Tensor, layer: Layer) -> bool:
    """Returns whether the call is one that cuDNN computes as fast as we do.

    cuDNN has one persistent kernel for a channels-last float16 batch that fits on the chip, where we launch three.

    It needs a channel count that is a power of two, and from 1,024 channels on it falls behind.
    """
    is_its_kind = layer.training and x.dtype == torch.float16 and x.dim() > 2 and x.stride(1) == 1
    fits = x.nbytes <= torch.cuda.get_device_properties(x.device).L2_cache_size
    return bool(is_its_kind and fits and x.shape[1] in (64, 128, 256, 512))


def _described(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return _Form(value.shape, value.stride(), value.dtype, value.device)
    return tuple(value) if isinstance(value, list) else value


def _torchs_results(operator: str, named: Mapping[str, Tensor]) -> tuple[_Form | None, ...]:
    """Runs torch's kernel, and returns the forms of its results. It gets copies of the running statistics."""
    arguments = (each.clone() if name in RUNNING and each is not None else each for name, each in named.items())
    return tuple(map(_described, _override.original(operator)(*arguments)))


def _bind(arguments: Arguments) -> Call:
    settings, layer = arguments.keywords
    try:
        return bound(problem_of(arguments, layer), arguments, may_defer(settings, arguments.options))
    except (ArgumentError, ArgumentTypeError, NotSupportedError) as error:
        return Refusal(error)


_NORM = Function(("x",), (), _bind, _SLOTS, keyed=True)
