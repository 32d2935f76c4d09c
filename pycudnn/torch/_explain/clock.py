"""A `Clock` times work on a GPU. It is the only part of `explain` that needs one."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from pycudnn._core import torch_private as private

# It waits for some work, and returns the microseconds that this took.
Reading = Callable[[], float]

# This is about half a millisecond, in which the host enqueues the work.
_HEAD_START_CYCLES = 1_000_000
_MATRIX_SIDE = 4096
_COPY_IN_CACHES = 4


class Clock:
    """Times work on a device, which must be current."""

    def __init__(self, device: Any) -> None:
        self._device = device
        self.name: str = torch.cuda.get_device_name(device)
        # Two events are some way apart even with nothing between them.
        self._overhead_us = 0.0
        self._overhead_us = self._least_us(lambda: None)

    def on_device(self, work: Callable[[], Any]) -> tuple[Any, Reading]:
        """Runs the work once. The stream is kept busy until it is enqueued, so the host's time does not count."""
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        private.spin(_HEAD_START_CYCLES)
        start.record()
        result = work()
        end.record()

        def reading() -> float:
            end.synchronize()
            return max(1000 * float(start.elapsed_time(end)) - self._overhead_us, 0.0)

        return result, reading

    def wall_us(self, work: Callable[[], Any]) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        work()
        torch.cuda.synchronize()
        return 1e6 * (time.perf_counter() - start)

    def bytes_per_us(self) -> float:
        """Returns what a large copy reads and writes."""
        nbytes = _COPY_IN_CACHES * int(torch.cuda.get_device_properties(self._device).L2_cache_size)
        source = torch.zeros(nbytes // 4, dtype=torch.float32, device=self._device)
        return 2 * nbytes / self._least_us(partial(torch.neg, source, out=torch.empty_like(source)))

    def flops_per_us(self, dtype: Any) -> float:
        """Returns the rate of a large matrix product."""
        matrix = torch.ones(_MATRIX_SIDE, _MATRIX_SIDE, dtype=dtype, device=self._device)
        with torch.autocast("cuda", enabled=False):
            return 2 * _MATRIX_SIDE**3 / self._least_us(partial(torch.mm, matrix, matrix.T))

    def _least_us(self, work: Callable[[], Any]) -> float:
        readings = [self.on_device(work)[1] for _ in range(5)]
        return min(reading() for reading in readings)


def clock_for(device: Any) -> Clock | None:
    return Clock(device) if device.type == "cuda" else None
