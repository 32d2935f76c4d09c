"""Lays out and launches causal_tiles.cu."""

import math
from struct import pack
from typing import NamedTuple

from pycudnn._causal.programs.task import BATCH, CHANNEL, TOKEN, CausalTask
from pycudnn._core.dtypes import ITEMSIZE, accumulator
from pycudnn._core.operands import MAX_ALIGNMENT, Strided
from pycudnn._core.strides import ceil_div, is_channels_last, power_of_two_below
from pycudnn._gpu.device import WARP, Device, LaunchShape
from pycudnn._gpu.launch.program import Program
from pycudnn._gpu.launch.reduction import PARTIALS
from pycudnn._gpu.launch.routines import KernelCall
from pycudnn._gpu.source import Source

_THREADS = 128
# A backward pass takes at most so many waves of blocks, since each leaves partial sums to be folded.
_MOST_WAVES = 8
_USUAL_WIDTH = 4


class Tiling(NamedTuple):
    """Describes what a thread takes."""

    lanes: int
    strip: int
    # A thread takes at least so many tiles if that still fills the GPU. They share one loading of the weights.
    tiles: int
    # Whether its neighbours have the next channels, or the next tokens.
    across_channels: bool
    # At least so many blocks must fit a multiprocessor, which bounds a thread's registers.
    resident_blocks: int = 1


# The key says whether it is the backward pass. On Hopper these were the fastest for 16-bit data and the usual width.
_ACROSS_CHANNELS = {False: Tiling(4, 16, 1, True, 4), True: Tiling(2, 16, 8, True, 4)}
_ALONG_TOKENS = {False: Tiling(1, 8, 3, False, 16), True: Tiling(1, 16, 8, False)}


def tiling_of(task: CausalTask) -> Tiling:
    is_backward = "dy" in task.forms
    streamed = [task.forms[name] for name in ("x", "dy") if name in task.forms]
    # Wider elements and filters need more registers.
    crowding = ITEMSIZE[task.x.dtype] // 2 * ceil_div(task.width, _USUAL_WIDTH)
    # Tokens that lie side by side fill whole sectors even if each thread reads another channel. Channels do not.
    if task.x.shape[TOKEN] > 1 and not any(is_channels_last(form.shape, form.strides) for form in streamed):
        tiling = _ALONG_TOKENS[is_backward]
        # Where tokens are loaded singly, neighbouring threads must stay close.
        if _runs(task, "x", 1, tiling.strip) == (1, 1):
            return tiling._replace(strip=4, tiles=8, resident_blocks=1)
        return tiling if crowding == 1 and "seq_idx" not in task.forms else tiling._replace(resident_blocks=1)
    tiling = _ACROSS_CHANNELS[is_backward]
    lanes = math.gcd(power_of_two_below(max(tiling.lanes // crowding, 1)), task.x.shape[CHANNEL])
    return tiling._replace(lanes=lanes, resident_blocks=tiling.resident_blocks if crowding <= 2 else 1)


def launch(task: CausalTask, tiling: Tiling, device: Device) -> tuple[Program, int]:
    """Returns the program, and how many rows of partial sums it leaves if it is a backward pass."""
    is_backward = "dy" in task.forms
    out, ids = "dx" if is_backward else "out", "seq_idx"
    skips_heads = is_backward and "initial_states" in task.forms
    accesses = {"X_ACCESS": "x", "DY_ACCESS": "dy" if is_backward else "x", "OUT_ACCESS": out}
    source = Source.of(
        "causal_tiles",
        **task.macros(),
        BACKWARD=is_backward,
        LANES=tiling.lanes,
        STRIP=tiling.strip,
        THREADS=_THREADS,
        RESIDENT_BLOCKS=min(tiling.resident_blocks, device.limits.threads_per_multiprocessor // _THREADS),
        CHANNELS_FIRST_IN_BLOCK=tiling.across_channels,
        PACKED=ids in task.forms,
        ID_T=task.c_type(ids),
        SKIPS_ROW_HEADS=skips_heads and "cu_seqlens" not in task.forms,
        SKIPS_SEQUENCE_HEADS=skips_heads and "cu_seqlens" in task.forms,
        ID_ACCESS=(1, 1, *(_fixed_strides(task.forms[ids]) if ids in task.forms else (0, 0))),
        **{
            macro: (*_runs(task, name, tiling.lanes, tiling.strip), *_fixed_strides(task.forms[name]))
            for macro, name in accesses.items()
        },
    )
    kernel = device.kernel(source)

    channels, length = task.x.shape[1:]
    per_row = min(task.dilation * ceil_div(length, task.dilation * tiling.strip), length)
    tiles, groups = task.x.shape[BATCH] * per_row, channels // tiling.lanes
    width = _block_width(groups, tiles, tiling)
    columns, depth = ceil_div(groups, width), _THREADS // width
    sums = depth * (width * tiling.lanes * task.sums_per_channel | 1)
    shared_bytes = sums * ITEMSIZE[accumulator(task.x.dtype)] if is_backward else 0

    # Whole waves of blocks, since all take equally long.
    limits, steps = device.limits, ceil_div(tiles, depth)
    wave = limits.multiprocessors * max(limits.resident_blocks(_THREADS, kernel.registers, shared_bytes), 1)
    waves = max(steps * columns // (wave * tiling.tiles), 1)
    if is_backward:
        waves = min(waves, _MOST_WAVES)
    partitions = max(min(waves * wave // columns, steps), 1)

    names = "x", "weight", "bias", ids, "dy", out
    constants = task.strides(*names) + pack("6i", channels, length, max(per_row, 1), tiles, partitions, width)
    call = KernelCall(kernel, LaunchShape(columns * partitions, _THREADS, shared_bytes), constants)
    return Program.of(call, *task.slots(*names), PARTIALS if is_backward else 0), partitions


def _block_width(groups: int, tiles: int, tiling: Tiling) -> int:
    """Returns how many of a block's threads take different channels."""

    def enough_for(count: int) -> int:
        return power_of_two_below(max(2 * count - 1, 1))

    fewest = max(_THREADS // enough_for(tiles), 1)
    return max(min(enough_for(groups), WARP), fewest) if tiling.across_channels else fewest


def _fixed_strides(form: Strided) -> tuple[int, int]:
    """Returns the strides of the channels and the tokens, with -1 for one that may change with the batch or length."""
    batch, channel, token = form.strides
    is_pitch = channel == 1 and token > 0 and (batch == 0 or batch > token)
    return channel if channel in (0, 1) else -1, token if is_pitch or token in (0, 1) else -1


def _runs(task: CausalTask, name: str, lanes: int, strip: int) -> tuple[int, int]:
    """Returns the channels and the tokens in one access.

    Tokens go singly or by whole vectors, so that few kernels serve.
    """
    vector = min(MAX_ALIGNMENT // ITEMSIZE[task.x.dtype], strip)
    if task.dilation == 1 and task.run(name, TOKEN, vector) == vector:
        return 1, vector
    return task.run(name, CHANNEL, lanes), 1
