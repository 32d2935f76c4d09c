"""What the depthwise kernels share: their arguments, and the fold behind them."""

from collections.abc import Callable, Sequence
from struct import pack
from typing import Protocol

from pycudnn._launch.elementwise import epilogue_macros
from pycudnn._launch.program import ALPHA, BETA, Program
from pycudnn._launch.reduction import PARTIALS, folded
from pycudnn._launch.routines import KernelCall, SequenceKernelCall
from pycudnn._runtime.device import Device, Kernel, LaunchShape, Limits
from pycudnn._runtime.source import Constant, Source
from pycudnn._task import Task
from pycudnn.errors import NotSupportedError

# A thread can have 255, however few blocks are resident.
_NEARLY_ALL_REGISTERS = 250
# The operands that the kernels call window, given, weights, bias and output.
_ROLES = {
    "forward": ("x", None, "w", "bias", "y"),
    "backward_data": ("dy", None, "w", "bias", "dx"),
    "backward_filter": ("x", "dy", None, None, None),
    "backward": ("dy", "x", "w", None, "dx"),
}


class Specialisation(Protocol):
    def resident_blocks(self, limits: Limits) -> int: ...

    def source(self, resident_blocks: int, bias: bool) -> Source: ...


def output_macros(task: Task) -> dict[str, Constant]:
    return epilogue_macros(task.dtype, task.activation, task.residual, task.bias_dtype)


def without_spills(specialisation: Specialisation, bias: bool, device: Device) -> Kernel:
    """The register estimate can be too low. Then the kernel is compiled again, for fewer resident blocks."""
    planned = specialisation.resident_blocks(device.limits)
    for resident in dict.fromkeys((planned, max(2 * planned // 3, 1), 1)):
        if not (kernel := device.kernel(specialisation.source(resident, bias))).local_bytes:
            return kernel
        if kernel.registers >= _NEARLY_ALL_REGISTERS:
            break
    raise NotSupportedError(f"it spills {kernel.local_bytes} bytes of registers")


def walking_program(
    task: Task,
    kernel: Kernel,
    shape: LaunchShape,
    partitions: int,
    sizes: Callable[[int, int], Sequence[int]],
    device: Device,
) -> Program:
    """The kernel, and the fold of its partitions' sums. `sizes` gives its run-time sizes for the widths of x and y."""

    def constants(batch: int, x_width: int, y_width: int) -> bytes:
        fields = batch, partitions, *sizes(x_width, y_width)
        return pack(f"{len(fields)}I", *fields)

    launch = kernel, shape, constants(task.batch, *task.axes[-1][:2])
    call = SequenceKernelCall(*launch, constants) if len(task.axes) == 1 else KernelCall(*launch)
    # A kernel never follows the pointer of a role that its pass lacks.
    roles = (role if role and role in task.operands else 0 for role in _ROLES[task.direction])
    sums = [operand for operand in task.operands.outputs.values() if operand.batch_axis is None]
    program = Program.of(call, *["residual"] * task.residual, *roles, PARTIALS if sums else 0, ALPHA, BETA)
    return folded(program, sums, partitions, device) if sums else program
