"""Builds the forward and backward passes from the ids of packed tokens, the tiles, the states' edges, and the fold."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from struct import pack

from pycudnn._causal.programs import tiles
from pycudnn._causal.programs.task import CHANNEL, TOKEN, CausalTask
from pycudnn._core.dtypes import ITEMSIZE, accumulator
from pycudnn._core.operands import Operand, Strided
from pycudnn._core.strides import ceil_div
from pycudnn._gpu.device import Device, LaunchShape
from pycudnn._gpu.launch.elementwise import THREADS, grid_for
from pycudnn._gpu.launch.program import Argument, Program, Slot
from pycudnn._gpu.launch.reduction import PARTIALS, folded
from pycudnn._gpu.launch.routines import KernelCall
from pycudnn._gpu.source import Source

_INT_BYTES = ITEMSIZE["int32"]


def forward(task: CausalTask, device: Device) -> Program:
    return _with_ordered_bounds(task, device, lambda task: _tiles(task, device)[0] + _forward_edges(task, device))


def final_states(task: CausalTask, device: Device) -> Program:
    return _with_ordered_bounds(task, device, partial(_forward_edges, device=device))


def backward(task: CausalTask, sums: Sequence[Operand], device: Device) -> Program:
    """Builds the backward pass. `sums` are the gradients of the weight and, if there is one, the bias."""
    return _with_ordered_bounds(task, device, partial(_backward, sums=sums, device=device))


def _with_ordered_bounds(task: CausalTask, device: Device, build: Callable[[CausalTask], Program]) -> Program:
    """Builds a program that reads, in the place of cu_seqlens, a copy that is in range and in order."""
    if "cu_seqlens" not in task.forms:
        return build(task)
    count, given = task.sequences + 1, task.forms["cu_seqlens"]
    kernel = device.kernel(Source.of("causal_bounds", BOUND_T=task.c_type("cu_seqlens")))
    threads, constants = min(count, THREADS), pack("q2i", given.strides[TOKEN], count, task.x.shape[TOKEN])
    call = KernelCall(kernel, LaunchShape(1, threads, threads * _INT_BYTES), constants)
    program = build(_with_integers(task, "cu_seqlens", count)).bound(cu_seqlens="bounds")
    return (Program.of(call, "cu_seqlens", "bounds") + program).allocating(bounds=count * _INT_BYTES)


def _with_integers(task: CausalTask, name: str, count: int) -> CausalTask:
    return replace(task, forms={**task.forms, name: Strided((1, 1, count), (0, 0, 1), "int32")})


def _forward_edges(task: CausalTask, device: Device) -> Program:
    return _edges(task, ("out", "final_states_out"), 0, device)[0]


def _backward(task: CausalTask, sums: Sequence[Operand], device: Device) -> Program:
    program, partitions = _tiles(task, device)
    row_bytes = task.x.shape[CHANNEL] * task.sums_per_channel * ITEMSIZE[accumulator(task.x.dtype)]
    edges, more = _edges(task, ("dx", "dinitial_states"), Slot(PARTIALS, partitions * row_bytes), device)
    return folded(program + edges, sums, partitions + more, device)


def _tiles(task: CausalTask, device: Device) -> tuple[Program, int]:
    if "cu_seqlens" not in task.forms:
        return tiles.launch(task, tiles.tiling_of(task), device)
    length = task.x.shape[TOKEN]
    kernel, constants = device.kernel(Source.of("causal_ids")), pack("2i", task.sequences, length)
    numbering = Program.of(KernelCall(kernel, grid_for(length, device), constants), "cu_seqlens", "seq_idx")
    numbered = _with_integers(task, "seq_idx", length)
    program, partitions = tiles.launch(numbered, tiles.tiling_of(numbered), device)
    return (numbering + program).allocating(seq_idx=length * _INT_BYTES), partitions


def _edges(task: CausalTask, outputs: tuple[str, str], partials: Argument, device: Device) -> tuple[Program, int]:
    """Returns the program, and how many rows of partial sums it leaves if it is a backward pass."""
    states = [
        task.forms[name] for name in ("initial_states", "final_states_out", "dfinal_states") if name in task.forms
    ]
    if not states or 0 in states[0].shape:
        return Program(), 0
    source = Source.of(
        "causal_edges",
        **task.macros(),
        BACKWARD="dy" in task.forms,
        INITIAL="initial_states" in task.forms,
        FINAL="final_states_out" in task.forms or "dfinal_states" in task.forms,
        HAS_IDS="seq_idx" in task.forms,
        ID_T=task.c_type("seq_idx"),
        HAS_BOUNDS="cu_seqlens" in task.forms,
    )
    (_, channels, length), limits = task.x.shape, device.limits
    partitions = min(ceil_div(limits.multiprocessors * limits.threads_per_multiprocessor, channels), task.sequences)
    names = "x", "weight", "bias", "seq_idx", "cu_seqlens", "initial_states", "dy", "dfinal_states", *outputs
    constants = task.strides(*names) + pack("5i", channels, length, task.sequences, partitions, states[0].shape[TOKEN])
    call = KernelCall(device.kernel(source), LaunchShape(ceil_div(channels * partitions, THREADS), THREADS), constants)
    return Program.of(call, *task.slots(*names), partials), partitions
