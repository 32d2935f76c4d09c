"""Our own device memory, for callers whose array library offers none."""

import weakref

from pycudnn._cuda import driver
from pycudnn.errors import OutOfMemoryError

# How much freed memory a device's pool keeps for the next call.
KEPT_BYTES = 1 << 30

POOLS: "weakref.WeakSet[MemoryPool]" = weakref.WeakSet()


class MemoryPool:
    """The workspace cache of one device: a stream-ordered pool of the driver's.

    The driver reuses a block on the stream that freed it, and on another only once that is safe. Under
    capture a block belongs to the graph, so replays stay valid whatever happens to the pool.
    The device must be current in every method.
    """

    def __init__(self, index: int) -> None:
        cuda = driver.bindings()
        properties = cuda.CUmemPoolProps()
        properties.allocType = cuda.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = cuda.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = index
        self._pool = driver.call("cuMemPoolCreate", properties)
        threshold = cuda.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
        driver.call("cuMemPoolSetAttribute", self._pool, threshold, cuda.cuuint64_t(KEPT_BYTES))
        POOLS.add(self)

    def allocate(self, nbytes: int, stream: int) -> "Block":
        try:
            return Block(int(driver.call("cuMemAllocFromPoolAsync", max(nbytes, 1), self._pool, stream)), stream)
        except OutOfMemoryError as error:
            raise OutOfMemoryError(f"{nbytes} bytes of device memory could not be had: {error}") from None

    @property
    def reserved_bytes(self) -> int:
        reserved = driver.bindings().CUmemPool_attribute.CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT
        return int(driver.call("cuMemPoolGetAttribute", self._pool, reserved))

    def trim(self) -> None:
        driver.call("cuMemPoolTrimTo", self._pool, 0)


class Block:
    """Device memory that goes back to its pool, in its stream's order, when this object is dropped."""

    def __init__(self, ptr: int, stream: int) -> None:
        self.ptr = ptr
        driver.release_with(self, "cuMemFreeAsync", ptr, stream)


class Allocation:
    """Device memory that other libraries may use on streams unknown to us. Freeing it waits for them all."""

    def __init__(self, nbytes: int) -> None:
        self.ptr = int(driver.call("cuMemAlloc", max(nbytes, 1)))
        driver.release_with(self, "cuMemFree", self.ptr)
