"""Every private name of torch's that pycudnn uses. Imported only once torch has been.

A release of torch may drop any of them. Then its stand-in raises when it is called, and so does `require`.
"""

import ctypes
from collections.abc import Callable
from operator import attrgetter
from pathlib import Path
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


# The public spellings of these cost up to forty times as much, on every call.
current_device = _find("_C._cuda_getDevice", needs_cuda=True)
current_stream = _find("_C._cuda_getCurrentRawStream", needs_cuda=True)
empty_strided_cuda = _find("_C._dynamo.guards._empty_strided_cuda")
is_cudnn_enabled = _find("_C._get_cudnn_enabled")
is_benchmarking = _find("_C._get_cudnn_benchmark")
is_cudnn_deterministic = _find("_C._get_cudnn_deterministic")
is_all_deterministic = _find("_C._get_deterministic_algorithms")
float32_precision = _find("_C._get_fp32_precision_getter")

# These have no public spelling.
select_conv_backend = _find("_C._select_conv_backend")
memory_format_of_backend = _find("_C._conv_determine_backend_memory_format")
are_functorch_transforms_active = _find("_C._are_functorch_transforms_active")
active_dispatch_modes = _find("_C._len_torch_dispatch_stack")
any_requires_grad = _find("_C._any_requires_grad")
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
base_of, impl_address_of, buffers_of, schema_of = map(attrgetter, ("_base", "_cdata", "_buffers", "_schema"))

# Only looked for in traces.
traceable_assert = _look_up("_assert")

IS_COMPLETE = not _missing


def is_in_forward_mode() -> bool:
    return bool(torch.autograd.forward_ad._current_level >= 0)


def is_exporting() -> bool:
    """In torch 2.11, the public function is also true under `torch.compile`."""
    return IS_COMPLETE and bool(torch.compiler._is_exporting_flag)


def has_forward_hooks(module: Any) -> bool:
    """A module that does not say is taken to have some."""
    return any(getattr(module, name, True) for name in ("_forward_hooks", "_forward_pre_hooks"))


def compiled_cudnn_version() -> tuple[int, int, int] | None:
    """None for a build without cuDNN."""
    read = _look_up("_C._cudnn.getCompileVersion")
    return read() if read else None


def key_set(*names: str) -> Any:
    first, *others = (getattr(_key, name) for name in names)
    keys = _key_set(first)
    for other in others:
        keys = keys.add(other)
    return keys


def uncompiled(function: Function) -> Function:
    """`torch.compiler.disable`, without importing the compiler."""
    return _disable_dynamo(function) if IS_COMPLETE else function


def never_compiled(function: Function) -> Function:
    """Keeps the compiler out of a function that it never inlines, such as a kernel, at no cost to a call."""
    if IS_COMPLETE:
        _set_strategy(function.__code__, _strategy(_action.SKIP, _action.SKIP))
    return function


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
    """As torch's own code finds it: an allocator that was preloaded, for one, comes first."""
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
