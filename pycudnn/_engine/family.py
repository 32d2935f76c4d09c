"""A `Family` is one kind of algorithm. An operation lists its families in the heuristic order."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Generic, Self, TypeVar

from pycudnn._engine.candidate import Candidate, Tier
from pycudnn._gpu.device import Device, Limits
from pycudnn.errors import Error, OutOfMemoryError
from pycudnn.options import FAMILY_NAMES

# An operation gives its families the problem in a form of its own choosing.
Task = TypeVar("Task")
# A proposer yields candidates, its best guess first. It may raise an `Error` that says why it has none.
Proposer = Callable[[Task, Device], Iterable[Candidate]]

# Each family enters itself here when it is made.
FAMILIES: dict[str, "Family[Any]"] = {}


def _nothing(*_: Any) -> Iterable[Candidate]:
    return ()


@dataclass(frozen=True)
class Family(Generic[Task]):
    # The names of its candidates begin with this and a colon.
    name: str
    candidates: Proposer[Task]
    # Raise it when the family's stored winners are no longer among the fastest, or their names change meaning.
    # A library's family has none, since a store's key has the library's own version.
    version: int | None = None
    # This says whether a search without a pin asks the family at all.
    applies: Callable[[Task, Limits], bool] = lambda *_: True
    # This rebuilds a candidate from its name, where `candidates` no longer or never yields it.
    rebuild: Callable[[str, Task, Device], Iterable[Candidate]] = _nothing
    # These propose for the two tiers of fallbacks.
    generic: Proposer[Task] = _nothing
    baseline: Proposer[Task] = _nothing
    # A timed search multiplies the family's times by this before it compares them.
    handicap: float = 1.0

    def __post_init__(self) -> None:
        FAMILIES.setdefault(self.name, self)
        FAMILY_NAMES.add(self.name)

    @property
    def is_library(self) -> bool:
        return self.version is None

    def offering(self, candidates: Proposer[Task]) -> Self:
        """Returns the family with only some of its candidates, so that it can take several places in an order."""
        return replace(self, candidates=candidates)

    def through(self, rewrite: Callable[[Proposer[Task], Task, Device], Iterable[Candidate]]) -> Self:
        """Returns the family with candidates that compute a rewritten task."""
        return self.offering(partial(rewrite, self.candidates))


def propose(
    order: Sequence[Family[Task]], task: Task, device: Device, pin: str | None = None, tier: Tier = Tier.BEST
) -> Iterator[Candidate]:
    """Yields the candidates that a pin allows. No family is asked before it is reached, so none loads its library."""
    pinned, _, details = (pin or "").partition(":")
    for candidate in _listed(_proposers(order, tier), task, device, pinned):
        if not details or candidate.name in (pin, f"{pinned}:none"):
            yield candidate
        if candidate.name == pin:
            return
    if pin and details and (family := next((each for each in order if each.name == pinned), None)):
        yield from family.rebuild(pin, task, device)


def _proposers(order: Sequence[Family[Task]], tier: Tier) -> Iterator[tuple[Family[Task], Proposer[Task]]]:
    """Yields the proposers of a tier. The libraries come after its fallbacks, since they have nothing to compile."""
    if tier is not Tier.BEST:
        for family in {each.name: each for each in order}.values():
            yield family, family.generic if tier is Tier.GENERIC else family.baseline
    yield from ((each, each.candidates) for each in order if tier is Tier.BEST or each.is_library)


def _listed(
    proposers: Iterable[tuple[Family[Task], Proposer[Task]]], task: Task, device: Device, pinned: str
) -> Iterator[Candidate]:
    seen: set[object] = set()
    for family, proposer in proposers:
        if proposer is _nothing or not (family.name == pinned if pinned else family.applies(task, device.limits)):
            continue
        try:
            for candidate in proposer(task, device):
                # A family may propose another's candidate early, in the place of one of its own.
                if candidate.name not in seen and pinned in ("", candidate.family):
                    seen.add(candidate.name)
                    yield candidate
        except OutOfMemoryError:
            raise
        except Error as error:
            if (family.name, str(error)) not in seen:
                seen.add((family.name, str(error)))
                yield Candidate.refused(f"{family.name}:none", str(error))
