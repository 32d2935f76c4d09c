"""Chooses among the bandings of a task, and launches depthwise_banded.cu."""

from collections.abc import Iterable
from functools import partial

from pycudnn._conv.families.compiling import without_spills
from pycudnn._conv.families.depthwise import banded_cost, slices
from pycudnn._conv.families.depthwise.banded_space import bandings, can_be_banded
from pycudnn._conv.families.depthwise.banding import Banding
from pycudnn._conv.families.depthwise.launch import program_of
from pycudnn._conv.families.depthwise.space import size_class
from pycudnn._conv.families.rankings import cached_on_disk
from pycudnn._conv.task import Task
from pycudnn._core.cache import Cache
from pycudnn._gpu.device import Device, Kernel, LaunchShape, Limits
from pycudnn._gpu.launch.program import Program

_RANKED = 4

_rankings = Cache[tuple[Banding, ...]](1024, "bandings")


def ranked_bandings(task: Task, limits: Limits) -> tuple[Banding, ...]:
    """Returns the best few bandings, or none if the banded kernel cannot take the task."""
    if not can_be_banded(task, limits):
        return ()
    typical = size_class(task)

    def rank() -> list[Banding]:
        return sorted(bandings(typical, limits), key=lambda each: predicted_cycles(each, typical, limits))[:_RANKED]

    key = "bandings", typical, limits
    return _rankings.get_or_build(
        key, lambda: cached_on_disk(key, rank, lambda parameters: Banding(typical, *parameters))
    )


def all_bandings(task: Task, limits: Limits) -> Iterable[Banding]:
    return bandings(size_class(task), limits) if can_be_banded(task, limits) else ()


def predicted_cycles(banding: Banding, task: Task, limits: Limits) -> float:
    return banded_cost.best_grid(banding, task, limits, banding.resident_blocks(limits))[0]


def build(task: Task, banding: Banding, device: Device, partitions: int | None = None) -> Program:
    """Builds the program. `partitions` overrides the rule that sizes the grid, for tuning that rule."""
    kernel = without_spills(banding, task.bias, device)
    partitions = partitions or usual_partitions(task, banding, kernel, device)
    shape = LaunchShape(partitions * banding.channel_blocks, banding.threads, banding.shared_bytes)
    slice_kernel = partial(slices.banded, banding, task.bias, device)
    return program_of(task, kernel, shape, partitions, lambda *_: (), device, slice_kernel)


def usual_partitions(task: Task, banding: Banding, kernel: Kernel, device: Device) -> int:
    resident = device.limits.resident_blocks(banding.threads, kernel.registers, banding.shared_bytes)
    return banded_cost.best_grid(banding, task, device.limits, max(resident, 1))[1]
