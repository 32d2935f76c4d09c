"""From operations to a run: `Graph`, `Engine` and `Plan`."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from pycudnn import _checks
from pycudnn.cudnn import _graph
from pycudnn.cudnn._abi import Attribute, AttributeType, DescriptorType, NumericalNote
from pycudnn.cudnn._backend import Descriptor
from pycudnn.cudnn._graph import EngineConfig, ExecutionPlan, Target
from pycudnn.cudnn._handle import Handle, checked_workspace
from pycudnn.cudnn._library import library
from pycudnn.cudnn._operations import Operation, Tensor
from pycudnn.errors import ArgumentError, ArgumentTypeError, NotSupportedError

_NOTE_NAMES = {note.value: note.name.lower() for note in NumericalNote}


class Graph:
    """Operations that run as one. Each comes after those whose results it reads."""

    def __init__(self, operations: Sequence[Operation]) -> None:
        if not (_checks.is_sequence(operations) and all(isinstance(each, Operation) for each in operations)):
            raise ArgumentTypeError(f"operations={operations!r} must be a sequence of Convolution and Pointwise")
        if not operations:
            raise ArgumentError("a graph needs at least one operation")
        self._operations = tuple(operations)
        self._uids: dict[Tensor, int] = {}
        for operation in self._operations:
            self._add(operation)
        read = {tensor for operation in self._operations for tensor in operation.inputs}
        if unread := [tensor for tensor in self._uids if tensor.virtual and tensor not in read]:
            raise ArgumentError(f"{unread[0]!r} is virtual, but no operation reads it")

    def _add(self, operation: Operation) -> None:
        for tensor in operation.inputs:
            if tensor.virtual and tensor not in self._uids:
                raise ArgumentError(f"{operation!r} reads a virtual tensor that no operation before it writes")
            self._uids.setdefault(tensor, len(self._uids) + 1)
        if operation.result in self._uids:
            raise ArgumentError(f"{operation!r} writes a tensor that is read or written already; use a new Tensor")
        self._uids[operation.result] = len(self._uids) + 1

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        """Those that need an address, in the order of their first use."""
        return tuple(tensor for tensor in self._uids if not tensor.virtual)

    def engines(self, handle: Handle) -> list["Engine"]:
        """cuDNN's ranking, and then its fallbacks. An engine may still refuse to make a plan."""
        configs = _graph.engine_configs(self._described(handle), handle)
        return [Engine(self, each) for each in {(each.engine, each.knobs): each for each in configs}.values()]

    def engine(self, handle: Handle, index: int, knobs: Mapping[int, int] | None = None) -> "Engine":
        """The engine of that number with those settings, which `engines` need not list."""
        if not isinstance(knobs, Mapping | None):
            raise ArgumentTypeError(f"knobs={knobs!r} must map the numbers of knobs to their values")
        choices = [
            (
                _checks.integer("the number of a knob", knob, 0, _checks.INT32_MAX),
                _checks.integer(f"knobs[{knob}]", value, -_checks.INT64_MAX),
            )
            for knob, value in (knobs or {}).items()
        ]
        index = _checks.integer("index", index, 0, _checks.INT32_MAX)
        return Engine(self, _graph.engine_config(self._described(handle), index, choices, handle))

    def _described(self, target: Target) -> Descriptor:
        if not isinstance(target, Target):
            raise ArgumentTypeError(f"handle={target!r} must be a cudnn.Handle")
        target._require_open("handle")
        if library().version < (8,):
            raise NotSupportedError(f"the graph API came with cuDNN 8; this is {library()}")
        tensors = {tensor: _graph.tensor_descriptor(tensor._form, uid) for tensor, uid in self._uids.items()}
        operations = [
            each._describe(map(tensors.__getitem__, (*each.inputs, each.result))) for each in self._operations
        ]
        return _graph.graph_of(operations, target)

    def __repr__(self) -> str:
        return f"Graph({list(self._operations)})"


class Engine:
    """One of cuDNN's ways to run a graph, with its knobs set. `Graph.engines` and `Graph.engine` make them."""

    def __init__(self, graph: Graph, config: EngineConfig) -> None:
        self._graph, self._config = graph, config

    @property
    def index(self) -> int:
        """Its number, which holds for graphs of this kind in this version of cuDNN."""
        return self._config.engine

    @property
    def knobs(self) -> dict[int, int]:
        """The value of each knob that is set, by its number in cudnnBackendKnobType_t."""
        return dict(self._config.knobs)

    @property
    def knob_ranges(self) -> dict[int, range]:
        """The values that each knob takes. Not every combination of them works."""
        self._config.target._require_open("the engine's handle")
        return _graph.knob_ranges(self._config)

    @cached_property
    def notes(self) -> frozenset[str]:
        """What cuDNN says of it, such as "tensor_core", "nondeterministic" or "runtime_compilation"."""
        config = self._config
        behaviour = {"runtime_compilation": config.compiles_at_run_time, "cublaslt_dependency": config.uses_cublas}
        numerical = (_NOTE_NAMES.get(note, f"numerical_note_{note}") for note in config.numerical_notes)
        return frozenset((*numerical, *(name for name, holds in behaviour.items() if holds)))

    def __repr__(self) -> str:
        return f"<Engine {self.index}, knobs={self.knobs}, notes={sorted(self.notes)}>"


class Plan(ExecutionPlan):
    """An engine, built for the handle that it came from. Threads may share one; their calls take turns.

    Making one raises NotSupportedError if the engine turns out not to apply, and takes a second or more if the engine
    has the note "runtime_compilation".
    """

    def __init__(self, engine: Engine) -> None:
        if not isinstance(engine, Engine):
            raise ArgumentTypeError(f"engine={engine!r} must be a cudnn.Engine")
        self._target, graph = engine._config.target, engine._graph
        self._target._require_open("the engine's handle")
        self._uids = {tensor: graph._uids[tensor] for tensor in graph.tensors}
        super().__init__(engine._config)

    def run(self, pointers: Mapping[Tensor, int], *, workspace: Any, stream: Any) -> None:
        """Enqueues the graph. `pointers` has the address of each of its `tensors`.

        `workspace` is the address of `workspace_bytes` bytes or more, an (address, size) pair, or None if none is
        needed. `stream` is an int or has `__cuda_stream__`.
        """
        handle = self._target
        assert isinstance(handle, Handle)
        self._require_open("the plan")
        handle._require_open("the plan's handle")
        queue = 0 if stream is None else _checks.stream(stream)
        pack = Descriptor(DescriptorType.VARIANT_PACK_DESCRIPTOR)
        pack.set_integers(Attribute.VARIANT_PACK_UNIQUE_IDS, *self._uids.values())
        pack.set(Attribute.VARIANT_PACK_DATA_POINTERS, AttributeType.VOID_PTR, *self._addresses(pointers))
        scratch = checked_workspace(workspace, self.workspace_bytes)
        pack.set(Attribute.VARIANT_PACK_WORKSPACE, AttributeType.VOID_PTR, scratch)
        with pack.finalize(), handle._lock:
            handle._set_stream(queue)
            library().cudnnBackendExecute(handle, self, pack)

    def _addresses(self, pointers: Any) -> list[int]:
        if not isinstance(pointers, Mapping):
            raise ArgumentTypeError(f"pointers={pointers!r} must map each Tensor to its address")
        if strangers := [tensor for tensor in pointers if tensor not in self._uids]:
            raise ArgumentError(f"pointers has {strangers[0]!r}, which is virtual or not in the graph")
        addresses = []
        for tensor in self._uids:
            if tensor not in pointers:
                raise ArgumentError(f"pointers lacks {tensor!r}")
            address = _checks.integer("an address in pointers", pointers[tensor], 1, _checks.ADDRESS_MAX)
            if address % tensor.alignment:
                raise ArgumentError(f"the address {address:#x} is not aligned as {tensor!r} promises")
            addresses.append(address)
        return addresses
