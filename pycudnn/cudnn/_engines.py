"""`Engine`, and the two ways to get one: from cuDNN's heuristics, or by its number."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from pycudnn.cudnn._abi import Attribute, AttributeType, BehaviorNote, DescriptorType, HeuristicMode, NumericalNote
from pycudnn.cudnn._backend import Descriptor
from pycudnn.cudnn._handle import Handle
from pycudnn.cudnn._operations import Tensor
from pycudnn.cudnn._target import Target, alone_with

_NUMERICAL_NOTES = {note.value: note.name.lower() for note in NumericalNote}
_BEHAVIOR_NOTES = {note.value: note.name.lower() for note in BehaviorNote}
# cuDNN works on each result that is fetched, and can only give them from the first on. Most callers take that one.
_RESULTS_FETCHED = (1, 4, None)
# It does not say beforehand how many knobs an engine has. Few have more than the first of these.
_KNOBS_FETCHED = (8, 32)


class DescribedGraph(NamedTuple):
    descriptor: Descriptor
    target: Target
    # Those that need an address. cuDNN knows them as 1, 2 and so on.
    tensors: tuple[Tensor, ...]


class Engine:
    """One of cuDNN's ways to run a graph, with its knobs set. A `Graph` makes them."""

    def __init__(self, graph: DescribedGraph, config: Descriptor) -> None:
        self._graph, self._config = graph, config
        with alone_with(graph.target):
            (self._engine,) = config.get_objects(Attribute.ENGINECFG_ENGINE, DescriptorType.ENGINE_DESCRIPTOR, 1)
        self._index = self._engine.get_one(Attribute.ENGINE_GLOBAL_INDEX)
        # As raw numbers: the heuristics also set knobs that the headers deprecate.
        self._knobs = sorted(
            (
                choice.get_one(Attribute.KNOB_CHOICE_KNOB_TYPE, AttributeType.KNOB_TYPE),
                choice.get_one(Attribute.KNOB_CHOICE_KNOB_VALUE),
            )
            for choice in _knobs_of(config, Attribute.ENGINECFG_KNOB_CHOICES, DescriptorType.KNOB_CHOICE_DESCRIPTOR)
        )
        numerical = self._engine.get(Attribute.ENGINE_NUMERICAL_NOTE, AttributeType.NUMERICAL_NOTE)
        behavior = self._engine.get(Attribute.ENGINE_BEHAVIOR_NOTE, AttributeType.BEHAVIOR_NOTE)
        self._notes = frozenset(
            [_NUMERICAL_NOTES.get(note, f"numerical_note_{note}") for note in numerical]
            + [_BEHAVIOR_NOTES[note] for note in behavior if note in _BEHAVIOR_NOTES]
        )

    @property
    def index(self) -> int:
        """Its number, which holds for graphs of this kind in this version of cuDNN."""
        return self._index

    @property
    def knobs(self) -> dict[int, int]:
        """The value of each knob that is set, by its number in cudnnBackendKnobType_t, in ascending order."""
        return dict(self._knobs)

    @property
    def knob_ranges(self) -> dict[int, range]:
        """The values that each knob takes. Not every combination of them works."""
        self._graph.target._require_open("the engine's handle")
        ranges = {}
        for knob in _knobs_of(self._engine, Attribute.ENGINE_KNOB_INFO, DescriptorType.KNOB_INFO_DESCRIPTOR):
            least, most = map(knob.get_one, (Attribute.KNOB_INFO_MINIMUM_VALUE, Attribute.KNOB_INFO_MAXIMUM_VALUE))
            kind = knob.get_one(Attribute.KNOB_INFO_TYPE, AttributeType.KNOB_TYPE)
            ranges[kind] = range(least, most + 1, knob.get_one(Attribute.KNOB_INFO_STRIDE))
        return ranges

    @property
    def notes(self) -> frozenset[str]:
        """What cuDNN says of it, such as "tensor_core", "nondeterministic" or "runtime_compilation"."""
        return self._notes

    def __repr__(self) -> str:
        return f"<Engine {self.index}, knobs={self.knobs}, notes={sorted(self.notes)}>"


def _knobs_of(owner: Descriptor, attribute: Attribute, kind: DescriptorType) -> list[Descriptor]:
    for most in _KNOBS_FETCHED:
        if len(knobs := owner.get_objects(attribute, kind, most)) < most:
            break
    return knobs


def listed_engines(graph: DescribedGraph, mode: HeuristicMode) -> Iterator[Engine]:
    """In cuDNN's order, each fetched when it is reached. Some come twice."""
    heuristic = Descriptor(DescriptorType.ENGINEHEUR_DESCRIPTOR)
    heuristic.set_object(Attribute.ENGINEHEUR_OPERATION_GRAPH, graph.descriptor)
    heuristic.set(Attribute.ENGINEHEUR_MODE, AttributeType.HEUR_MODE, mode)
    if not isinstance(graph.target, Handle):
        heuristic.set_object(Attribute.ENGINEHEUR_DEVICEPROP, graph.target)
    with alone_with(graph.target):
        heuristic.finalize()
    given = 0
    for most in _RESULTS_FETCHED:
        with alone_with(graph.target):
            configs = heuristic.get_objects(Attribute.ENGINEHEUR_RESULTS, DescriptorType.ENGINECFG_DESCRIPTOR, most)
        yield from (Engine(graph, config) for config in configs[given:])
        given = len(configs)


def numbered_engine(graph: DescribedGraph, index: int, knobs: Iterable[tuple[int, int]]) -> Engine:
    engine = Descriptor(DescriptorType.ENGINE_DESCRIPTOR)
    engine.set_object(Attribute.ENGINE_OPERATION_GRAPH, graph.descriptor)
    engine.set_integers(Attribute.ENGINE_GLOBAL_INDEX, index)
    if not isinstance(graph.target, Handle):
        engine.set_object(Attribute.ENGINE_DEVICEPROP, graph.target)
    config = Descriptor(DescriptorType.ENGINECFG_DESCRIPTOR)
    with alone_with(graph.target):
        config.set_object(Attribute.ENGINECFG_ENGINE, engine.finalize())
        if choices := [_knob_choice(*knob) for knob in knobs]:
            config.set_object(Attribute.ENGINECFG_KNOB_CHOICES, *choices)
        config.finalize()
    return Engine(graph, config)


def _knob_choice(kind: int, value: int) -> Descriptor:
    choice = Descriptor(DescriptorType.KNOB_CHOICE_DESCRIPTOR)
    choice.set(Attribute.KNOB_CHOICE_KNOB_TYPE, AttributeType.KNOB_TYPE, kind)
    choice.set_integers(Attribute.KNOB_CHOICE_KNOB_VALUE, value)
    return choice.finalize()
