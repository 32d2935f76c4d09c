"""The families of algorithms. Each proposes candidates for a task, its best guess first."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain

from pycudnn._conv.families import depthwise, grouped, matmul
from pycudnn._conv.families.cudnn import errata_file, fixed, fused, graph
from pycudnn._conv.families.depthwise import AnySize
from pycudnn._conv.rewrites import large, patches, reshaped, unfused
from pycudnn._conv.task import Task
from pycudnn._engine.candidate import Candidate
from pycudnn._gpu.device import Device
from pycudnn.errors import Error, OutOfMemoryError

__all__ = ["Candidate", "propose", "stand_ins", "unlisted"]


def _propose_best_engines(task: Task, device: Device) -> Iterator[Candidate]:
    yield from reshaped.space_to_depth_if_it_pays(graph.propose, task, device)
    yield from graph.propose(task, device, with_matmul=True)


_LIBRARIES: tuple[tuple[str, reshaped.Proposer], ...] = (
    ("graph", partial(large.whole, _propose_best_engines)),
    ("grouped", partial(large.without_widening, grouped.propose)),
    ("graph", partial(large.in_parts, _propose_best_engines)),
    ("graph", partial(reshaped.in_batch_slices, graph.propose)),
    ("graph", _propose_best_engines),
    ("graph", partial(reshaped.space_to_depth, graph.propose)),
    ("matmul", partial(patches.as_pointwise, matmul.propose)),
    ("matmul", matmul.propose),
    ("fixed", partial(reshaped.in_batch_slices, fixed.propose_fixed)),
    ("fixed", fixed.propose_fixed),
    ("loop", partial(reshaped.in_batch_slices, fixed.propose_loop)),
    ("loop", fixed.propose_loop),
    ("graph", partial(reshaped.in_other_layout, graph.propose)),
)
# Only the first has kernels that make two gradients at once.
_HEURISTIC_ORDER: tuple[tuple[str, Callable[..., Iterator[Candidate]]], ...] = (
    ("depthwise", depthwise.propose_fast),
    ("grouped", grouped.propose_if_it_wins),
    ("grouped", partial(unfused.propose, partial(reshaped.in_batch_slices, grouped.propose_if_it_wins))),
    ("matmul", partial(unfused.propose, partial(patches.as_pointwise_if_it_pays, matmul.propose))),
    ("matmul", matmul.propose_fused),
    ("graph", fused.propose_first),
    *((name, partial(unfused.propose, proposer)) for name, proposer in _LIBRARIES),
    ("graph", fused.propose_rest),
    ("grouped", grouped.propose),
    ("depthwise", depthwise.propose_general),
)


def propose(
    task: Task, device: Device, family: str | None = None, any_size: AnySize = AnySize.LAST, but: str | None = None
) -> Iterator[Candidate]:
    """Candidates of one family or of all, in the heuristic order. cuDNN is not loaded until it is reached."""
    order = _HEURISTIC_ORDER[:1] if task.direction == "backward" else _HEURISTIC_ORDER
    # A faulty file is the caller's error, which below would pass for a family's refusal.
    errata_file.named_rules()
    seen: set[object] = set()
    for name, proposer in order:
        if name == but or not _is_asked(name, family, task, device):
            continue
        place = {"place": any_size} if proposer is depthwise.propose_fast else {}
        try:
            for candidate in proposer(task, device, **place):
                # A family may propose another's candidate early, in the place of one of its own.
                if candidate.name not in seen and family in (None, candidate.family):
                    seen.add(candidate.name)
                    yield candidate
        except OutOfMemoryError:
            raise
        except Error as error:
            if (name, str(error)) not in seen:
                seen.add((name, str(error)))
                yield Candidate.refused(f"{name}:none", str(error))


def stand_ins(task: Task, device: Device) -> Iterator[Candidate]:
    """Those that are ready soonest: a kernel that is loaded already, then cuBLASLt, which plans faster than cuDNN."""
    libraries = chain(_matmul_alone(task, device), propose(task, device, but="grouped"))
    candidates = chain(grouped.stand_ins(task, device), libraries)
    return (replace(each, is_stand_in=True) for each in candidates)


def _matmul_alone(task: Task, device: Device) -> Iterator[Candidate]:
    if matmul.can_stand_in(task):
        with suppress(Error):
            yield from matmul.propose(task, device, splits=[True])


def unlisted(name: str, task: Task, device: Device) -> Iterator[Candidate]:
    """What a name spells, although no family proposes it."""
    yield from depthwise.unlisted(name, task, device)
    if task.direction != "backward":
        yield from unfused.propose(partial(graph.unlisted, name), task, device)


def _is_asked(name: str, family: str | None, task: Task, device: Device) -> bool:
    if family is not None:
        return name == family
    if name == "grouped":
        return grouped.may_apply(task, device.limits)
    if name == "matmul":
        return matmul.applies(task) or patches.applies(task)
    # With one group, the loop is the fixed family again.
    return name != "loop" or task.groups > 1
