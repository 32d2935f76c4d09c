"""The `depthwise` family: our own kernels, for groups with a single channel on one side."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from enum import Enum, auto
from functools import partial
from itertools import chain, islice

from pycudnn._conv.families import rankings
from pycudnn._conv.families.depthwise import any_size, banded, choice, cost, general, space, tiled
from pycudnn._conv.families.depthwise.banding import Banding
from pycudnn._conv.families.depthwise.tiling import Tiling
from pycudnn._conv.task import Task
from pycudnn._engine.candidate import Candidate
from pycudnn._gpu.device import Device, Limits
from pycudnn.errors import NotSupportedError

ANY_SIZE = "depthwise:any_size"

_Variant = Tiling | Banding


class AnySize(Enum):
    """Where the kernel for any size stands among the specialised ones."""

    LAST = auto()
    FIRST = auto()
    ALONE = auto()


def propose_fast(task: Task, device: Device, place: AnySize) -> Iterator[Candidate]:
    _require_depthwise(task)
    if place is not AnySize.LAST:
        yield from _for_any_size(task, device)
    # Two passes can stand in for a fused kernel, and beat one that is not specialised.
    is_fused = task.direction == "backward"
    if place is AnySize.LAST or (place is AnySize.FIRST and not is_fused):
        yield from _specialised(task, device)
    if place is AnySize.LAST and not is_fused:
        yield from _for_any_size(task, device)


def specialization(task: Task) -> tuple[str, Task] | None:
    """What the specialised kernels of a task depend on. None if it has none."""
    return (rankings.fingerprint(), space.size_class(task)) if task.is_depthwise and space.can_be_tiled(task) else None


def _for_any_size(task: Task, device: Device) -> Iterator[Candidate]:
    if tiling := any_size.tiling_for(task, device.limits):
        yield Candidate(ANY_SIZE, partial(tiled.build, task, tiling, device), is_own_kernel=True, is_stand_in=True)


def _specialised(task: Task, device: Device) -> Iterator[Candidate]:
    """The tiled and the banded kernel, the one that is predicted to be faster first."""
    limits = device.limits
    if task.direction == "backward" and _two_passes_win(task, limits):
        return
    tilings, bandings = choice.ranked_tilings(task, limits), banded.ranked_bandings(task, limits)
    variants: Iterable[_Variant] = (*bandings, *tilings) if _bands_win(task, limits) else (*tilings, *bandings)
    yield from (_candidate(each, task, device) for each in variants)


def unlisted(name: str, task: Task, device: Device) -> Iterator[Candidate]:
    """The specialised kernel of that name, wherever it ranks. So a pin outlives a change of the cost models."""
    if task.is_depthwise and name.startswith("depthwise:"):
        limits = device.limits
        variants = chain[_Variant](banded.all_bandings(task, limits), choice.all_tilings(task, limits))
        named = (each for each in variants if f"depthwise:{each.name}" == name)
        yield from (_candidate(each, task, device) for each in islice(named, 1))


def _candidate(variant: _Variant, task: Task, device: Device) -> Candidate:
    name = f"depthwise:{variant.name}"
    if isinstance(variant, Banding):
        return Candidate(name, partial(banded.build, task, variant, device), banded=True, is_own_kernel=True)
    return Candidate(name, partial(tiled.build, task, variant, device), is_own_kernel=True)


def _bands_win(task: Task, limits: Limits) -> bool:
    return (cycles := _banded_cycles(task, limits)) < math.inf and cycles < _tiled_cycles(task, limits)


def _two_passes_win(task: Task, limits: Limits) -> bool:
    """With the tensor cores they can beat the fused kernel, although they read dy again."""
    passes = [replace(task, direction=each, bias=False) for each in ("backward_data", "backward_filter")]
    if not _bands_win(passes[0], limits):
        return False
    gradients = sum(min(_banded_cycles(each, limits), _tiled_cycles(each, limits)) for each in passes)
    bias_gradient = cost.reading_cycles(space.size_class(task).y.nbytes, limits) if task.bias else 0
    return gradients + bias_gradient < _tiled_cycles(task, limits)


def _banded_cycles(task: Task, limits: Limits) -> float:
    ranked = banded.ranked_bandings(task, limits)
    return banded.predicted_cycles(ranked[0], space.size_class(task), limits) if ranked else math.inf


def _tiled_cycles(task: Task, limits: Limits) -> float:
    ranked = choice.ranked_tilings(task, limits)
    return choice.predicted_cycles(ranked[0], space.size_class(task), limits) if ranked else math.inf


def propose_general(task: Task, device: Device) -> Iterator[Candidate]:
    _require_depthwise(task)
    yield Candidate("depthwise:general", partial(general.build, task, device), is_own_kernel=True)


def _require_depthwise(task: Task) -> None:
    if not task.is_depthwise:
        raise NotSupportedError(f"groups={task.groups} is not one group per input or output channel")
