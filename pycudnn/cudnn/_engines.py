"""Gets an `Engine` in one of two ways: from cuDNN's heuristics, or by its number."""

from collections.abc import Iterable, Iterator
from functools import cache
from typing import NamedTuple

from pycudnn.cudnn import raw
from pycudnn.cudnn._backend import Descriptor
from pycudnn.cudnn._handle import Handle
from pycudnn.cudnn._target import Target, alone_with
from pycudnn.cudnn._tensor import Scalar, Tensor

# cuDNN works on each result that is fetched, and can only give them from the first on. Most callers take that one.
_RESULTS_FETCHED = (1, 4, None)
# It does not say beforehand how many knobs an engine has. Few have more than the first of these.
_KNOBS_FETCHED = (8, 32)


class DescribedGraph(NamedTuple):
    descriptor: Descriptor
    target: Target
    # Those that need an address. cuDNN knows them as 1, 2 and so on, and the scalars by the numbers that follow.
    tensors: tuple[Tensor, ...]
    scalars: tuple[Scalar, ...]


class Engine:
    """An engine is one of cuDNN's ways to run a graph, with its knobs set. A `Graph` makes them."""

    def __init__(self, graph: DescribedGraph, config: Descriptor) -> None:
        self._graph, self._config = graph, config
        with alone_with(graph.target):
            (self._engine,) = config.get_objects(
                raw.CUDNN_ATTR_ENGINECFG_ENGINE, raw.CUDNN_BACKEND_ENGINE_DESCRIPTOR, 1
            )
        self._index = self._engine.get_one(raw.CUDNN_ATTR_ENGINE_GLOBAL_INDEX)
        # They stay numbers, since the heuristics also set knobs that the headers deprecate.
        self._knobs = sorted(
            (
                choice.get_one(raw.CUDNN_ATTR_KNOB_CHOICE_KNOB_TYPE, raw.CUDNN_TYPE_KNOB_TYPE),
                choice.get_one(raw.CUDNN_ATTR_KNOB_CHOICE_KNOB_VALUE),
            )
            for choice in _knobs_of(
                config, raw.CUDNN_ATTR_ENGINECFG_KNOB_CHOICES, raw.CUDNN_BACKEND_KNOB_CHOICE_DESCRIPTOR
            )
        )
        numerical = self._engine.get(raw.CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, raw.CUDNN_TYPE_NUMERICAL_NOTE)
        behavior = self._engine.get(raw.CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE, raw.CUDNN_TYPE_BEHAVIOR_NOTE)
        self._notes = frozenset(
            [_note("Numerical", each) for each in numerical] + [_note("Behavior", each) for each in behavior]
        )

    @property
    def index(self) -> int:
        """Returns its number, which holds for graphs of this kind in this version of cuDNN."""
        return self._index

    @property
    def knobs(self) -> dict[int, int]:
        """Returns the value of each knob that is set, by its number in cudnnBackendKnobType_t, in ascending order."""
        return dict(self._knobs)

    @property
    def knob_ranges(self) -> dict[int, range]:
        """Returns the values that each knob takes. Not every combination of them works."""
        self._graph.target._require_open("the engine's handle")
        ranges = {}
        for knob in _knobs_of(self._engine, raw.CUDNN_ATTR_ENGINE_KNOB_INFO, raw.CUDNN_BACKEND_KNOB_INFO_DESCRIPTOR):
            least, most = map(
                knob.get_one, (raw.CUDNN_ATTR_KNOB_INFO_MINIMUM_VALUE, raw.CUDNN_ATTR_KNOB_INFO_MAXIMUM_VALUE)
            )
            kind = knob.get_one(raw.CUDNN_ATTR_KNOB_INFO_TYPE, raw.CUDNN_TYPE_KNOB_TYPE)
            ranges[kind] = range(least, most + 1, knob.get_one(raw.CUDNN_ATTR_KNOB_INFO_STRIDE))
        return ranges

    @property
    def notes(self) -> frozenset[str]:
        """Returns what cuDNN says of it, such as "tensor_core", "nondeterministic" or "runtime_compilation"."""
        return self._notes

    def __repr__(self) -> str:
        return f"<Engine {self.index}, knobs={self.knobs}, notes={sorted(self.notes)}>"


@cache
def _note(kind: str, number: int) -> str:
    """Returns the name of a note. One that is newer than our headers is named by its number."""
    names = {each.value: each.name.partition("_NOTE_")[2] for each in getattr(raw, f"cudnnBackend{kind}Note_t")}
    name = names.get(number, "TYPE_COUNT")
    return (f"{kind}_note_{number}" if name == "TYPE_COUNT" else name).lower()


def _knobs_of(owner: Descriptor, attribute: int, kind: int) -> list[Descriptor]:
    for most in _KNOBS_FETCHED:
        if len(knobs := owner.get_objects(attribute, kind, most)) < most:
            break
    return knobs


def listed_engines(graph: DescribedGraph, mode: int) -> Iterator[Engine]:
    """Yields the engines in cuDNN's order, and fetches each when it is reached. Some come twice."""
    heuristic = Descriptor(raw.CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR)
    heuristic.set_object(raw.CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, graph.descriptor)
    heuristic.set(raw.CUDNN_ATTR_ENGINEHEUR_MODE, raw.CUDNN_TYPE_HEUR_MODE, mode)
    if not isinstance(graph.target, Handle):
        heuristic.set_object(raw.CUDNN_ATTR_ENGINEHEUR_DEVICEPROP, graph.target)
    with alone_with(graph.target):
        heuristic.finalize()
    given = 0
    for most in _RESULTS_FETCHED:
        with alone_with(graph.target):
            configs = heuristic.get_objects(
                raw.CUDNN_ATTR_ENGINEHEUR_RESULTS, raw.CUDNN_BACKEND_ENGINECFG_DESCRIPTOR, most
            )
        yield from (Engine(graph, config) for config in configs[given:])
        given = len(configs)


def numbered_engine(graph: DescribedGraph, index: int, knobs: Iterable[tuple[int, int]]) -> Engine:
    engine = Descriptor(raw.CUDNN_BACKEND_ENGINE_DESCRIPTOR)
    engine.set_object(raw.CUDNN_ATTR_ENGINE_OPERATION_GRAPH, graph.descriptor)
    engine.set_integers(raw.CUDNN_ATTR_ENGINE_GLOBAL_INDEX, index)
    if not isinstance(graph.target, Handle):
        engine.set_object(raw.CUDNN_ATTR_ENGINE_DEVICEPROP, graph.target)
    config = Descriptor(raw.CUDNN_BACKEND_ENGINECFG_DESCRIPTOR)
    with alone_with(graph.target):
        config.set_object(raw.CUDNN_ATTR_ENGINECFG_ENGINE, engine.finalize())
        if choices := [_knob_choice(*knob) for knob in knobs]:
            config.set_object(raw.CUDNN_ATTR_ENGINECFG_KNOB_CHOICES, *choices)
        config.finalize()
    return Engine(graph, config)


def _knob_choice(kind: int, value: int) -> Descriptor:
    choice = Descriptor(raw.CUDNN_BACKEND_KNOB_CHOICE_DESCRIPTOR)
    choice.set(raw.CUDNN_ATTR_KNOB_CHOICE_KNOB_TYPE, raw.CUDNN_TYPE_KNOB_TYPE, kind)
    choice.set_integers(raw.CUDNN_ATTR_KNOB_CHOICE_KNOB_VALUE, value)
    return choice.finalize()
