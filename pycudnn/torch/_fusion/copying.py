"""Deep copies of a model, whose hooks and closures go with it, and of its example inputs."""

import copy
import dis
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch.nn.utils import parametrize

from pycudnn._core import torch_private as private
from pycudnn.errors import ArgumentError


def copied(model: Any) -> Any:
    """`copy.deepcopy` alone would leave a closure working on the original, and copy the object that a hook reports to.

    Here a function refers to the copy of whatever the model holds, and to the same objects as before outside it.
    """
    modules = list(model.modules())
    hooks = [each for module in modules for each in private.forward_hooks_of(module)]
    # The old weight_norm and spectral_norm keep results of autograd, which refuse to be copied.
    tensors = (each for module in modules for each in vars(module).values() if isinstance(each, torch.Tensor))
    copies: dict[int, Any] = {id(each): each.detach().clone() for each in tensors if not each.is_leaf}
    copies |= {id(each): OrderedDict(each) for each in hooks}
    try:
        result = copy.deepcopy(model, copies)
    except (TypeError, RuntimeError) as error:
        raise ArgumentError(f"fuse works on a copy of the model, which cannot be made: {error}") from error

    for holder in [each for key, each in copies.items() if key != id(copies)]:
        items = holder if isinstance(holder, dict | list) else getattr(holder, "__dict__", {})
        for key, value in list(enumerate(items) if isinstance(items, list) else items.items()):
            if callable(value) and (new := _rebound(value, copies)) is not value:
                items[key] = new
    return result


def separate_classes(model: Any) -> None:
    """A module and its copy share the class that has their parametrizations, and removing one changes that class."""
    for module in filter(parametrize.is_parametrized, model.modules()):
        kind: Any = type(module)
        module.__class__ = type(kind)(kind.__name__, kind.__bases__, dict(vars(kind)))


def copied_examples(examples: Any, change: Callable[[Any], Any]) -> Any:
    """Changes each tensor, also in an object such as a dataclass or a cache. Objects without tensors stay shared."""

    def copy_of(leaf: Any) -> Any:
        try:
            with _ChangingTensors(change) as mode:
                result = copy.deepcopy(leaf)
        except Exception:
            return leaf  # It holds a lock or a file, say.
        return result if mode.has_changed_any else leaf

    return private.map_leaves(lambda leaf: change(leaf) if isinstance(leaf, torch.Tensor) else copy_of(leaf), examples)


class _ChangingTensors(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Has `copy.deepcopy` call a function for each tensor."""

    def __init__(self, change: Callable[[Any], Any]) -> None:
        self._change, self.has_changed_any = change, False

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not torch.Tensor.__deepcopy__:
            return function(*args, **(kwargs or {}))
        self.has_changed_any = True
        return self._change(args[0])


def _rebound(value: Any, copies: dict[int, Any]) -> Any:
    if id(value) in copies:
        return copies[id(value)]
    if isinstance(value, MethodType):
        return MethodType(_rebound(value.__func__, copies), _rebound(value.__self__, copies))
    if type(value) is partial:
        keywords = {name: _rebound(each, copies) for name, each in value.keywords.items()}
        new = partial(_rebound(value.func, copies), *(_rebound(each, copies) for each in value.args), **keywords)
        vars(new).update(vars(value))
        return new
    return _rebound_function(value, copies) if isinstance(value, FunctionType) else value


def _rebound_function(function: FunctionType, copies: dict[int, Any]) -> FunctionType:
    for instruction in dis.get_instructions(function):
        value = function.__globals__.get(instruction.argval) if instruction.opname == "LOAD_GLOBAL" else None
        if copies.get(id(value), value) is not value:
            raise ArgumentError(
                f"fuse works on a copy of the model, but its function {function.__qualname__} would go on using "
                f"the original, through the global name {instruction.argval!r}. Bind it to the function instead, as "
                "with functools.partial"
            )
    copies[id(function)] = function  # It may refer to itself.
    cells, defaults, keywords = function.__closure__ or (), function.__defaults__ or (), function.__kwdefaults__ or {}
    new_cells = tuple(_rebound_cell(cell, copies) for cell in cells)
    new_defaults = tuple(_rebound(each, copies) for each in defaults)
    new_keywords = {name: _rebound(each, copies) for name, each in keywords.items()}
    before, after = (*cells, *defaults, *keywords.values()), (*new_cells, *new_defaults, *new_keywords.values())
    if any(old is not new for old, new in zip(before, after, strict=True)):
        new = FunctionType(function.__code__, function.__globals__, function.__name__, new_defaults or None, new_cells)
        new.__kwdefaults__ = new_keywords or None
        vars(new).update(vars(function))
        copies[id(function)] = new
    return copies[id(function)]  # type: ignore[no-any-return]


def _rebound_cell(cell: CellType, copies: dict[int, Any]) -> CellType:
    try:
        content = cell.cell_contents
    except ValueError:
        return cell  # It is empty.
    new = _rebound(content, copies)
    return cell if new is content else CellType(new)
