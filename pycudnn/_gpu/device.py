"""A `Device` has what the families need from a GPU. A `DescribedDevice` offers the part that needs no hardware."""

import json
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cache, cached_property
from importlib import resources
from typing import NamedTuple, NoReturn

from pycudnn._core.cache import Cache
from pycudnn._core.strides import ceil_div, round_up
from pycudnn._gpu.handles import Handles
from pycudnn._gpu.nvrtc import compile_kernel
from pycudnn._gpu.source import Source
from pycudnn.cudnn._target import Target, describe_device
from pycudnn.errors import NotSupportedError

WARP = 32
# The least that global memory moves at once, and one row of all the banks of shared memory.
SECTOR_BYTES, ALL_BANKS_BYTES = 32, 128


@dataclass(frozen=True)
class Limits:
    name: str
    arch: int
    multiprocessors: int
    threads_per_multiprocessor: int
    blocks_per_multiprocessor: int
    registers_per_multiprocessor: int
    shared_bytes_per_block: int
    reserved_shared_bytes: int
    l2_bytes: int

    def resident_blocks(self, threads: int, registers: int, shared_bytes: int) -> int:
        """Returns how many blocks one multiprocessor holds at a time."""
        warps = ceil_div(threads, WARP)
        # The register file is in four quarters, and a warp takes its registers from one, in eights.
        warps_that_fit = 4 * (self.registers_per_multiprocessor // 4 // (round_up(registers, 8) * WARP))
        shared_total = self.shared_bytes_per_block + self.reserved_shared_bytes
        return min(
            self.blocks_per_multiprocessor,
            min(warps_that_fit, self.threads_per_multiprocessor // WARP) // warps,
            shared_total // round_up(shared_bytes + self.reserved_shared_bytes + 1, 128),
        )


class LaunchShape(NamedTuple):
    blocks: int
    threads: int
    shared_bytes: int = 0


@dataclass(eq=False)
class Kernel:
    """Describes a compiled kernel. The addresses are 0 unless it is loaded."""

    name: str
    registers: int
    local_bytes: int
    function: int = 0
    # This is the address of cuLaunchKernelEx.
    launcher: int = 0
    # Whether it may be set up while the kernel before it finishes. Each of ours begins by waiting for that one.
    starts_early: bool = False
    # Its verdict is kept under this key. It has none unless it is loaded, and its compiler or card is untested.
    verdict_key: str | None = None


_kernels = Cache[Kernel](1024, "kernels")


class Device(ABC):
    limits: Limits

    def kernel(self, source: Source) -> Kernel:
        return _kernels.get_or_build((self, source), lambda: self._load(source))

    @abstractmethod
    def _load(self, source: Source) -> Kernel: ...

    @property
    @abstractmethod
    def handles(self) -> Handles: ...

    def planning_target(self) -> Target:
        """Returns what cuDNN's graph API plans against."""
        return self.handles.planning

    def compiling_target(self) -> AbstractContextManager[Target]:
        """Lends the calling thread a target of its own, for a plan that compiles."""
        return self.handles.spare()

    def current(self) -> AbstractContextManager[None]:
        """Makes this the calling thread's device for a while. It may then allocate and wait during a capture."""
        return nullcontext()

    def for_stream(self, stream: int) -> "Device":
        """Returns the same device in the context that the stream belongs to."""
        return self


class CompilingDevice(Device):
    """A compiling device is known only from its limits. NVRTC compiles for it, and nothing runs."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits

    def _load(self, source: Source) -> Kernel:
        binary = compile_kernel(source, self.limits.arch)
        return Kernel(source.name, binary.registers, binary.local_bytes)

    @property
    def handles(self) -> NoReturn:
        raise NotSupportedError("only cuDNN's graph API can plan without a GPU")


class DescribedDevice(CompilingDevice):
    """A described device is known from cuDNN's description of it, so cuDNN can plan for it too."""

    def __init__(self, description: str) -> None:
        self._description = description
        facts = json.loads(description)
        self.limits = Limits(
            name=facts["deviceName"],
            arch=facts["deviceVer"] // 10,
            multiprocessors=facts["multiProcessorCount"],
            threads_per_multiprocessor=facts["maxThreadsPerSM"],
            blocks_per_multiprocessor=facts["maxCtasPerSM"],
            registers_per_multiprocessor=facts["maxRegistersPerSM"],
            shared_bytes_per_block=facts["maxSharedMemoryPerBlockOptin"],
            reserved_shared_bytes=facts["reservedSharedMemoryPerBlock"],
            l2_bytes=facts["l2CacheSize"],
        )

    def compiling_target(self) -> AbstractContextManager[Target]:
        return nullcontext(self._cudnn_description)

    def planning_target(self) -> Target:
        return self._cudnn_description

    @cached_property
    def _cudnn_description(self) -> Target:
        return describe_device(self._description)


@cache
def described_h100() -> DescribedDevice:
    return DescribedDevice((resources.files("pycudnn._gpu") / "h100.json").read_text(encoding="utf-8"))
