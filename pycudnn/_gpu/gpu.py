"""A real GPU, through its primary context: the one that torch, CuPy, JAX and cuDNN use too."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pycudnn._core import checks
from pycudnn._cuda import driver
from pycudnn._gpu.device import Device, Kernel, Limits
from pycudnn._gpu.handles import Handles
from pycudnn._gpu.loading import load_kernel
from pycudnn._gpu.memory import MemoryPool
from pycudnn._gpu.source import Source
from pycudnn.errors import ArgumentError

_LEGACY_STREAM = 1

_gpus: dict[int, "Gpu"] = {}
_lock = threading.RLock()


class Gpu(Device):
    def __init__(self, index: int) -> None:
        self.index = index
        device = driver.call("cuDeviceGet", index)
        self.limits = _read_limits(device)
        self.context = int(driver.call("cuDevicePrimaryCtxRetain", device))
        self._get_context = driver.bindings().cuCtxGetCurrent
        self._capture_status = driver.bindings().cuStreamIsCapturing
        self._handles = Handles(self.beside_captures)

    def is_current(self) -> bool:
        return int(self._get_context()[1]) == self.context

    @contextmanager
    def current(self) -> Iterator[None]:
        driver.call("cuCtxPushCurrent", self.context)
        try:
            yield
        finally:
            driver.call("cuCtxPopCurrent")

    def is_capturing(self, stream: int) -> bool:
        status, capture = self._capture_status(stream)
        if status:
            raise driver.failure("cuStreamIsCapturing", status)
        return bool(capture)

    @property
    def handles(self) -> Handles:
        return self._handles

    @contextmanager
    def beside_captures(self) -> Iterator[None]:
        """Relaxes the thread's capture mode, since allocating or waiting would otherwise ruin a capture."""
        relaxed = driver.bindings().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        with self.current():
            mode = driver.call("cuThreadExchangeStreamCaptureMode", relaxed)
            try:
                yield
            finally:
                driver.call("cuThreadExchangeStreamCaptureMode", mode)

    @cached_property
    def timing_stream(self) -> int:
        """The search's own. The device must be current."""
        return _new_stream()

    @cached_property
    def verifying_stream(self) -> int:
        """For verifying a kernel while the caller's stream is being captured. The device must be current."""
        return _new_stream()

    @cached_property
    def memory(self) -> MemoryPool:
        return MemoryPool(self.index)

    def can_order(self, first: int, then: int) -> bool:
        """A stream that is being captured cannot wait for work outside the capture: trying would ruin that."""
        with self.current():
            # The legacy stream cannot be captured, and asking it can fail while another is.
            captured = [stream > _LEGACY_STREAM and self.is_capturing(stream) for stream in (first, then)]
        return captured != [False, True]

    def order(self, first: int, then: int) -> None:
        """Makes the stream `then` wait for what is on `first` now."""
        with self.current():
            event = driver.call("cuEventCreate", driver.bindings().CUevent_flags.CU_EVENT_DISABLE_TIMING)
            try:
                driver.call("cuEventRecord", event, first)
                driver.call("cuStreamWaitEvent", then, event, 0)
            finally:
                driver.call("cuEventDestroy", event)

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
        with self.current():
            return load_kernel(source, self.limits)


def gpu(index: Any = None) -> Gpu:
    """The GPU of that index. None means the calling thread's current one, else the first."""
    if index is None:
        index = int(driver.call("cuCtxGetDevice")) if int(driver.call("cuCtxGetCurrent")) else 0
    index = checks.integer("device", index)
    with _lock:
        if index not in _gpus:
            if index >= (count := driver.call("cuDeviceGetCount")):
                raise ArgumentError(f"device={index} does not exist; the driver sees {count}")
            _gpus[index] = Gpu(index)
        return _gpus[index]


def device_at(address: int) -> int:
    """The GPU that an address belongs to. Empty arrays have none, and count as on the current one."""
    if not address:
        return gpu().index
    ordinal = driver.bindings().CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    with gpu().current():
        return int(driver.call("cuPointerGetAttribute", ordinal, address))


def _new_stream() -> int:
    return int(driver.call("cuStreamCreate", driver.bindings().CUstream_flags.CU_STREAM_NON_BLOCKING))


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
