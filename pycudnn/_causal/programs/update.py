"""Launches causal_update.cu."""

from struct import pack

from pycudnn._causal.programs.task import TOKEN, CausalTask
from pycudnn._core.strides import ceil_div
from pycudnn._gpu.device import Device, LaunchShape
from pycudnn._gpu.launch.elementwise import THREADS
from pycudnn._gpu.launch.program import Program
from pycudnn._gpu.launch.routines import KernelCall
from pycudnn._gpu.source import Source

_ROWS = 4
_MOST_COLUMNS_IN_REGISTERS = 16


def update(task: CausalTask, device: Device) -> Program:
    (batch, channels, length), (slots, _, columns) = task.x.shape, task.forms["conv_state"].shape
    if not batch * length:
        return Program()
    is_ring = "cache_seqlens" in task.forms and columns > 0
    held = 0 if is_ring or columns > _MOST_COLUMNS_IN_REGISTERS else columns
    source = Source.of(
        "causal_update",
        **task.macros(),
        STATE_T=task.c_type("conv_state"),
        ROWS=_ROWS,
        RING=is_ring,
        CURSOR_T=task.c_type("cache_seqlens"),
        HAS_SLOTS="conv_state_indices" in task.forms,
        SLOT_T=task.c_type("conv_state_indices"),
        COLUMNS=held,
        RUN=task.run("conv_state", TOKEN, held) if held else 1,
    )
    names = "x", "weight", "bias", "cache_seqlens", "conv_state_indices", "conv_state", "out"
    shape = LaunchShape(ceil_div(channels, THREADS) * ceil_div(batch, _ROWS), THREADS)
    constants = task.strides(*names) + pack("5i", batch, channels, length, slots, columns)
    return Program.of(KernelCall(device.kernel(source), shape, constants), *task.slots(*names))
