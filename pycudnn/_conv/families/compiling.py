"""Compiles a kernel that keeps much in its registers."""

from typing import Protocol

from pycudnn._conv.task import Task
from pycudnn._gpu.device import Device, Kernel, Limits
from pycudnn._gpu.launch.elementwise import epilogue_macros
from pycudnn._gpu.source import Constant, Source
from pycudnn.errors import NotSupportedError

AXIS_MACROS = ("DEPTH_AXIS", "ROW_AXIS", "COLUMN_AXIS")
# A thread can have 255, however few blocks are resident.
_NEARLY_ALL_REGISTERS = 250


class Variant(Protocol):
    """A variant is a tiling or a banding, from which a kernel is compiled."""

    def resident_blocks(self, limits: Limits) -> int: ...

    def source(self, resident_blocks: int, bias: bool) -> Source: ...


def output_macros(task: Task) -> dict[str, Constant]:
    return epilogue_macros(task.dtype, task.activation, task.negative_slope, task.residual, task.bias_dtype)


def without_spills(variant: Variant, bias: bool, device: Device) -> Kernel:
    """Compiles the kernel. If the register estimate was too low, it compiles it again for fewer resident blocks."""
    planned = variant.resident_blocks(device.limits)
    for resident in dict.fromkeys((planned, max(2 * planned // 3, 1), 1)):
        if not (kernel := device.kernel(variant.source(resident, bias))).local_bytes:
            return kernel
        if kernel.registers >= _NEARLY_ALL_REGISTERS:
            break
    raise NotSupportedError(f"it spills {kernel.local_bytes} bytes of registers")
