"""replay.c as torch's kernel. It replays the calls that it has an entry for, and asks Python about the others."""

import ctypes
import os
import threading
import weakref
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from ctypes import Structure, c_int64, c_long, c_uint64, c_void_p
from functools import cache
from typing import Any

import torch

from pycudnn import _torch_private as private
from pycudnn._cache import Cache
from pycudnn._calls.call import GpuCall
from pycudnn._calls.resizing import Span
from pycudnn._launch import native
from pycudnn._operands import Operand
from pycudnn._runtime import driver
from pycudnn._task import OUTPUTS
from pycudnn.torch._kernels import Kernel, Outcome
from pycudnn.torch._state import STATE, Flags, Settings


# replay.c describes these structs, and has the functions below in the same order.
class _Key(Structure):
    _fields_ = (("length", c_uint64), ("words", c_uint64 * 80))


class _Miss(Structure):
    _fields_ = (("raising", c_void_p), ("key", _Key), ("unsized", _Key))


class _Form(Structure):
    _fields_ = (("axes", c_int64), ("dtype", c_int64), ("sizes", c_int64 * 5), ("strides", c_int64 * 5))


class _Range(Structure):
    _fields_ = (("first", c_int64), ("last", c_int64), ("step", c_int64))


class _Span(Structure):
    _fields_ = (
        *((name, _Range) for name in ("batches", "x_lengths", "y_lengths")),
        *(("next_batch", c_void_p), ("next_lengths", c_void_p), ("words", c_uint64)),
    )


class _Work(Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("program", "cudnn", "context", "cuda")),
        *(("device_type", c_int64), ("device", c_int64), ("forms", _Form * 4)),
    )


class _Entry(Structure):
    _fields_ = (
        *(("next", c_void_p), ("users", c_long), ("hash", c_uint64), ("last_use", c_uint64)),
        *(("counter", c_void_p), ("due_ns", c_void_p), ("span", _Span), ("work", _Work), ("key", _Key)),
    )


class _Torch(Structure):
    _fields_ = (("settings", c_long), ("functions", c_void_p * 27))


_STABLE_FUNCTIONS = (
    *("aoti_torch_library_init_impl", "torch_library_impl", "torch_call_dispatcher", "aoti_torch_is_defined"),
    *(f"aoti_torch_get_{name}" for name in ("dim", "sizes", "strides", "dtype", "device_index")),
    *("torch_get_const_data_ptr", "aoti_torch_empty_strided", "aoti_torch_new_uninitialized_tensor"),
    *("aoti_torch_delete_tensor_object", "torch_list_size", "torch_list_get_item", "torch_delete_list"),
    "aoti_torch_check",
)
_CUDA_FUNCTIONS = (
    *("aoti_torch_get_current_cuda_stream", "aoti_torch_get_current_device_index"),
    *("aoti_torch_cuda_caching_allocator_raw_alloc", "aoti_torch_cuda_caching_allocator_raw_delete"),
)
_DRIVER_FUNCTIONS = ("cuStreamIsCapturing", "cuCtxGetCurrent", "cuCtxPushCurrent_v2", "cuCtxPopCurrent_v2")
_CUDA = (c_void_p * len(_CUDA_FUNCTIONS + _DRIVER_FUNCTIONS))()

_GEOMETRY = "int[] stride, int[] padding, int[] dilation, bool transposed, int[] output_padding, int groups"
SCHEMAS = {
    "convolution": f"(Tensor input, Tensor weight, Tensor? bias, {_GEOMETRY}, int miss) -> Tensor",
    "convolution_backward": f"(Tensor grad_output, Tensor input, Tensor weight, int[]? bias_sizes, {_GEOMETRY},"
    " bool[] output_mask, int miss) -> (Tensor, Tensor, Tensor)",
}


def register(kernels: Mapping[str, tuple[Kernel, Callable[..., Any]]], undo: ExitStack) -> None:
    """`kernels` has ours and torch's, by name. Raises UnavailableError, with nothing registered, if C cannot serve."""
    loaded, device_type = native.require(), STATE.device_type
    _Torch.in_dll(loaded, "pycudnn_torch").functions[:] = _functions(device_type)
    if torch.version.cuda:
        _CUDA[: len(_CUDA_FUNCTIONS)] = list(map(_address, _CUDA_FUNCTIONS))
    delete_library = private.c_function("aoti_torch_delete_library_object")
    _raising_tensor()

    operators = torch.library.Library("pycudnn", "FRAGMENT")
    undo.callback(private.destroy_library, operators)
    for name, pair in kernels.items():
        operators.define(f"_first_{name}{SCHEMAS[name]}")
        operators.impl(f"_first_{name}", torch.library.fallthrough_kernel, "Autograd")
        # torch warns of one override in a process. Here Python can filter that; from C it would go to stderr.
        for _ in range(2):
            operators.impl(f"_first_{name}", _first_call(*pair), "CompositeExplicitAutograd", allow_override=True)
    library = c_void_p()
    undo.callback(delete_library, library)
    if loaded.pycudnn_register_kernels(device_type.upper().encode(), ctypes.byref(library)):
        raise RuntimeError("torch refused pycudnn's kernels")


def announce(settings: Settings) -> None:
    if loaded := native.library():
        _Torch.in_dll(loaded, "pycudnn_torch").settings = settings.number


def _functions(device_type: str) -> list[int | None]:
    own_kernels = (f"aoti_torch_{device_type}_{name}" for name in SCHEMAS)
    if device_type == "cuda" and not torch.version.cuda:
        own_kernels = (f"aoti_torch_cpu_{name}" for name in SCHEMAS)  # No CUDA tensor will ever come.
    (context := private.c_function(private.GLOBAL_CONTEXT)).restype = c_void_p
    return [
        *map(_address, (*_STABLE_FUNCTIONS, *own_kernels, private.OPERATOR_DELETE)),
        context(),
        *map(_address, (*private.FLAG_READERS, private.FLOAT32_PRECISION, private.DIM_FROM_PYTHON)),
    ]


def _address(name: str) -> int | None:
    return ctypes.cast(private.c_function(name), c_void_p).value


def _first_call(ours: Kernel, theirs: Callable[..., Any]) -> Callable[..., Any]:
    @private.never_compiled
    def kernel(*arguments: Any) -> Any:
        miss = _Miss.from_address(arguments[-1])
        is_forward = len(arguments) == 10
        try:
            settings, flags = STATE.settings, Flags.now()
            outcome = ours(settings, flags, *arguments[:-1]) if settings.is_enabled else Outcome()
            result = theirs(*arguments[:-1]) if outcome.call is None else outcome.result
            if outcome.repeats and _is_key_of(miss.key, settings, flags):
                x, direction = (arguments[0], "forward") if is_forward else (arguments[1], "backward")
                _keep(miss, settings, outcome, x, OUTPUTS[direction])
        except BaseException as error:
            _errors[threading.get_ident()] = error
            miss.raising = private.impl_address_of(_raising_tensor())
            return None if is_forward else (None, None, None)
        return result

    return kernel


def _is_key_of(key: _Key, settings: Settings, flags: Flags) -> bool:
    """Another thread may have changed either since C read them."""
    number, *switches, precision = key.words[:6]
    expected = settings.number, *flags[:4], (flags.float32_precision,)
    return key.length > 0 and (number, *switches, private.PRECISIONS[precision : precision + 1]) == expected


class _Kept:
    """Owns an entry of replay.c's table, and keeps what the entry points into alive until no thread is using it."""

    def __init__(self, entry: _Entry, call: GpuCall | None, span: Span | None) -> None:
        self.entry, self.call, loaded = entry, call, native.require()
        weakref.finalize(self, _forget, loaded, entry, (call, call and call.demand, span), os.getpid()).atexit = False
        loaded.pycudnn_keep(ctypes.byref(entry))


def _forget(loaded: ctypes.CDLL, entry: _Entry, _pointed_into: object, process: int) -> None:
    if os.getpid() != process:
        entry.users = 0  # The threads that were using it did not come along in the fork.
    loaded.pycudnn_forget(ctypes.byref(entry))


_entries = Cache[_Kept](4096, "torch's calls", last_use=lambda kept: kept.entry.last_use)


def _keep(miss: _Miss, settings: Settings, outcome: Outcome, x: Any, outputs: tuple[str, ...]) -> None:
    call, has_allocator = outcome.call, settings.options and settings.options.allocator
    if call is not None and (not isinstance(call, GpuCall) or call.copy_warning or has_allocator):
        return  # Every such call needs Python.
    span = call.resizer.span_around(len(x), x.shape[2]) if call and call.resizer and miss.unsized.length else None
    entry = _Entry(key=miss.unsized if span else miss.key)
    if call is not None:
        entry.work = _work(call, outputs)
        entry.due_ns = ctypes.addressof(demand.due_ns) if (demand := call.demand) else None
        if span:
            entry.work.program, *others = (ctypes.addressof(each.code) for each in span.replays)
            ranges = ((each[0], each[-1], each.step) for each in span[:3])
            entry.span = _Span(*ranges, *others, len(call.replay.code))
    if settings.is_enabled:
        entry.counter = ctypes.addressof(STATE.native_counts["pycudnn" if call else "torch"])
    key = *entry.key.words[: entry.key.length], span and span[:3]
    # A call that has an entry comes here under capture, for a review of its demand, or when memory ran out.
    if (kept := _entries.get(key)) is None or kept.call is not call or kept.entry.due_ns != entry.due_ns:
        _entries.put(key, _Kept(entry, call, span))


def _work(call: GpuCall, outputs: tuple[str, ...]) -> _Work:
    work = _Work(ctypes.addressof(call.replay.code), call.replay.cudnn)
    work.device_type, work.device = _constant(f"device_type_{STATE.device_type}"), -1
    if STATE.device_type == "cuda":
        work.device, work.context, work.cuda = call.gpu.index, call.gpu.context, _cuda()
    for at, name in enumerate(outputs):
        work.forms[at] = _form(call.results[name]) if name in call.results else _Form()
    if nbytes := call.replay.workspace_bytes:
        work.forms[3] = _Form(1, _constant("dtype_uint8"), (nbytes,), (1,))
    return work


@cache
def _cuda() -> int:
    """The driver's functions are not looked up before a GPU is in use: `enable` works without one."""
    _CUDA[len(_CUDA_FUNCTIONS) :] = list(map(driver.address, _DRIVER_FUNCTIONS))
    return ctypes.addressof(_CUDA)


def _form(operand: Operand) -> _Form:
    return _Form(len(operand.shape), _constant(f"dtype_{operand.dtype}"), operand.shape, operand.strides)


@cache
def _constant(name: str) -> int:
    return int(private.c_function(f"aoti_torch_{name}")())


# By thread: the exception that is on its way through C.
_errors: dict[int, BaseException] = {}


@cache
def _raising_tensor() -> Any:
    """torch's stable ABI turns every exception into a status. So Python holds its exception back, and C then asks
    this tensor for its dim() by a C++ function, which lets the exception through to the caller unchanged.
    """

    @private.never_compiled
    def raise_held_back(*_: Any, **__: Any) -> None:
        raise _errors.pop(threading.get_ident())

    raising = type("Raising", (torch.Tensor,), {"__torch_dispatch__": classmethod(raise_held_back)})
    return private.make_wrapper_subclass(raising, (0,), device="cpu", dispatch_sizes_strides_policy="sizes")
