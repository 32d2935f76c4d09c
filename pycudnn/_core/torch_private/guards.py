"""Has the private names of Dynamo's guards.

The guards of a trace form a tree. Each node stands for one value, and has the checks of that value. Its children stand
for the attributes and items of the value.
"""

import re
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from pycudnn._core.torch_private import _find

# Each change gives a dict a version that no dict has had before.
dict_version = _find("_C._dynamo.guards.dict_version")
_TensorGuards, _Root = _find("_C._dynamo.guards.TensorGuards"), _find("_C._dynamo.guards.RootGuardManager")

# No two tensors that have this check may be the same object.
_DISTINCT = "NO_TENSOR_ALIASING"
_SHALLOW_CHECKS = frozenset(
    (
        *("TYPE_MATCH", "ID_MATCH", "NONE_MATCH", "TRUE_MATCH", "FALSE_MATCH", "DICT_LENGTH", "DICT_CONTAINS"),
        # The second looks for `mark_dynamic`, which bears on no result.
        *("TENSOR_MATCH", "DIMENSION_DYNAMIC_MARKING_GUARD", _DISTINCT),
    )
)
_CHECKS_OF_CONSTANTS = _SHALLOW_CHECKS | {"EQUALS_MATCH", "LENGTH_CHECK"}
_LAST_KEY = re.compile(r"\.(\w+)$|\['([\w.-]+)'\]$")


class Child(NamedTuple):
    node: Any
    # Whether it stands for the `__dict__` of the parent's value.
    is_vars: bool = False
    # Whether it stands for a key or a value of a dict.
    is_item: bool = False
    # The key of that value, if it is a plain string.
    key: str | None = None


def root_of(trace: Any) -> Any:
    """Returns the node that stands for the dict of a frame's variables."""
    return trace.guarded_code.guard_manager.root


def names_of_methods(trace: Any) -> list[str]:
    """Returns those that a trace may have called. For each, it has a guard that the instance has none of its own."""
    return re.findall(r"not ___dict_contains\('(\w+)'", "\n".join(trace.guarded_code.guard_manager.code_parts))


def children_of(node: Any) -> Iterator[Child]:
    for accessor, child in zip(node.get_accessors(), node.get_child_managers(), strict=True):
        kind = type(accessor).__name__
        is_item = kind in ("FrameLocalsGuardAccessor", "DictGetItemGuardAccessor")
        yield _value(child) if is_item else Child(child, is_vars=kind == "GetGenericDictGuardAccessor")
    for key, value in getattr(node, "get_key_value_managers", dict)().values():
        if key is not None:
            yield Child(key, is_item=True)
        if value is not None:
            yield _value(value)


def _value(node: Any) -> Child:
    match = _LAST_KEY.search(node.get_source())
    return Child(node, is_item=True, key=match and (match[1] or match[2]))


def has_shallow_checks(node: Any) -> bool:
    """Returns whether its own checks read only a value's identity and type, a dict's keys or a tensor's metadata."""
    return _SHALLOW_CHECKS.issuperset(_checks_of(node))


def is_constant(node: Any) -> bool:
    """Returns whether the checks of a node and its children give the same answer whenever they get the same object."""
    is_fixed = node.is_guarded_value_immutable() and _CHECKS_OF_CONSTANTS.issuperset(_checks_of(node))
    return is_fixed and all(is_constant(child.node) for child in children_of(node))


def _checks_of(node: Any) -> Iterator[str]:
    return (type(check).__name__ for check in node.get_leaf_guards())


class SomeGuards:
    """The guards of a trace, but for those of some nodes and their children. It is for one thread at a time."""

    def __init__(self, root: Any, without: Container[Any]) -> None:
        self._root, self._rest = root, root.clone_manager(lambda node: node not in without)
        # The ids of the tensors in the latest check that may have to differ from those of the missing nodes.
        self.distinct: list[int] = []
        nodes, add = [self._rest], self.distinct.append
        for node in nodes:
            nodes += [child.node for child in children_of(node)]
            if _DISTINCT in _checks_of(node):
                node.add_lambda_guard(lambda tensor: add(id(tensor)) is None, [], None)

    def check(self, variables: Mapping[str, Any]) -> bool:
        self.distinct.clear()
        # The copy's checks of tensors take the thread's dispatch keys from the original, which reads them here.
        self._root.check({})
        return self._rest.check(variables)  # type: ignore[no-any-return]


def add_check(root: Any, check: Callable[[Mapping[str, Any]], bool], reason: str) -> None:
    """The check gets a frame's variables. If it fails, Dynamo logs the reason."""
    root.add_lambda_guard(check, [reason], None)


def replace_guards(trace: Any, check: Callable[[Mapping[str, Any]], bool]) -> None:
    """Dynamo then calls `check` with a frame's variables. It still asks the old guards why a trace does not serve."""
    guards, root = trace.guarded_code.guard_manager, _Root()
    add_check(root, check, "")
    guards.check_verbose, guards.root = guards.root.check_verbose, root


def metadata_check(tensors: Sequence[Any]) -> Callable[..., bool]:
    """Returns a check that tensors have the metadata which these have now. It refuses a tensor that is given twice."""
    return _TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check  # type: ignore[no-any-return]
