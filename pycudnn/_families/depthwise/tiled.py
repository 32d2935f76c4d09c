"""Launches depthwise_tiled.cu."""

from collections.abc import Sequence
from dataclasses import replace
from struct import pack

from pycudnn._families import rewrites
from pycudnn._families.depthwise import cost
from pycudnn._families.depthwise.axis import is_anchored
from pycudnn._families.depthwise.tiling import Tiling
from pycudnn._runtime.device import Device, Kernel, LaunchShape
from pycudnn._steps.executable import Executable, Program
from pycudnn._steps.reduction import channel_sum, fold
from pycudnn._task import Task
from pycudnn.errors import NotSupportedError

# The operands that the kernel calls window, given, weights, bias and output.
_ROLES = {
    "forward": ("x", None, "w", "bias", "y"),
    "backward_data": ("dy", None, "w", "bias", "dx"),
    "backward_filter": ("x", "dy", None, None, None),
    "backward": ("dy", "x", "w", None, "dx"),
}


def build(task: Task, tiling: Tiling, device: Device, partitions: int | None = None) -> Executable:
    """`partitions` overrides the rule that sizes the grid, for tuning that rule."""
    if task.direction == "backward" and task.bias and not all(map(is_anchored, task.axes)):
        program = Program(len(task.operands))
        *fused, db = range(len(task.operands))
        program.add(build(replace(task, bias=False), tiling, device, partitions), *fused, scaled=True)
        program.add(channel_sum(task.y, task.tensor("db"), task.alignment, device), 0, db, scaled=True)
        return program.finish()
    inner = replace(task, w_channels_last=False)
    return rewrites.through_copies(_launch(inner, tiling, device, partitions), task, inner, device)


def compiled(tiling: Tiling, bias: bool, device: Device) -> Kernel:
    """The register estimate can be too low. Then the kernel is compiled again, for fewer resident blocks."""
    planned = tiling.resident_blocks(device.limits)
    for resident in dict.fromkeys((planned, max(2 * planned // 3, 1), 1)):
        if not (kernel := device.kernel(tiling.source(resident, bias))).local_bytes:
            return kernel
    raise NotSupportedError(f"it spills {kernel.local_bytes} bytes of registers")


def usual_partitions(task: Task, tiling: Tiling, kernel: Kernel, device: Device) -> int:
    resident = device.limits.resident_blocks(tiling.threads, kernel.registers, tiling.shared_bytes)
    return cost.best_grid(tiling, task, device.limits, max(resident, 1))[1]


def _launch(task: Task, tiling: Tiling, device: Device, partitions: int | None) -> Executable:
    kernel = compiled(tiling, task.bias, device)
    partitions = partitions or usual_partitions(task, tiling, kernel, device)
    shape = LaunchShape(partitions * tiling.group_blocks, tiling.threads, tiling.shared_bytes)
    widths = task.axes[-1][:2] if tiling.thread.in_x else task.axes[-1][1::-1]
    launch = kernel.launcher(shape, "6P2d", pack("4i", task.batch, partitions, *widths))
    # The kernel never follows the pointer of a role that its pass lacks, so any operand will do there.
    operands, roles = task.operands, _ROLES[task.direction]
    window, given, weights, bias, output = (operands.index(role) if role in operands else 0 for role in roles)

    def run(at: Sequence[int], workspace: int, stream: int, alpha: float, beta: float) -> None:
        launch(stream, (at[window], at[given], at[weights], at[bias], at[output], workspace, alpha, beta))

    if not tiling.thread.reduces:
        return Executable(run)

    dw_at = operands.index("dw")
    finish = fold([task.tensor(operand) for operand in operands[dw_at:]], partitions, device)

    def run_and_fold(pointers: Sequence[int], workspace: int, stream: int, alpha: float, beta: float) -> None:
        run(pointers, workspace, stream, alpha, beta)
        finish.launch(stream, (workspace, pointers[dw_at], pointers[-1], alpha, beta))

    return Executable(run_and_fold, finish.partial_bytes)
