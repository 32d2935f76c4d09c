"""What a node calls, in one form for operators, methods, torch's functions and aten's."""

import inspect
from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

import torch

from pycudnn._core import torch_private as private
from pycudnn._core.torch_private import compiler

Node = Any

_SYNONYMS = {
    **{"multiply": "mul", "truediv": "div", "divide": "div", "true_divide": "div", "subtract": "sub"},
    **{"negative": "neg", "clip": "clamp", compiler.DATA_GETTER: "detach"},
}
_AUGMENTED = frozenset(
    f"i{name}"
    for name in (
        "add",
        "sub",
        "mul",
        "truediv",
        "floordiv",
        "mod",
        "pow",
        "matmul",
        "and",
        "or",
        "xor",
        "lshift",
        "rshift",
    )
)
_PYTHONS_MODULES = ("_operator", "builtins", "math")
_TORCHS_MODULES = ("torch", "torch.functional", "torch.nn.functional", *compiler.FUNCTION_MODULES)
_SIZE_QUERIES = ("size", "dim", "numel", "shape", "ndim", "sym_size", "sym_numel")


class Call(NamedTuple):
    # As in aten, without the underscore of an in-place form. It is empty if the node could do anything.
    name: str = ""
    # By the names of the parameters, with their defaults. The first is "input". It is empty if they are not known.
    arguments: Mapping[str, Any] = {}
    # Whether it writes to its first argument.
    in_place: bool = False


def call_of(node: Node) -> Call:
    name = _spelled_name(node)
    is_special = name.startswith("__") and name.endswith("__")
    name = name.strip("_") if is_special else name
    in_place = name in _AUGMENTED or name == "setitem" or (name.endswith("_") and not _is_pythons(node.target))
    name = name[1:] if name in _AUGMENTED else name.removesuffix("_")
    name = _SYNONYMS.get(name, name)
    if not name or (name.startswith("_") and not overloads_of(name)):
        return Call()
    arguments = _arguments(node, name)
    return Call(name, arguments, in_place or bool(arguments.get("inplace", node.kwargs.get("inplace"))))


def value_of(node: Any) -> Any:
    """Returns the fake tensor or symbolic number that stood for the node's result while it was traced."""
    return node.meta.get("example_value", node.meta.get("val")) if isinstance(node, torch.fx.Node) else None


def hint_of(size: Any) -> Any:
    """Returns what a size was in the example, with no guard on it, or None if it depends on data."""
    return size.node.hint if isinstance(size, torch.SymInt) else size


def tensors_of(node: Node) -> list[Any]:
    """Returns the fake tensors in a node's result, which may be a tuple or a list."""
    return [each for each in private.leaves(value_of(node)) if isinstance(each, torch.Tensor)]


def is_dense(value: Any) -> bool:
    """Returns whether a value stands for an ordinary tensor: not a sparse or nested one, nor a subclass or wrapper."""
    return type(value) is private.FakeTensor and value.layout == torch.strided and not value.is_nested


def is_size_query(node: Node) -> bool:
    name = call_of(node).name
    return (node.args[1] if name == "getattr" else name) in _SIZE_QUERIES


def readers_of(node: Node) -> list[Node]:
    """Returns the users that need more of a tensor than its shape."""
    return [user for user in node.users if not is_size_query(user)]


def only_reader(node: Node) -> Node | None:
    readers = readers_of(node)
    return readers[0] if len(readers) == 1 else None


def first_argument(node: Node) -> Any:
    return node.args[0] if node.args else node.kwargs.get("input", node.kwargs.get("self"))


@cache
def overloads_of(name: str) -> dict[str, Any]:
    """Returns the overloads of aten's operator of this name, but for those that take an `out`."""
    packet: Any = getattr(torch.ops.aten, name, None)
    overloads = {each: getattr(packet, each) for each in (packet.overloads() if hasattr(packet, "overloads") else ())}
    return {
        key: each for key, each in overloads.items() if not any(a.is_out for a in private.schema_of(each).arguments)
    }


def _is_pythons(target: Any) -> bool:
    return getattr(target, "__module__", None) in _PYTHONS_MODULES


def _spelled_name(node: Node) -> str:
    if node.op != "call_function":
        return node.target if node.op == "call_method" else ""
    module = getattr(node.target, "__module__", None)
    is_known = module in _TORCHS_MODULES or _is_pythons(node.target) or inspect.ismethoddescriptor(node.target)
    return str(getattr(node.target, "__name__", "")).partition(".")[0] if is_known else ""


def _arguments(node: Node, name: str) -> dict[str, Any]:
    signature = _signature(node.target if inspect.isfunction(node.target) else name)
    try:
        bound = signature.bind(*node.args, **node.kwargs)
    except TypeError:
        return {}
    bound.apply_defaults()
    return dict(bound.arguments)


@cache
def _signature(function_or_name: Any) -> inspect.Signature:
    """A function that is written in C takes the arguments of aten's operator."""
    if not isinstance(function_or_name, str):
        return inspect.signature(function_or_name)
    overloads, kinds = overloads_of(function_or_name), inspect.Parameter
    overload = overloads.get("Tensor") or overloads.get("default") or overloads.get("input")
    try:
        return inspect.Signature(
            [
                inspect.Parameter(
                    "input" if each.name == "self" else each.name,
                    kinds.KEYWORD_ONLY if each.kwarg_only else kinds.POSITIONAL_OR_KEYWORD,
                    default=each.default_value if each.has_default_value() else kinds.empty,
                )
                for each in (private.schema_of(overload).arguments if overload else ())
            ]
        )
    except ValueError:
        return inspect.Signature()  # A parameter has a name such as "from".
