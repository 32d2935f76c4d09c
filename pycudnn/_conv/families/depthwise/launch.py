"""Builds what the depthwise kernels share: their arguments, and the fold behind them."""

from collections.abc import Callable, Sequence
from functools import partial
from struct import pack
from typing import NamedTuple

from pycudnn._conv.task import Task
from pycudnn._core.slices import Slice
from pycudnn._gpu.device import Device, Kernel, LaunchShape
from pycudnn._gpu.launch.program import ALPHA, BETA, Program
from pycudnn._gpu.launch.reduction import PARTIALS, folded
from pycudnn._gpu.launch.routines import KernelCall, SequenceKernelCall

# The operands that the kernels call window, given, weights, bias and output.
_ROLES = {
    "forward": ("x", None, "w", "bias", "y"),
    "backward_data": ("dy", None, "w", "bias", "dx"),
    "backward_filter": ("x", "dy", None, None, None),
    "backward": ("dy", "x", "w", None, "dx"),
}


class SliceKernel(NamedTuple):
    """Describes what changes in a launch when its inputs are slices."""

    kernel: Kernel
    shared_bytes: int
    more_constants: bytes = b""


def program_of(
    task: Task,
    kernel: Kernel,
    shape: LaunchShape,
    partitions: int,
    sizes: Callable[[int, int], Sequence[int]],
    device: Device,
    slice_kernel: Callable[[Slice | None, Slice | None], SliceKernel] | None,
) -> Program:
    """Returns the kernel, and the fold of its partitions' sums.

    `sizes` takes the widths of x and y, and gives the kernel's run-time sizes, which begin with those two.
    `slice_kernel` takes the window and the given tensor.
    """

    def constants(batch: int, x_width: int, y_width: int) -> bytes:
        fields = batch, partitions, *sizes(x_width, y_width)
        return pack(f"{len(fields)}I", *fields)

    def for_slices(slices: Sequence[Slice | None]) -> KernelCall:
        assert slice_kernel is not None
        # The residual comes first, and takes the place of the given tensor.
        window, given = (slices[1], slices[0]) if task.residual else slices[:2]
        sliced = slice_kernel(window, given)
        # The same grid adds in the same order.
        return KernelCall(sliced.kernel, shape._replace(shared_bytes=sliced.shared_bytes), own + sliced.more_constants)

    own = constants(task.batch, *task.axes[-1][:2])
    of_sequences = partial(SequenceKernelCall, constants_for=constants, piece_for=lambda *widths: sizes(*widths)[2:])
    kind = of_sequences if len(task.axes) == 1 else KernelCall
    call = kind(kernel, shape, own, for_slices=for_slices if slice_kernel else None)
    # A kernel never follows the pointer of a role that its pass lacks.
    roles = (role if role and role in task.operands else 0 for role in _ROLES[task.direction])
    sums = [operand for operand in task.operands.outputs.values() if operand.batch_axis is None]
    program = Program.of(call, *["residual"] * task.residual, *roles, PARTIALS if sums else 0, ALPHA, BETA)
    return folded(program, sums, partitions, device) if sums else program
