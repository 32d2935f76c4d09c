"""Writes the entries by which C repeats a call without Python, and owns their memory."""

import ctypes
from collections.abc import Sequence
from ctypes import Structure, c_int64, c_long, c_uint8, c_uint64, c_void_p
from functools import cache, partial
from operator import attrgetter
from typing import Any

import torch

from pycudnn._core import torch_private as private
from pycudnn._core.cache import Cache
from pycudnn._core.torch_private import symbols
from pycudnn._cuda import driver
from pycudnn._cuda.context import stream_query
from pycudnn._engine.calls.call import GpuCall, Span
from pycudnn._gpu import native
from pycudnn.torch._override.operator import Operator, Outcome, Tensor
from pycudnn.torch._state import STATE, Flags, Settings

# entries.h describes these constants and structs, and has the functions below in the same order.
MOST_AXES, MOST_ARGUMENTS, MOST_RESULTS, _MOST_OPERANDS = 5, 16, 5, 24
_DRIVER_FUNCTIONS = (
    "cuStreamIsCapturing",
    "cuCtxGetCurrent",
    "cuCtxGetDevice",
    "cuCtxPushCurrent_v2",
    "cuCtxPopCurrent_v2",
)


class _Key(Structure):
    _fields_ = (("length", c_uint64), ("words", c_uint64 * (8 + MOST_ARGUMENTS * (1 + 2 * MOST_AXES))))


class _Form(Structure):
    _fields_ = (("axes", c_int64), ("dtype", c_int64), ("sizes", c_int64 * MOST_AXES), ("strides", c_int64 * MOST_AXES))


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
        *(("device", c_int64), ("argument_slots", c_uint8 * MOST_ARGUMENTS), ("result_slots", c_uint8 * MOST_RESULTS)),
        *(("results", _Form * MOST_RESULTS), ("workspace", _Form)),
        *(("written", c_uint64), ("versioned", c_uint64), ("extents", c_uint64 * MOST_ARGUMENTS)),
    )


class _Entry(Structure):
    _fields_ = (
        *(("next", c_void_p), ("users", c_long), ("hash", c_uint64), ("last_use", c_uint64)),
        *(("counter", c_void_p), ("due_ns", c_void_p), ("span", _Span), ("work", _Work), ("key", _Key)),
    )


class Miss(Structure):
    """Holds the keys of a call that has no entry, as override.c passes them."""

    _fields_ = (("key", _Key), ("unsized", _Key))

    def is_under(self, settings: Settings, flags: Flags) -> bool:
        """Returns whether the key is for these. Another thread may have changed either since C read them."""
        number, *switches, precision = self.key.words[:6]
        found = number, *switches, symbols.PRECISIONS[precision : precision + 1]
        return self.key.length > 0 and found == (settings.number, *flags[:4], (flags.float32_precision,))


class _EntryOwner:
    """Owns an entry of the table, and keeps what the entry points into alive until no thread is using it."""

    def __init__(self, entry: _Entry, call: GpuCall | None, span: Span | None) -> None:
        self.entry, self.call, self._pointed_into = entry, call, (call and call.upgrade, span)
        self._forget = partial(native.require().pycudnn_forget, ctypes.byref(entry))
        native.require().pycudnn_keep(ctypes.byref(entry))

    # This runs no Python code, so Ctrl-C cannot leave the entry in the table while its memory is freed.
    __del__ = property(attrgetter("_forget"))


_entries = Cache[_EntryOwner](4096, "torch's calls", last_use=lambda owner: owner.entry.last_use)


def keep(operator: Operator, miss: Miss, arguments: Sequence[Any], outcome: Outcome, settings: Settings) -> None:
    """Adds an entry for calls like this one, unless each of them needs Python."""
    call, entry, span = outcome.call, _Entry(key=miss.key), None
    if outcome.result is not None:
        if not isinstance(call, GpuCall) or call.copy_warning or (settings.options and settings.options.allocator):
            return
        # C cannot tell that any other context has been destroyed.
        if STATE.device_type == "cuda" and not call.gpu.context.is_primary:
            return
        slots = [operator.operands.get(each.name, "") for each in private.schema_of(operator.overload).arguments]
        entry.work = _work(call, slots, operator.results, outcome.result)
        _describe_writes(entry.work, call, slots, arguments, operator.advances_versions)
        entry.due_ns = ctypes.addressof(upgrade.due_ns) if (upgrade := call.upgrade) else None
        if call.resizer and miss.unsized.length:
            batch, _, length = arguments[slots.index("x")].shape
            span = call.resizer.span_around(batch, length)
        if span:
            entry.key = miss.unsized
            entry.work.program, *others = (ctypes.addressof(each.code) for each in span.replays)
            ranges = ((each[0], each[-1], each.step) for each in span[:3])
            entry.span = _Span(*ranges, *others, len(call.replay.code))
    assert call is None or isinstance(call, GpuCall)
    if counter := operator.counter_for(outcome):
        entry.counter = ctypes.addressof(STATE.native_counts[counter])
    key = *entry.key.words[: entry.key.length], span and span[:3]
    # A call that has an entry comes here under capture, for a review of its upgrade, or when memory ran out.
    if (owner := _entries.get(key)) is None or owner.call is not call or owner.entry.due_ns != entry.due_ns:
        _entries.put(key, _EntryOwner(entry, call, span))


def _work(call: GpuCall, argument_slots: Sequence[str], result_slots: Sequence[str], result: Any) -> _Work:
    replay = call.replay
    assert len(replay.slots) <= _MOST_OPERANDS, replay.slots
    work = _Work(ctypes.addressof(replay.code), replay.cudnn, device=-1)
    if STATE.device_type == "cuda":
        work.device, work.context, work.cuda = call.gpu.index, call.gpu.context.address, ctypes.addressof(_cuda())
    work.argument_slots = tuple(replay.slots.get(name, 0) for name in argument_slots)
    work.result_slots = tuple(replay.slots.get(name, 0) for name in result_slots)
    work.results = tuple(map(_form, result if isinstance(result, tuple) else (result,)))
    if replay.workspace_bytes:
        work.workspace = _Form(1, _dtype_number(torch.uint8), (replay.workspace_bytes,), (1,))
    return work


def _describe_writes(
    work: _Work, call: GpuCall, slots: Sequence[str], arguments: Sequence[Any], advances_versions: bool
) -> None:
    """Tells C which arguments the program writes, so that it can guard them as the call itself does."""
    tensors = {at: each for at, each in enumerate(arguments) if slots[at] and isinstance(each, torch.Tensor)}
    work.written = sum(1 << at for at in tensors if slots[at] in call.results)
    work.versioned = work.written if advances_versions else 0
    for at, tensor in tensors.items():
        if work.written and tensor.numel():
            last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
            work.extents[at] = (last + 1) * tensor.element_size()


@cache
def _cuda() -> "ctypes.Array[c_void_p]":
    """Returns the CUDA functions that C calls. They are looked up late, so that `enable` works without a GPU."""
    names = stream_query(), *_DRIVER_FUNCTIONS
    addresses = symbols.c_address("aoti_torch_get_current_cuda_stream"), *map(driver.address, names)
    return (c_void_p * len(addresses))(*addresses)


def _form(tensor: Tensor | None) -> _Form:
    if tensor is None:
        return _Form()
    assert 0 < tensor.dim() <= MOST_AXES, tensor.shape
    return _Form(tensor.dim(), _dtype_number(tensor.dtype), tuple(tensor.shape), tensor.stride())


@cache
def _dtype_number(dtype: Any) -> int:
    return int(symbols.c_function(f"aoti_torch_dtype_{str(dtype).removeprefix('torch.')}")())
