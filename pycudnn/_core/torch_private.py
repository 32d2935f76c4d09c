"""Has every private name of torch's that pycudnn uses. It is imported only once torch has been.

A release of torch may drop any of them. Then a placeholder raises when it is called, and so does `require`.
"""

import ctypes
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from operator import attrgetter, floordiv
from pathlib import Path
from types import CodeType
from typing import Any, NoReturn, TypeVar

import torch

from pycudnn.errors import UnavailableError

Function = TypeVar("Function", bound=Callable[..., Any])

_paths: list[str] = []
_missing: list[str] = []


def _look_up(path: str) -> Any:
    try:
        return attrgetter(path)(torch)
    except AttributeError:
        return None


def _refuse(*paths: str) -> NoReturn:
    names = ", ".join(f"torch.{path}" for path in paths)
    raise UnavailableError(f"pycudnn does not work with torch {torch.__version__} on a GPU: it lacks {names}")


def _find(path: str, needs_cuda: bool = False) -> Any:
    found = _look_up(path)
    if torch.version.cuda or not needs_cuda:
        _paths.append(path)
        _missing.extend([path] * (found is None))
    return (lambda *_, **__: _refuse(path)) if found is None else found


def require() -> None:
    if missing := [path for path in _paths if path in _missing or _look_up(path) is None]:
        _refuse(*missing)


# The public equivalents of these cost up to forty times as much, on every call.
current_device = _find("_C._cuda_getDevice", needs_cuda=True)
current_stream = _find("_C._cuda_getCurrentRawStream", needs_cuda=True)
empty_strided_cuda = _find("_C._dynamo.guards._empty_strided_cuda")
is_cudnn_enabled = _find("_C._get_cudnn_enabled")
is_benchmarking = _find("_C._get_cudnn_benchmark")
is_cudnn_deterministic = _find("_C._get_cudnn_deterministic")
is_all_deterministic = _find("_C._get_deterministic_algorithms")
float32_precision = _find("_C._get_fp32_precision_getter")

# These have no public equivalent.
select_conv_backend = _find("_C._select_conv_backend")
memory_format_of_backend = _find("_C._conv_determine_backend_memory_format")
are_functorch_transforms_active = _find("_C._are_functorch_transforms_active")
active_dispatch_modes = _find("_C._len_torch_dispatch_stack")
below_inplace_or_view = _find("_C._AutoDispatchBelowADInplaceOrView")
has_storage = _find("_C._has_storage")
make_wrapper_subclass = _find("Tensor._make_wrapper_subclass")
FakeTensor = _find("_subclasses.fake_tensor.FakeTensor")
destroy_library = _find("library.Library._destroy")
_key_set, _key = _find("_C.DispatchKeySet"), _find("_C.DispatchKey")
_disable_dynamo = _find("_disable_dynamo")
_set_strategy, _strategy, _action = (
    _find(f"_C._dynamo.eval_frame.{name}") for name in ("set_code_exec_strategy", "_FrameExecStrategy", "_FrameAction")
)
for _path in ("Tensor._base", "Tensor._cdata", "autograd.forward_ad._current_level", "compiler._is_exporting_flag"):
    _find(_path)
base_of, impl_address_of, schema_of = map(attrgetter, ("_base", "_cdata", "_schema"))

IS_COMPLETE = not _missing


def is_in_forward_mode() -> bool:
    return bool(torch.autograd.forward_ad._current_level >= 0)


def is_exporting() -> bool:
    """Returns whether an export is running. In torch 2.11, the public function is also true under `torch.compile`."""
    return IS_COMPLETE and bool(torch.compiler._is_exporting_flag)


def compiled_cudnn_version() -> tuple[int, int, int] | None:
    """Returns the version of cuDNN that torch was compiled with, or None for a build without cuDNN."""
    read = _look_up("_C._cudnn.getCompileVersion")
    return read() if read else None


def key_set(*names: str) -> Any:
    first, *others = (getattr(_key, name) for name in names)
    keys = _key_set(first)
    for other in others:
        keys = keys.add(other)
    return keys


def uncompiled(function: Function) -> Function:
    """Works like `torch.compiler.disable`, without importing the compiler."""
    return _disable_dynamo(function) if IS_COMPLETE else function


def never_compiled(function: Function) -> Function:
    """Keeps the compiler out of a function that it never inlines, such as a kernel, at no cost to a call."""
    if IS_COMPLETE:
        _set_strategy(function.__code__, _strategy(_action.SKIP, _action.SKIP))
    return function


# What `fuse` needs of tensors and modules.
lazy_clone = _find("_lazy_clone")
is_copy_on_write = _find("_C._is_cow_tensor")
# Unlike `data_ptr`, it does not count as a write.
storage_address = _find("_C._data_address")
leaves = _find("utils._pytree.tree_leaves")
map_tensors = partial(_find("utils._pytree.tree_map_only"), torch.Tensor)
has_global_hooks = _find("nn.modules.module._has_any_global_hook")
forward_hooks_of = attrgetter("_forward_hooks", "_forward_pre_hooks")


def members_of(module: Any) -> dict[str, Any]:
    """Returns the attributes that hold a module's parameters, buffers and children."""
    return {
        name: getattr(module, name) for name in ("_parameters", "_buffers", "_non_persistent_buffers_set", "_modules")
    }


def dispatching_as_under_no_grad() -> AbstractContextManager[None]:
    """In inference mode, this gives every tensor the dispatch keys that it would have under `no_grad`.

    Dynamo guards on the keys, and would trace for each of the two modes and each kind of tensor.
    """
    keys = key_set("ADInplaceOrView", "AutogradFunctionality")
    included, excluded = torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()
    return torch._C._ForceDispatchKeyGuard(included | keys, excluded - keys)  # type: ignore[no-any-return]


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
        _set_strategy(code, _strategy(_action.DEFAULT, _action.DEFAULT))


def complete_guards(fixes_numbers: bool) -> AbstractContextManager[None]:
    """By default Dynamo misses new hooks and weights that were cast in place. This also lifts its limits."""
    return torch._dynamo.config.patch(  # type: ignore[no-any-return]
        skip_nnmodule_hook_guards=False,
        skip_tensor_guards_with_matching_dict_tags=False,
        skip_guards_on_constant_func_defaults=False,
        use_recursive_dict_tags_for_guards=False,
        suppress_errors=False,
        recompile_limit=sys.maxsize,
        accumulated_recompile_limit=sys.maxsize,
        specialize_float=fixes_numbers,
        allow_unspec_int_on_nn_module=not fixes_numbers,
    )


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
    """Fake tensors guard on which library torch would convolve with, and on the parity of a size that is pooled.

    Neither bears on a value or a shape, but each would cost a trace for half of all new sizes. `on_convolution` is
    called with the input of each convolution that Dynamo traces.
    """
    select, divide = torch._C._select_conv_backend, torch._meta_registrations.div_rtn

    def select_unguarded(input: Any, weight: Any, *args: Any, **kwargs: Any) -> Any:
        if (context := torch._guards.TracingContext.try_get()) is None:
            return select(input, weight, *args, **kwargs)  # This is another thread.
        on_convolution(input)
        if not any(isinstance(size, torch.SymInt) for size in weight.shape):
            int(input.shape[1])  # The weight fixes the channels, and that guard stays.
        with context.fake_mode.shape_env.suppress_guards():
            return select(input, weight, *args, **kwargs)

    try:
        torch._C._select_conv_backend, torch._meta_registrations.div_rtn = select_unguarded, floordiv
        yield
    finally:
        torch._C._select_conv_backend, torch._meta_registrations.div_rtn = select, divide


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
    """Updates of inputs stay in the forward graph, as copies at its end."""
    from torch._dynamo.backends.common import aot_autograd

    return aot_autograd(**compilers, keep_inference_input_mutations=True)(module, inputs)  # type: ignore[no-any-return]


def partition(joint: Any, *arguments: Any, **keywords: Any) -> Any:
    """Splits a graph into its two passes. It saves what eager PyTorch saves."""
    from torch._functorch.partitioners import default_partition

    return default_partition(joint, *arguments, **keywords)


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


# What `explain` needs.
DispatchMode = _find("utils._python_dispatch.TorchDispatchMode")
HigherOrderOperator = _find("_ops.HigherOrderOperator")
map_leaves = _find("utils._pytree.tree_map")
next_node_number = _find("_C._autograd._get_sequence_nr")
tensor_tables_of = attrgetter("_parameters", "_buffers")
# It keeps the current stream busy for a number of cycles.
spin = _find("cuda._sleep")


def running_node_number() -> int | None:
    """Returns the number of the node that autograd is running, or None outside a backward pass."""
    node = torch._C._current_autograd_node()
    return None if node is None else int(node._sequence_nr())


def composite_kernel(operator: Any) -> Callable[..., Any] | None:
    """Returns the kernel of an operator that only calls other operators, and None for any other."""
    has_kernel = partial(torch._C._dispatch_has_kernel_for_dispatch_key, operator.name())
    if not torch._C._dispatch_has_kernel(operator.name()) or not has_kernel("CompositeImplicitAutograd"):
        return None
    return None if has_kernel("CPU") or has_kernel("CUDA") else partial(operator._op_dk, _key.CompositeImplicitAutograd)


# The C++ functions that override.c needs beside torch's stable C ABI, as the linker names them.
GLOBAL_CONTEXT = "_ZN2at13globalContextEv"
FLAG_READERS = (
    "_ZNK2at7Context16userEnabledCuDNNEv",
    "_ZNK2at7Context14benchmarkCuDNNEv",
    "_ZNK2at7Context18deterministicCuDNNEv",
    "_ZNK2at7Context23deterministicAlgorithmsEv",
)
FLOAT32_PRECISION = "_ZNK2at7Context16float32PrecisionENS_14Float32BackendENS_9Float32OpE"
# What that returns, by number.
PRECISIONS = ("none", "ieee", "tf32", "bf16")
VERSIONING = (
    "_ZN5torch8autograd4impl15version_counterERKN2at6TensorE",
    "_ZN5torch8autograd4impl12bump_versionERKN2at6TensorE",
)
DIM_FROM_PYTHON = "_ZNK3c1010TensorImpl10dim_customEv"
OPERATOR_DELETE = "_ZdlPv"
CATCHING = ("__cxa_begin_catch", "__cxa_end_catch")
EMPTY_STRIDED = {
    "cpu": "_ZN2at6detail17empty_strided_cpuEN3c108ArrayRefIlEES3_NS1_10ScalarTypeEb",
    "cuda": "_ZN2at6detail18empty_strided_cudaEN3c108ArrayRefIlEES3_NS1_10ScalarTypeESt8optionalINS1_6DeviceEE",
}
# The parameters of torch's own kernels, which end their names.
_KERNEL_PARAMETERS = {
    "convolution": "RKNS_6TensorES3_RKSt8optionalIS1_EN3c108ArrayRefIlEESA_SA_bSA_l",
    "convolution_backward": "RKNS_6TensorES3_S3_N3c1016OptionalArrayRefIlEENS4_8ArrayRefIlEES8_S8_bS8_lSt5arrayIbLm3EE",
    "native_batch_norm": "RKNS_6TensorERKSt8optionalIS1_ES7_S7_S7_bdd",
    "native_batch_norm_backward": "RKNS_6TensorES3_RKSt8optionalIS1_ES7_S7_S7_S7_bdSt5arrayIbLm3EE",
    "cudnn_batch_norm": "RKNS_6TensorES3_RKSt8optionalIS1_ES7_S7_bdd",
    "cudnn_batch_norm_backward": "RKNS_6TensorES3_S3_RKSt8optionalIS1_ES7_S7_S7_dS3_",
    "native_group_norm": "RKNS_6TensorERKSt8optionalIS1_ES7_lllld",
    "native_group_norm_backward": "RKNS_6TensorES3_S3_S3_RKSt8optionalIS1_EllllSt5arrayIbLm3EE",
}


def c_function(name: str) -> Any:
    """Finds a C function as torch's own code does, so that a preloaded allocator, for one, comes first."""
    for library in (ctypes.CDLL(None), ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch.so"))):
        if hasattr(library, name):
            return library[name]
    raise UnavailableError(f"torch {torch.__version__} has no C function {name}")


def c_address(name: str) -> int | None:
    return ctypes.cast(c_function(name), ctypes.c_void_p).value


def kernel_address(operator: str, device_type: str) -> int | None:
    """Returns the address of torch's own kernel for a type of device, or else of its kernel for all of them."""
    ending = f"{len(operator)}{operator}E{_KERNEL_PARAMETERS.get(operator)}"
    try:
        return c_address(f"_ZN2at{len(device_type)}{device_type}{ending}")
    except UnavailableError:
        return c_address(f"_ZN2at25compositeexplicitautograd{ending}")
