"""This package has every private name of torch's that pycudnn uses. It is imported only once torch has been.

A release of torch may drop any of them. Then a placeholder raises when it is called, and so does `require`.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache, partial
from operator import attrgetter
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


@cache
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
is_fx_tracing = _find("fx._symbolic_trace.is_fx_symbolic_tracing")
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
