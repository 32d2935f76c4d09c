"""The class of a fused model, which derives from that of the model."""

import functools
import weakref
from collections.abc import Hashable, Sequence
from typing import Any, Self

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from pycudnn._core import torch_private as private
from pycudnn.errors import ArgumentError
from pycudnn.torch._fusion.backend import RUNS, Run
from pycudnn.torch._fusion.derived import is_capturing
from pycudnn.torch._fusion.guarding import SNAPSHOTS
from pycudnn.torch._fusion.ownership import keeping_weights_exclusive, make_weights_exclusive, storages_of
from pycudnn.torch._fusion.refolding import Refold
from pycudnn.torch._fusion.report import Fusion, Report, Skipped
from pycudnn.torch._fusion.tracing import Tracer, unroll
from pycudnn.torch._routing import is_observed


class _State:
    """What a fused model holds beside the attributes of the model."""

    def __init__(self, tracer: Tracer, latest: Report | Sequence[Run]) -> None:
        self.tracer = tracer
        # What the latest call did. It becomes a report when somebody asks.
        self.latest = latest
        self.snapshots = WeakIdKeyDictionary()
        self.refolds: dict[Hashable, Refold] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _State, (self.tracer, self.latest)


class _InheritedForward:
    """Gives the forward method that the model's class has now. Unlike a property, it lets an instance have its own."""

    def __get__(self, model: Any, _kind: Any = None) -> Any:
        return self if model is None else super(FusedModel, model).forward  # type: ignore[misc]


class FusedModel:
    """What `fuse` returns is also an instance of the model's class, with its attributes, methods and state dict."""

    _unfused_class: type
    _fusion: _State
    _unfused_forward = _InheritedForward()

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """A slice of an `nn.Sequential` is made through its class."""
        super().__init__(*args, **kwargs)
        self._fusion = _State(Tracer(), Report())

    @property
    def fusions(self) -> tuple[Fusion, ...]:
        """An entry for each fused call in the latest run, which at first is that of the examples."""
        return self._fusion_report().fusions

    @property
    def skipped(self) -> tuple[Skipped, ...]:
        """An entry for each of the other convolutions, with the reason."""
        return self._fusion_report().skipped

    def train(self, mode: bool = True) -> Self:
        if mode:
            raise ArgumentError("a fused model cannot be trained; train the original, and fuse it again")
        super().train(False)  # type: ignore[misc]
        return self

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """A CUDA graph that captured the model runs no Python, so the weights that it reads are folded here."""
        with keeping_weights_exclusive(self):
            result = super().load_state_dict(*args, **kwargs)  # type: ignore[misc]
        refolds = self._fusion.refolds
        for key, refold in () if is_capturing() else list(refolds.items()):
            if not refold.run():
                refolds.pop(key, None)
        return result

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        """Every cast and move goes through this method of torch's."""
        before = storages_of(self)
        result = super()._apply(*args, **kwargs)  # type: ignore[misc]
        make_weights_exclusive(self, excluding=before)
        return result

    def __repr__(self) -> str:
        return str(self._fusion_report())

    def __reduce_ex__(self, _protocol: Any) -> tuple[Any, ...]:
        state = dict(super().__getstate__())  # type: ignore[call-overload]
        state["_fusion"] = _State(self._fusion.tracer, self._fusion_report())
        return _blank, (self._unfused_class,), state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[misc]
        _unroll_sequentials(self)

    def _fusion_report(self) -> Report:
        if not isinstance(latest := self._fusion.latest, Report):
            latest = Report.of(self, (row for run in latest for row in run.named_by_weight()))
        return latest


def as_fused(model: Any) -> Any:
    """Turns a model, which nobody else holds, into a fused one."""
    if not isinstance(model, FusedModel):
        kind: Any = type(model)
        if hasattr(kind, "__deepcopy__") or kind.__reduce__ is not object.__reduce__:
            model = _Holder(model)
        if "forward" in vars(model):
            vars(model)["_unfused_forward"] = vars(model).pop("forward")
        model.__class__ = _fused_class(type(model))
    vars(model)["_fusion"] = _State(Tracer(), Report())
    _unroll_sequentials(model)
    return model


_classes = weakref.WeakValueDictionary[type, type]()


def _fused_class(kind: Any) -> type:
    """It has the name of the model's class, by which transformers looks things up, and the same signature."""

    @functools.wraps(kind.forward)
    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        # Another compiler, or a transform such as vmap, is to see the model's own steps. A hook on every
        # module sees them too, and Dynamo has no guard for one.
        if (
            torch.compiler.is_dynamo_compiling()
            or is_observed()
            or private.is_fx_tracing()
            or private.has_global_hooks()
        ):
            return self._unfused_forward(*args, **kwargs)
        runs: list[Run] = []
        runs_before, snapshots_before = RUNS.set(runs), SNAPSHOTS.set(self._fusion.snapshots)
        try:
            result = self._fusion.tracer.run(self, args, kwargs)
        finally:
            RUNS.reset(runs_before)
            SNAPSHOTS.reset(snapshots_before)
        self._fusion.latest = runs
        for run in runs:
            self._fusion.refolds.update(run.refolds)
        return result

    if (fused := _classes.get(kind)) is None:
        names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__, "__doc__": kind.__doc__}
        members = {"forward": forward, "_unfused_class": kind}
        fused = _classes[kind] = type(kind)(kind.__name__, (FusedModel, kind), names | members)
    return fused


def _blank(kind: type) -> Any:
    return object.__new__(_fused_class(kind))


def _unroll_sequentials(model: Any) -> None:
    """Pickle stores a method as its name, so a model that was loaded has torch's forward method again."""
    for module in model.modules():
        name = "_unfused_forward" if isinstance(module, FusedModel) else "forward"
        if (
            isinstance(module, nn.Sequential)
            and getattr(getattr(module, name), "__func__", None) is nn.Sequential.forward
        ):
            vars(module)[name] = unroll(module, name)


class _Holder(nn.Module):  # type: ignore[misc]
    """Stands for a model that copies itself in its own way, as a `GraphModule` does, and so must keep its class."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.__setstate__(vars(self) | {"_held": model, "training": model.training})

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._held(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._held, name)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | private.members_of(state["_held"]))
