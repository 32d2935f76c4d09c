"""The `depthwise` family has our own kernels for groups with a single channel on one side.

Its variants, from the fastest to the one that is ready soonest:

- A *specialised* kernel, tiled or banded, has the channels and the image size compiled in.
- The tiled kernel for *any size* takes them at run time, so one serves every layer with the same filter.
- The *general* kernel takes the filter at run time too. It also serves where no tiling fits.

The first two can be *fused*: given a task with direction="backward", they make dx and dw from one reading of dy.
A specialised kernel also has a *sliced* variant, which binding puts in to read a crop in place; see slices.py.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, islice

from pycudnn._conv.families.depthwise import any_size, banded, choice, cost, general, space, tiled
from pycudnn._conv.families.depthwise.banding import Banding
from pycudnn._conv.families.depthwise.tiling import Tiling
from pycudnn._conv.task import Task
from pycudnn._engine.candidate import Candidate
from pycudnn._engine.family import Family
from pycudnn._gpu.device import Device, Limits
from pycudnn.errors import NotSupportedError

ANY_SIZE = "depthwise:any_size"

_Variant = Tiling | Banding


def propose(task: Task, device: Device) -> Iterator[Candidate]:
    _require_depthwise(task)
    yield from _specialised(task, device)
    # Two specialised passes beat a fused kernel that is not specialised.
    if task.direction != "backward":
        yield from _for_any_size(task, device)


def can_specialize(task: Task) -> bool:
    return task.is_depthwise and space.can_be_tiled(task)


def _unspecialized(task: Task, device: Device) -> Iterator[Candidate]:
    _require_depthwise(task)
    return _for_any_size(task, device)


def _for_any_size(task: Task, device: Device) -> Iterator[Candidate]:
    if task.is_depthwise and (tiling := any_size.tiling_for(task, device.limits)):
        yield Candidate(ANY_SIZE, partial(tiled.build, task, tiling, device), is_own_kernel=True)


def _baseline(task: Task, device: Device) -> Iterator[Candidate]:
    """Yields the general kernel. cuDNN is no use here, since its depthwise engines can take seconds for each size."""
    if task.is_depthwise and task.direction != "backward":
        yield from propose_general(task, device)


def _specialised(task: Task, device: Device) -> Iterator[Candidate]:
    """Yields the tiled and the banded kernels, and first the kind that is predicted to be faster."""
    limits = device.limits
    if task.direction == "backward" and _two_passes_win(task, limits):
        return
    tilings, bandings = choice.ranked_tilings(task, limits), banded.ranked_bandings(task, limits)
    variants: Iterable[_Variant] = (*bandings, *tilings) if _bands_win(task, limits) else (*tilings, *bandings)
    yield from (_candidate(each, task, device) for each in variants)


def _rebuild(name: str, task: Task, device: Device) -> Iterator[Candidate]:
    """Yields the specialised kernel of that name, wherever it ranks. So a pin outlives a change of the cost models."""
    if task.is_depthwise:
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
    """Returns whether two passes on the tensor cores beat the fused kernel, although they read dy again."""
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


FAMILY = Family("depthwise", propose, version=1, rebuild=_rebuild, generic=_for_any_size, baseline=_baseline)
# This takes its place under specialize="never".
UNSPECIALIZED = FAMILY.offering(_unspecialized)
