"""A `Gpu` is a real device in one context. That is nearly always the primary one, which torch, CuPy and JAX use too."""

import threading
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pycudnn._core import checks
from pycudnn._cuda import driver, holding, streams
from pycudnn._cuda.context import LAST_DEFAULT_STREAM, Context, context_of, primary_context
from pycudnn._gpu.device import Device, Kernel, Limits
from pycudnn._gpu.handles import Handles
from pycudnn._gpu.loading import load_kernel
from pycudnn._gpu.memory import MemoryPool, pool_of
from pycudnn._gpu.source import Source
from pycudnn.errors import ArgumentError

_LEGACY_STREAM = 1

# The first has the GPUs in their primary contexts, by index. The second has those in any context.
_gpus: dict[int, "Gpu"] = {}
_by_context: dict[Context, "Gpu"] = {}
_lock = threading.RLock()


class Gpu(Device):
    def __init__(self, context: Context) -> None:
        self.context, self.index = context, context.device
        self.limits = _read_limits(driver.call("cuDeviceGet", self.index))
        self.is_current_for = context.is_current_for
        self._capture_status = driver.bindings().cuStreamIsCapturing
        self._handles = Handles(context.pushed)

    def for_stream(self, stream: int) -> "Gpu":
        context = context_of(stream)
        if context is not None and context.device == self.index:
            return _gpu_in(context)
        if context is not None and stream > LAST_DEFAULT_STREAM:
            raise ArgumentError(f"stream={stream:#x} belongs to 'cuda:{context.device}', not to 'cuda:{self.index}'")
        return _gpus[self.index]

    def current(self) -> AbstractContextManager[None]:
        return self.context.current()

    def hold(self, stream: int, held: object) -> None:
        """Keeps an object alive until the stream has run what is on it now, or with the graph that captures that."""
        with nullcontext() if self.is_current_for(0) else self.current():
            if stream > _LEGACY_STREAM and self.is_capturing(stream):
                holding.hold_with_graph(stream, held)
            else:
                holding.hold_until_run(self.context, stream, held)

    def is_capturing(self, stream: int) -> bool:
        status, capture = self._capture_status(stream)
        if status:
            raise driver.failure("cuStreamIsCapturing", status)
        return bool(capture)

    @property
    def handles(self) -> Handles:
        return self._handles

    @cached_property
    def timing_stream(self) -> int:
        """Returns the search's own stream, which has the whole device."""
        with self.context.pushed():
            return streams.new_stream()

    @cached_property
    def verifying_stream(self) -> int:
        """Returns the stream on which a kernel is verified while the caller's is being captured."""
        with self.context.pushed():
            return streams.new_stream()

    @property
    def memory(self) -> MemoryPool:
        return pool_of(self.index)

    def can_order(self, first: int, then: int) -> bool:
        """Returns whether `then` can wait for `first`. A capture would be ruined by waiting for work outside it."""
        with self.current():
            # The legacy stream cannot be captured, and asking it can fail while another is.
            captured = [stream > _LEGACY_STREAM and self.is_capturing(stream) for stream in (first, then)]
        return captured != [False, True]

    def order(self, first: int, then: int) -> None:
        """Makes the stream `then` wait for what is on `first` now."""
        with self.for_stream(first).current():
            streams.order(first, then)

    def synchronize(self, stream: int) -> None:
        with self.current():
            driver.call("cuStreamSynchronize", stream)

    # These three are in the stream's order, and need the device to be current.

    def fill(self, address: int, byte: int, nbytes: int, stream: int) -> None:
        driver.call("cuMemsetD8Async", address, byte, nbytes, stream)

    def read(self, address: int, nbytes: int, stream: int) -> NDArray[np.uint8]:
        data = np.empty(nbytes, np.uint8)
        driver.call("cuMemcpyDtoHAsync", data.ctypes.data, address, nbytes, stream)
        driver.call("cuStreamSynchronize", stream)
        return data

    def write(self, address: int, data: NDArray[Any], stream: int) -> None:
        packed = np.ascontiguousarray(data)
        driver.call("cuMemcpyHtoDAsync", address, packed.ctypes.data, packed.nbytes, stream)
        driver.call("cuStreamSynchronize", stream)

    def _load(self, source: Source) -> Kernel:
        with self.context.pushed():
            return load_kernel(source, self.limits, self.context)


def gpu(index: Any = None, stream: int = 0) -> Gpu:
    """Returns the GPU of that index, in the stream's context. None means the thread's current GPU, else the first."""
    if index is None:
        index = int(driver.call("cuCtxGetDevice")) if int(driver.call("cuCtxGetCurrent")) else 0
    index = checks.integer("device", index)
    with _lock:
        if index not in _gpus:
            if index >= (count := driver.call("cuDeviceGetCount")):
                raise ArgumentError(f"device={index} does not exist; the driver sees {count}")
            _gpus[index] = _gpu_in(primary_context(index))
    return _gpus[index].for_stream(stream)


def _gpu_in(context: Context) -> Gpu:
    with _lock:
        if context not in _by_context:
            _by_context[context] = Gpu(context)
        return _by_context[context]


def device_at(address: int) -> int:
    """Returns the GPU that an address belongs to. Empty arrays have none, and count as on the current one."""
    if not address:
        return gpu().index
    ordinal = driver.bindings().CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    with gpu().current():
        return int(driver.call("cuPointerGetAttribute", ordinal, address))


def _read_limits(device: Any) -> Limits:
    def attribute(name: str) -> int:
        which = getattr(driver.bindings().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(driver.call("cuDeviceGetAttribute", which, device))

    return Limits(
        name=driver.call("cuDeviceGetName", 256, device).partition(b"\0")[0].decode(),
        arch=10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR"),
        multiprocessors=attribute("MULTIPROCESSOR_COUNT"),
        threads_per_multiprocessor=attribute("MAX_THREADS_PER_MULTIPROCESSOR"),
        blocks_per_multiprocessor=attribute("MAX_BLOCKS_PER_MULTIPROCESSOR"),
        registers_per_multiprocessor=attribute("MAX_REGISTERS_PER_MULTIPROCESSOR"),
        shared_bytes_per_block=attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        reserved_shared_bytes=attribute("RESERVED_SHARED_MEMORY_PER_BLOCK"),
        l2_bytes=attribute("L2_CACHE_SIZE"),
    )
