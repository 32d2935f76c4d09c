"""Lists the families of convolution algorithms in the heuristic order."""

from collections.abc import Iterator, Sequence

from pycudnn._conv.families import depthwise, grouped, matmul
from pycudnn._conv.families.cudnn import errata_file, fixed, fused, graph
from pycudnn._conv.rewrites import large, patches, reshaped, unfused
from pycudnn._conv.task import Task
from pycudnn._engine import family
from pycudnn._engine.candidate import Candidate, Tier
from pycudnn._engine.family import Family
from pycudnn._gpu.device import Device


def _best_engines(task: Task, device: Device) -> Iterator[Candidate]:
    yield from reshaped.space_to_depth_if_it_pays(graph.propose, task, device)
    yield from graph.propose(task, device, with_matmul=True)


_BEST_ENGINES = graph.FAMILY.offering(_best_engines)
_GROUPED_WHERE_IT_WINS = grouped.FAMILY.offering(grouped.propose_if_it_wins)

# These compute the convolution alone, so an epilogue follows them as a pass of its own.
_UNFUSED = (
    _BEST_ENGINES.through(large.whole),
    grouped.FAMILY.through(large.without_widening),
    _BEST_ENGINES.through(large.in_parts),
    graph.FAMILY.through(reshaped.in_batch_slices),
    _BEST_ENGINES,
    graph.FAMILY.through(reshaped.space_to_depth),
    matmul.FAMILY.through(patches.as_pointwise),
    matmul.FAMILY,
    fixed.FAMILY.through(reshaped.in_batch_slices),
    fixed.FAMILY,
    fixed.LOOP_FAMILY.through(reshaped.in_batch_slices),
    fixed.LOOP_FAMILY,
    graph.FAMILY.through(reshaped.in_other_layout),
)

ORDER: Sequence[Family[Task]] = (
    depthwise.FAMILY,
    _GROUPED_WHERE_IT_WINS,
    _GROUPED_WHERE_IT_WINS.through(reshaped.in_batch_slices).through(unfused.propose),
    matmul.FAMILY.through(patches.as_pointwise_if_it_pays).through(unfused.propose),
    matmul.FAMILY.offering(matmul.propose_fused),
    graph.FAMILY.offering(fused.propose_first),
    *(each.through(unfused.propose) for each in _UNFUSED),
    graph.FAMILY.offering(fused.propose_rest),
    grouped.FAMILY,
    depthwise.FAMILY.offering(depthwise.propose_general),
)
# These have kernels that make dx and dw together.
JOINT_ORDER: Sequence[Family[Task]] = (depthwise.FAMILY,)


def propose(
    task: Task, device: Device, pin: str | None = None, tier: Tier = Tier.BEST, may_specialize: bool = True
) -> Iterator[Candidate]:
    """Yields the candidates that a pin allows, in the heuristic order."""
    # A faulty file is the caller's error, which would otherwise pass for a family's refusal.
    errata_file.named_rules()
    order = JOINT_ORDER if task.direction == "backward" else ORDER
    if not may_specialize:
        order = [depthwise.UNSPECIALIZED if each is depthwise.FAMILY else each for each in order]
    return family.propose(order, task, device, pin, tier)
