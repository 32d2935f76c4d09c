"""The families of algorithms. Each proposes candidates for a task, its best guess first."""

from collections.abc import Iterator
from functools import partial

from pycudnn._families import depthwise, fixed, graph, reshaped
from pycudnn._families.candidate import Candidate
from pycudnn._families.graph import unlisted
from pycudnn._runtime.device import Device
from pycudnn._task import Task
from pycudnn.errors import Error, OutOfMemoryError

__all__ = ["Candidate", "propose", "unlisted"]

# Only the first has kernels that make two gradients at once.
_HEURISTIC_ORDER: tuple[tuple[str, reshaped.Proposer], ...] = (
    ("depthwise", depthwise.propose_specialised),
    ("graph", partial(reshaped.in_batch_slices, graph.propose)),
    ("graph", partial(reshaped.space_to_depth, graph.propose)),
    ("graph", graph.propose),
    ("fixed", partial(reshaped.in_batch_slices, fixed.propose_fixed)),
    ("fixed", fixed.propose_fixed),
    ("loop", partial(reshaped.in_batch_slices, fixed.propose_loop)),
    ("loop", fixed.propose_loop),
    ("graph", partial(reshaped.in_other_layout, graph.propose)),
    ("depthwise", depthwise.propose_general),
)


def propose(task: Task, device: Device, family: str | None = None) -> Iterator[Candidate]:
    """Candidates of one family or of all, in the heuristic order. cuDNN is not loaded until it is reached."""
    order = _HEURISTIC_ORDER[:1] if task.direction == "backward" else _HEURISTIC_ORDER
    refusals: set[tuple[str, str]] = set()
    for name, proposer in order:
        # With one group, the loop is the fixed family again.
        if family != name and (family is not None or (name == "loop" and task.groups == 1)):
            continue
        try:
            yield from proposer(task, device)
        except OutOfMemoryError:
            raise
        except Error as error:
            if (name, str(error)) not in refusals:
                refusals.add((name, str(error)))
                yield Candidate.refused(f"{name}:none", str(error))
