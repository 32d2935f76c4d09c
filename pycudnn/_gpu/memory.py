"""Provides device memory for callers whose array library offers none."""

import os
import weakref
from contextlib import suppress
from functools import cache, partial

from pycudnn._cuda import driver
from pycudnn._cuda.context import current_context, primary_context, relaxed
from pycudnn.errors import Error, OutOfMemoryError

# How much freed memory a device's pool keeps for the next call.
KEPT_BYTES = 1 << 30

POOLS: list["MemoryPool"] = []


class MemoryPool:
    """A pool caches the workspaces of one device. It is a stream-ordered pool of the driver's.

    The driver reuses a block on the stream that freed it, and on another only once that is safe. Under
    capture a block belongs to the graph, so replays stay valid whatever happens to the pool.
    """

    def __init__(self, index: int) -> None:
        cuda = driver.bindings()
        properties = cuda.CUmemPoolProps()
        properties.allocType = cuda.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = cuda.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = index
        threshold = cuda.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
        self._context = primary_context(index)
        with self._context.pushed():
            self._pool = driver.call("cuMemPoolCreate", properties)
            driver.call("cuMemPoolSetAttribute", self._pool, threshold, cuda.cuuint64_t(KEPT_BYTES))
        POOLS.append(self)

    def allocate(self, nbytes: int, stream: int) -> "Block":
        """Returns a block for this stream. The stream's context must be current."""
        try:
            with relaxed():
                return Block(int(driver.call("cuMemAllocFromPoolAsync", max(nbytes, 1), self._pool, stream)), stream)
        except OutOfMemoryError as error:
            raise OutOfMemoryError(f"{nbytes} bytes of device memory could not be had: {error}") from None

    @property
    def reserved_bytes(self) -> int:
        reserved = driver.bindings().CUmemPool_attribute.CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT
        with self._context.pushed():
            return int(driver.call("cuMemPoolGetAttribute", self._pool, reserved))

    def trim(self) -> None:
        with self._context.pushed():
            driver.call("cuMemPoolTrimTo", self._pool, 0)


# Every context of a device shares its pool.
pool_of = cache(MemoryPool)


class Block:
    """A block is device memory that goes back to its pool, in its stream's order, when the object is dropped."""

    def __init__(self, ptr: int, stream: int) -> None:
        self.ptr = ptr
        # Stream 0 is that of the very context that is current, which may be a green one.
        context = driver.call("cuCtxGetCurrent")
        weakref.finalize(self, _free_in_order, os.getpid(), context, ptr, stream).atexit = False


class Allocation:
    """An allocation is device memory that other libraries may use on any stream. Freeing it waits for them all."""

    def __init__(self, nbytes: int) -> None:
        context = current_context()
        assert context is not None
        with context.pushed():
            self.ptr = int(driver.call("cuMemAlloc", max(nbytes, 1)))
        context.release_with(self, partial(driver.call, "cuMemFree", self.ptr))


def _free_in_order(process: int, context: object, ptr: int, stream: int) -> None:
    # A forked child inherits the Python object but not the context. A failure has nobody to go to.
    if os.getpid() == process:
        cuda = driver.bindings()
        cuda.cuCtxPushCurrent(context)
        with suppress(Error), relaxed():
            cuda.cuMemFreeAsync(ptr, stream)
        cuda.cuCtxPopCurrent()
