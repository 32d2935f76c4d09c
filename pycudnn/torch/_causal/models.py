"""Puts the causal convolution into the modules of transformers and mamba_ssm, which look for it only on import."""

import functools
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

from pycudnn._core import torch_private as private
from pycudnn.torch._causal.interface import causal_conv1d_fn, causal_conv1d_update


def adapt_models(provided: Mapping[str, Any]) -> None:
    """Adapts the models that are imported, and later ones of transformers. `provided` has the package's names."""
    for name, module in list(sys.modules.items()):
        if _is_model_of_transformers(name):
            _adapt_transformers(module)
        elif name.startswith("mamba_ssm.") and module is not None:
            vars(module).update({each: provided[each] for each in provided.keys() & vars(module).keys()})
    if _ModelFinder not in sys.meta_path:
        sys.meta_path.insert(0, _ModelFinder)


class _ModelFinder:
    """Adapts models that are imported later. Under torch 2.11, transformers would bypass the package when compiled."""

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if _is_model_of_transformers(name) else None
        if spec is None or not isinstance(spec.loader, SourceFileLoader):
            return None
        spec.loader = _ModelLoader(name, spec.loader.path)
        return spec


class _ModelLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _adapt_transformers(module)


def _is_model_of_transformers(name: str) -> bool:
    return name.startswith("transformers.models.") and ".modeling_" in name


def _adapt_transformers(module: ModuleType) -> None:
    for function in (causal_conv1d_fn, causal_conv1d_update):
        if (name := function.__name__) in vars(module):
            setattr(module, name, _in_the_place_of(getattr(module, name), function))


def _in_the_place_of(theirs: Any, function: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a function so that it gets only the keywords that it names, since a model passes all of its own along.

    An export keeps the model's own code, unless sequences are packed: that code ignores `seq_idx`.
    """
    known = tuple(inspect.signature(function).parameters)

    @functools.wraps(theirs, assigned=(), updated=())
    def call(*arguments: Any, **keywords: Any) -> Any:
        if theirs is not None and private.is_exporting() and keywords.get("seq_idx") is None:
            return theirs(*arguments, **keywords)
        return function(*arguments, **{name: value for name, value in keywords.items() if name in known})

    return call
