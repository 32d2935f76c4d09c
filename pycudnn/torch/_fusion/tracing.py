"""Traces a copy of a model with torch.fx. A submodule that a trace would not do justice to is kept whole."""

import copy
import dataclasses
import logging
import operator
from collections import OrderedDict
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import fx, nn

from pycudnn._core import torch_private as private
from pycudnn.errors import ArgumentError
from pycudnn.torch._fusion import inputs

# torch.fx keeps torch's own modules whole. These are opened, so that a pattern needs to know only their functions.
_OPENED = (
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
    *(nn.ReLU, nn.ReLU6, nn.Hardtanh, nn.SiLU, nn.GELU, nn.Hardswish, nn.Identity, nn.Dropout),
)


def trace(model: Any, template: Any) -> Any:
    """A `GraphModule` that takes the list of tensors that `inputs.split` gives."""
    whole: set[str] = set()
    while True:
        # A trace that fails may leave its stand-ins for tensors in the modules.
        root, tracer = _Root(copied(model), template), _Tracer(whole)
        try:
            return fx.GraphModule(root, tracer.trace(root))
        except Exception as error:
            name, reason = tracer.failed_in, f"{type(error).__name__}: {error}"
            if name in (None, "model") or name in whole:
                raise ArgumentError(f"torch.fx cannot trace the model's forward method. {reason}") from error
            logging.getLogger("pycudnn").info("nothing is fused in %s, which cannot be traced. %s", name, reason)
            whole |= _names_of_same_class(root, name)


def copied(model: Any) -> Any:
    # The old weight_norm and spectral_norm keep results of autograd, which refuse to be copied.
    computed = (each for module in model.modules() for each in vars(module).values() if isinstance(each, torch.Tensor))
    try:
        return copy.deepcopy(model, {id(each): each.detach().clone() for each in computed if not each.is_leaf})
    except (TypeError, RuntimeError) as error:
        raise ArgumentError(f"fuse works on a copy of the model, which cannot be made: {error}") from error


def _names_of_same_class(root: Any, name: str) -> set[str]:
    """Each failure costs a new trace, and a model repeats its blocks."""
    kind = type(root.get_submodule(name))
    if kind.__module__.startswith("torch.nn."):
        return {name}  # A container fails for what it holds.
    return {other for other, module in root.named_modules() if type(module) is kind} - {"model"}


def in_place(name: str, left: Any, right: Any) -> Any:
    """Such as `left += right`, for "iadd"."""
    return getattr(operator, name)(left, right)


def _recording(name: str) -> Callable[[Any, Any], Any]:
    return lambda left, right: left.tracer.create_proxy("call_function", in_place, (name, left, right), {})


class _Proxy(fx.Proxy):  # type: ignore[misc]
    """torch.fx would record `a += b` as `a + b`, which other names and views of `a` do not see."""

    __iadd__, __isub__, __imul__, __itruediv__ = map(_recording, ("iadd", "isub", "imul", "itruediv"))


class _Root(nn.Module):  # type: ignore[misc]
    """torch.fx would give every parameter of the model a stand-in, even one that is meant to stay None."""

    def __init__(self, model: Any, template: Any) -> None:
        super().__init__()
        self.model, self._template = model, template

    def forward(self, tensors: Any) -> Any:
        if private.has_forward_hooks(self.model):
            raise fx.proxy.TraceError("it has hooks, which would not be called again")
        return self.model(*inputs.joined(tensors, self._template))


class _Tracer(fx.Tracer):  # type: ignore[misc]
    proxy_buffer_attributes = True

    def __init__(self, whole: Collection[str] = ()) -> None:
        super().__init__()
        self._whole, self._autocasts = whole, _open_autocasts()
        # The innermost module that an exception came from.
        self.failed_in: str | None = None

    def proxy(self, node: Any) -> Any:
        if _open_autocasts() != self._autocasts:
            raise fx.proxy.TraceError("it sets autocast, which a trace does not record")
        return _Proxy(node, self)

    def create_arg(self, value: Any) -> Any:
        """torch.fx would make plain dicts of the results of torchvision and transformers."""
        argument = super().create_arg(value)
        if type(value) is OrderedDict:
            return self.create_node("call_function", OrderedDict, (argument,), {})
        if isinstance(value, dict) and dataclasses.is_dataclass(value):
            return self.create_node("call_function", type(value), (), argument)
        return argument

    def is_leaf_module(self, module: Any, name: str) -> bool:
        if name in self._whole or private.has_forward_hooks(module):
            return True
        return type(module) not in _OPENED and bool(super().is_leaf_module(module, name))

    def call_module(self, module: Any, forward: Any, arguments: Any, keywords: Any) -> Any:
        name = self.path_of_module(module)
        if self.is_leaf_module(module, name):
            return super().call_module(module, forward, arguments, keywords)
        try:
            before = _state(module)
            result = super().call_module(module, forward, arguments, keywords)
            if changed := [key for key, held in _state(module).items() if not _is_same(held, before.get(key))]:
                raise fx.proxy.TraceError(f"it changes its attribute {changed[0]}, which a trace does not record")
        except Exception:
            self.failed_in = self.failed_in or name
            raise
        return result


def _open_autocasts() -> int:
    torch.autocast_increment_nesting()
    return int(torch.autocast_decrement_nesting())


def _state(module: Any) -> dict[str, list[Any]]:
    """Each attribute with its items, since buffers and caches live in dicts and lists."""
    return {
        key: [value, *(value.values() if isinstance(value, dict) else value if isinstance(value, list) else ())]
        for key, value in vars(module).items()
    }


def _is_same(now: list[Any], before: list[Any] | None) -> bool:
    return before is not None and len(now) == len(before) and all(map(operator.is_, now, before))
