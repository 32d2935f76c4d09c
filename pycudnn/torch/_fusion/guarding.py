"""Makes the guards of a trace quicker to check, and adds one on the methods of its modules.

A ResNet-50 has thousands of guards, and nearly all read its modules' types, their dicts and their tensors' metadata.
They lie all over memory, and the GPU waits while they run. So once a module has passed them, a snapshot records those
facts. Later calls compare it in a few loops, and skip the guards that it covers.
"""

import inspect
import weakref
from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from contextvars import ContextVar
from itertools import product, repeat
from operator import call, getitem
from typing import Any, NamedTuple

import torch
from torch import nn

from pycudnn._core.torch_private import guards
from pycudnn.torch._routing import is_strided_tensor

# The fused model that this thread is calling keeps the snapshots. This maps each module to its snapshot for each trace.
SNAPSHOTS: ContextVar[Any] = ContextVar("snapshots", default=None)


def refine_guards(trace: Any, variables: Mapping[str, Any]) -> None:
    """Takes a new trace and its frame's variables."""
    root = guards.root_of(trace)
    modules = {name: each for name, each in variables.items() if isinstance(each, nn.Module)}
    methods = _Methods(modules.values(), {"forward", "__call__", *guards.names_of_methods(trace)})
    guards.add_check(root, methods.are_unchanged, "a method of a module's class was replaced")
    if plans := [_Plan(key, node, modules[key]) for node, *_, key in guards.children_of(root) if key in modules]:
        guards.replace_guards(trace, _Guard(root, max(plans, key=lambda plan: len(plan.covered))))


class _Methods:
    """Those of some modules' classes, which Dynamo takes to stay as they are. A trace must not keep them alive."""

    def __init__(self, modules: Iterable[Any], names: Iterable[str]) -> None:
        classes = {base for module in modules for part in module.modules() for base in type(part).__mro__}
        places = [each for each in product(classes, names) if inspect.isfunction(inspect.getattr_static(*each, None))]
        self._classes, self._names = [weakref.ref(kind) for kind, _ in places], [name for _, name in places]
        self._functions = [weakref.ref(getattr(kind, name)) for kind, name in places]

    def are_unchanged(self, _variables: Any) -> bool:
        return [*map(getattr, map(call, self._classes), self._names, repeat(None))] == [*map(call, self._functions)]


class _Step(NamedTuple):
    """Leads to a module, a dict or a tensor."""

    # The position of the value that holds it. The first value is the module, and each step adds one.
    holder: int
    # Its key in that dict, or None if it is the `__dict__` of that module.
    key: str | None


class _Plan:
    """Says which guards on the module in a variable a snapshot can stand for, and what it must record for that."""

    def __init__(self, name: str, node: Any, module: Any) -> None:
        self.name = name
        self.steps: list[_Step] = []
        self.covered: set[Any] = set()
        self._cover(node, module)

    def _cover(self, node: Any, value: Any) -> bool:
        """Returns whether all the guards of a node and its children are covered. The latest step led to its value."""
        at, children = len(self.steps), list(guards.children_of(node))
        for child, is_vars, is_item, key in children:
            if is_vars and isinstance(value, nn.Module):
                self.steps.append(_Step(at, None))
                is_covered = self._cover(child, vars(value))
            elif not (is_item and isinstance(value, dict)):
                is_covered = False
            elif key is not None and _is_recorded(value.get(key)):
                self.steps.append(_Step(at, key))
                is_covered = self._cover(child, value[key])
                # A tensor that keeps its guards would seem to be given twice if it were recorded too.
                if not is_covered and isinstance(value[key], torch.Tensor):
                    self.steps.pop()
            else:
                is_covered = guards.is_constant(child)
            if is_covered:
                self.covered.add(child)
        return guards.has_shallow_checks(node) and all(child.node in self.covered for child in children)


def _is_recorded(value: Any) -> bool:
    return is_strided_tensor(value) or isinstance(value, nn.Module) or type(value) in (dict, OrderedDict)


class _Snapshot:
    """It refers to tensors by their places, so that one which is replaced is freed at once."""

    def __init__(self, module: Any, steps: Sequence[_Step]) -> None:
        self._parts: list[Any] = []
        self._filled: list[dict[str, Any]] = []
        self._empty: list[dict[str, Any]] = []
        self._types, self._versions_of_vars = [type(module)], [guards.dict_version(vars(module))]
        self._versions_of_filled: list[int] = []
        values, places = [module], {}
        # A dict's version is read before its items are, since another thread may change them.
        for holder, key in steps:
            values.append(value := vars(values[holder]) if key is None else values[holder][key])
            if isinstance(value, torch.Tensor):
                places[id(value)] = values[holder], key
            elif isinstance(value, nn.Module):
                self._parts.append(value)
                self._types.append(type(value))
                self._versions_of_vars.append(guards.dict_version(vars(value)))
            elif key is not None and value:
                self._filled.append(value)
                self._versions_of_filled.append(guards.dict_version(value))
            elif key is not None:
                self._empty.append(value)
        self.tensor_ids = frozenset(places)
        self._holders, self._keys = [each for each, _ in places.values()], [key for _, key in places.values()]
        self._have_same_metadata = guards.metadata_check([*map(getitem, self._holders, self._keys)])

    def is_true_of(self, module: Any) -> bool:
        modules = [module, *self._parts]
        return (
            [*map(type, modules)] == self._types
            and [*map(guards.dict_version, map(vars, modules))] == self._versions_of_vars
            and [*map(guards.dict_version, self._filled)] == self._versions_of_filled
            and not any(self._empty)
            and self._have_same_metadata(*map(getitem, self._holders, self._keys))
        )


class _Guard:
    """Gives the same answer as all the guards of a trace. Dynamo lets one thread at a time call it."""

    def __init__(self, root: Any, plan: _Plan) -> None:
        self._name, self._steps = plan.name, plan.steps
        self._all, self._uncovered = root, guards.SomeGuards(root, without=plan.covered)
        self._misses_in_a_row = 0

    def __call__(self, variables: Mapping[str, Any]) -> bool:
        if (kept := SNAPSHOTS.get()) is None:
            return bool(self._all.check(variables))
        if not self._uncovered.check(variables):
            return False
        module = variables[self._name]
        snapshots = kept.get(module, {})
        if snapshot := snapshots.get(self):
            if snapshot.is_true_of(module) and snapshot.tensor_ids.isdisjoint(self._uncovered.distinct):
                self._misses_in_a_row = 0
                return True
            # Those for other traces may hold parts that have been replaced.
            snapshots.clear()
        if not self._all.check(variables):
            return False
        self._misses_in_a_row += 1
        # A module that changes at every call is recorded ever more rarely.
        if self._misses_in_a_row.bit_count() == 1:
            snapshot = _Snapshot(module, self._steps)
            # Another thread may have changed the module since it passed.
            if self._all.check(variables):
                kept.setdefault(module, {})[self] = snapshot
        return True
