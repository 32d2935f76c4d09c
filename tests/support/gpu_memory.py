"""Bytes to and from a GPU, in allocations of their own and without torch."""

import os

import numpy as np

from pycudnn._cuda import driver
from pycudnn._gpu.memory import Allocation


class GpuMemory:
    # compute-sanitizer sees stray reads too, but only if they leave the allocation.
    guard_bytes = 0 if os.environ.get("PYCUDNN_TEST_SANITIZED") else 4096

    def __init__(self, gpu):
        self._gpu = gpu

    def upload(self, data):
        with self._gpu.current():
            allocation = Allocation(data.nbytes)
            if data.nbytes:
                driver.call("cuMemcpyHtoD", allocation.ptr, data.ctypes.data, data.nbytes)
        return allocation.ptr, (allocation, data.nbytes)

    def download(self, handle):
        allocation, nbytes = handle
        data = np.empty(nbytes, np.uint8)
        if nbytes:
            with self._gpu.current():
                driver.call("cuMemcpyDtoH", data.ctypes.data, allocation.ptr, nbytes)
        return data
