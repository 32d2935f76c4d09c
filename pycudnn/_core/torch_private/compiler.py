"""Wraps the private names of Dynamo and AOTAutograd that `fuse` and the backend of torch.compile use."""

import os
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache, partial
from operator import floordiv
from types import CodeType, SimpleNamespace
from typing import Any

import torch

from pycudnn._core.torch_private import Function, _action, _find, _set_strategy, _strategy

# What the nodes of Dynamo's graphs call. torch's C functions and aten's operators are in these modules.
FUNCTION_MODULES = ("torch._C._nn", "torch._C._linalg", "torch._C._special", "torch._C._autograd", "torch._ops.aten")
DATA_GETTER = "_get_data_attr"


def sets_grad_mode(node: Any) -> bool:
    return node.target is torch._C._set_grad_enabled


def begins_forward_mode(node: Any) -> bool:
    return node.target is torch._C._enter_dual_level


def autocasts_opened_by(node: Any) -> int:
    return {"_enter_autocast": 1, "_exit_autocast": -1}.get(getattr(node.target, "__name__", ""), 0)


def is_weight(placeholder: Any) -> bool:
    """Returns whether an input of a graph is a parameter, or another tensor that a module holds."""
    argument = placeholder.meta["grapharg"]
    is_held = argument.source is not None and argument.source.guard_source.is_unspecialized_nn_module()
    return isinstance(argument.example, torch.nn.Parameter) or (is_held and isinstance(argument.example, torch.Tensor))


# Dynamo itself. It takes seconds to import, so torch does that when `torch._dynamo` is first read.
def under_dynamo(function: Function, backend: Any, around: Callable[[Any, Callable[[], Any]], Any]) -> Function:
    """Works like `torch.compile`.

    For each frame that needs a trace, `around` gets it and the function that makes one.
    """
    hooks = torch._dynamo.hooks.Hooks()
    convert = torch._dynamo.convert_frame.convert_frame(backend, hooks)

    def callback(frame: Any, *args: Any, **kwargs: Any) -> Any:
        return around(frame, partial(convert, frame, *args, **kwargs))

    # Inside DistributedDataParallel, Dynamo asks for a callback that splits the graph by buckets of gradients.
    vars(callback).update(_torchdynamo_orig_backend=backend, _clone_with_backend=lambda _: callback)
    return torch._dynamo.eval_frame._optimize_catch_errors(callback, hooks)(function)  # type: ignore[no-any-return]


def left_to_python(trace_callees: bool) -> Any:
    """Returns what `around` answers to have a frame run as it is, this once."""
    strategy = _strategy(_action.SKIP, _action.DEFAULT if trace_callees else _action.SKIP)
    return torch._dynamo.types.ConvertFrameReturn(strategy, apply_to_code=False)


def keep_out_of_limit(result: Any, owner: Any) -> bool:
    """Returns whether a conversion gave a trace. Dynamo's limit passes over one that is tied to another object."""
    if result.guarded_code is not None:
        result.guarded_code.guard_manager.id_matched_objs["pycudnn"] = weakref.ref(owner)
    return result.guarded_code is not None


def recompiled_functions() -> list[CodeType]:
    """Returns the code that may have reached Dynamo's limit."""
    return list(torch._dynamo.utils.guard_failures)


def resume_tracing(codes: Iterable[CodeType]) -> None:
    for code in codes:
        _set_strategy(code, _default_strategy())


@cache
def _default_strategy() -> Any:
    return _strategy(_action.DEFAULT, _action.DEFAULT)


def complete_guards(fixes_numbers: bool) -> AbstractContextManager[None]:
    """Makes Dynamo guard on new hooks and on weights that were cast in place, and lifts its limits on traces."""
    return torch._dynamo.config.patch(  # type: ignore[no-any-return]
        skip_nnmodule_hook_guards=False,
        skip_tensor_guards_with_matching_dict_tags=False,
        skip_guards_on_constant_func_defaults=False,
        use_recursive_dict_tags_for_guards=False,
        suppress_errors=False,
        # Otherwise a failed `assert` on a tensor raises another error, and on a GPU ends the CUDA context.
        rewrite_assert_with_torch_assert=False,
        record_runtime_overhead=False,
        recompile_limit=sys.maxsize,
        accumulated_recompile_limit=sys.maxsize,
        specialize_float=fixes_numbers,
        allow_unspec_int_on_nn_module=not fixes_numbers,
    )


@contextmanager
def _replacing(owner: Any, name: str, value: Any) -> Iterator[None]:
    original = getattr(owner, name)
    try:
        setattr(owner, name, value)
        yield
    finally:
        setattr(owner, name, original)


@contextmanager
def with_missing_guards() -> Iterator[None]:
    """Dynamo follows the handler of a KeyError or an AttributeError with no guard that the name is still missing.

    Nor has it one on what `os.getenv` returns, since it takes the globals of the standard library for constants.
    """
    dicts, objects = torch._dynamo.variables.ConstDictVariable, torch._dynamo.variables.UserDefinedObjectVariable
    get_item, get_attribute = dicts.getitem_const_raise_exception_if_absent, objects.var_getattr
    is_stdlib = torch._dynamo.symbolic_convert.is_stdlib

    def guarded_item(variable: Any, translator: Any, key: Any) -> Any:
        if key not in variable:
            variable.install_dict_contains_guard(translator, [key])
        return get_item(variable, translator, key)

    def guarded_attribute(variable: Any, translator: Any, name: str) -> Any:
        try:
            return get_attribute(variable, translator, name)
        except torch._dynamo.exc.ObservedAttributeError:
            # This adds the guard that `hasattr` would, and does not look the name up again.
            stub = SimpleNamespace(source=variable.source, var_getattr=lambda *_: None)
            objects.call_obj_hasattr(stub, translator, name)
            raise

    with (
        _replacing(dicts, "getitem_const_raise_exception_if_absent", guarded_item),
        _replacing(objects, "var_getattr", guarded_attribute),
        _replacing(torch._dynamo.symbolic_convert, "is_stdlib", lambda module: module is not os and is_stdlib(module)),
    ):
        yield


@contextmanager
def dynamic_sizes(tensors: Iterable[Any]) -> Iterator[None]:
    """Marks every axis of the tensors as dynamic for a while. `dynamic=True` would do so to its numbers too."""
    with ExitStack() as undo:
        for tensor in tensors:
            if type(tensor) is torch.Tensor and not hasattr(tensor, "_dynamo_weak_dynamic_indices"):
                tensor._dynamo_weak_dynamic_indices = set(range(tensor.dim()))
                undo.callback(delattr, tensor, "_dynamo_weak_dynamic_indices")
        yield


@contextmanager
def without_needless_guards(on_convolution: Callable[[Any], None]) -> Iterator[None]:
    """Drops the guards on which library torch would convolve with, and on the parity of a size that is pooled.

    Neither bears on a value or a shape, but each would cost a trace for half of all new sizes. `on_convolution` is
    called with the input of each convolution that Dynamo traces.
    """
    select = torch._C._select_conv_backend

    def select_unguarded(input: Any, weight: Any, *args: Any, **kwargs: Any) -> Any:
        if (context := torch._guards.TracingContext.try_get()) is None:
            return select(input, weight, *args, **kwargs)  # This is another thread.
        on_convolution(input)
        if not any(isinstance(size, torch.SymInt) for size in weight.shape):
            int(input.shape[1])  # The weight fixes the channels, and that guard stays.
        with context.fake_mode.shape_env.suppress_guards():
            return select(input, weight, *args, **kwargs)

    with (
        _replacing(torch._C, "_select_conv_backend", select_unguarded),
        _replacing(torch._meta_registrations, "div_rtn", floordiv),
    ):
        yield


@contextmanager
def untraced(function: Any) -> Iterator[None]:
    """For a while, Dynamo leaves the calls of a function to Python."""
    function._torchdynamo_disable = True
    try:
        yield
    finally:
        del function._torchdynamo_disable


def break_graph(reason: str) -> None:
    torch._dynamo.exc.unimplemented(gb_type="pycudnn", context="", explanation=reason, hints=[])


# What the backend of torch.compile needs.
below_autograd = _find("_C._AutoDispatchBelowAutograd")
add_to_each, copy_each = _find("_foreach_add_"), _find("_foreach_copy_")


def backend_named(name: Any) -> Any:
    return torch._dynamo.lookup_backend(name)


def is_checkpoint(node: Any) -> bool:
    return node.target is torch.ops.higher_order.tag_activation_checkpoint


def with_aot_autograd(module: Any, inputs: Any, **compilers: Any) -> Callable[..., Any]:
    """Compiles a graph through AOTAutograd. Updates of inputs stay in the forward graph, as copies at its end."""
    from torch._dynamo.backends.common import aot_autograd

    return aot_autograd(**compilers, keep_inference_input_mutations=True)(module, inputs)  # type: ignore[no-any-return]


def partition(joint: Any, *arguments: Any, **keywords: Any) -> Any:
    """Splits a graph into its two passes. It saves what eager PyTorch saves."""
    from torch._functorch.partitioners import default_partition

    return default_partition(joint, *arguments, **keywords)


def donate_nothing() -> None:
    """Tells AOTAutograd that the backward pass overwrites no saved tensor. Otherwise it may refuse `retain_graph`."""
    torch._guards.TracingContext.get().fw_metadata.bw_donated_idxs = []


def freeing_inputs(module: Any) -> Callable[[list[Any]], Any]:
    """Returns the graph as a function that empties its list of inputs, so that each is freed after its last use."""
    module.graph.set_codegen(torch.fx.graph._BoxedCodeGen())
    module.recompile()
    return module.forward  # type: ignore[no-any-return]


def boxed(function: Function) -> Function:
    """Tells AOTAutograd that a function takes its inputs as one list."""
    vars(function)["_boxed_call"] = True
    return function


def compile_alone(backend: Any, module: Any, examples: list[Any]) -> Any:
    """Calls a backend from within AOTAutograd, whose metadata of the outer graph it must neither read nor change."""
    context = torch._guards.TracingContext(torch._guards.detect_fake_mode(examples))
    with torch._guards.tracing(context), torch.no_grad():
        return backend(module, examples)
