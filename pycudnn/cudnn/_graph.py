"""A `Graph` holds operations, and lists the engines that cuDNN has for them."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain

from pycudnn._core import checks
from pycudnn.cudnn import raw
from pycudnn.cudnn._backend import Descriptor
from pycudnn.cudnn._engines import DescribedGraph, Engine, listed_engines, numbered_engine
from pycudnn.cudnn._handle import Handle
from pycudnn.cudnn._library import library
from pycudnn.cudnn._operations import Convolution, Operation
from pycudnn.cudnn._status import CudnnArgumentError, CudnnNotSupportedError
from pycudnn.cudnn._target import Target, alone_with
from pycudnn.cudnn._tensor import Tensor
from pycudnn.errors import ArgumentError, ArgumentTypeError, NotSupportedError


class Graph:
    """A graph is a list of operations that run as one. Each comes after those whose results it reads."""

    def __init__(self, operations: Sequence[Operation]) -> None:
        if not (checks.is_sequence(operations) and all(isinstance(each, Operation) for each in operations)):
            raise ArgumentTypeError(f"operations={operations!r} must be a sequence of operations, such as Convolution")
        if not operations:
            raise ArgumentError("a graph needs at least one operation")
        self._operations = tuple(operations)
        used: list[Tensor] = []
        for operation in self._operations:
            unseen = [tensor for tensor in dict.fromkeys(operation.inputs) if tensor not in used]
            if any(tensor.virtual for tensor in unseen):
                raise ArgumentError(f"{operation!r} reads a virtual tensor that no operation before it writes")
            used += *unseen, *operation.results
            if len({*used}) < len(used):
                raise ArgumentError(f"{operation!r} writes a tensor that is read or written already; use a new Tensor")
        self._tensors = tuple(tensor for tensor in used if not tensor.virtual)
        self._virtual = tuple(tensor for tensor in used if tensor.virtual)
        read = {tensor for operation in self._operations for tensor in operation.inputs}
        if unread := [tensor for tensor in self._virtual if tensor not in read]:
            raise ArgumentError(f"{unread[0]!r} is virtual, but no operation reads it")

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        """Returns the tensors that need an address, in the order of their first use."""
        return self._tensors

    def engines(self, handle: Target) -> list[Engine]:
        """Returns cuDNN's ranking, and then its fallbacks. An engine may still refuse to make a plan."""
        return list(self.iter_engines(handle))

    def iter_engines(self, handle: Target, *, fallbacks: bool = True) -> Iterator[Engine]:
        """Yields the same engines one at a time. The first takes a small part of the time that all of them do."""
        engines = _distinct_engines(self._described(handle), checks.flag("fallbacks", fallbacks))
        return (engine for engine in engines if not self._is_scaled_wrongly_by(engine))

    def engine(self, handle: Target, index: int, knobs: Mapping[int, int] | None = None) -> Engine:
        """Returns the engine of that number with those settings, which `engines` need not list."""
        if not isinstance(knobs, Mapping | None):
            raise ArgumentTypeError(f"knobs={knobs!r} must map the numbers of knobs to their values")
        choices = [
            (
                checks.integer("the number of a knob", knob, 0, checks.INT32_MAX),
                checks.integer(f"knobs[{knob}]", value, -checks.INT64_MAX),
            )
            for knob, value in (knobs or {}).items()
        ]
        index = checks.integer("index", index, 0, checks.INT32_MAX)
        if self._is_scaled_wrongly_by(engine := numbered_engine(self._described(handle), index, choices)):
            raise NotSupportedError(f"engine {index} is precompiled, and those give a convolution's int32 result wrong")
        return engine

    def _is_scaled_wrongly_by(self, engine: Engine) -> bool:
        """Returns whether the engine would give a wrong int32 result.

        A precompiled convolution multiplies an int32 result by the bits of the float 1.0, read as an integer.
        """
        return (
            any(tensor.dtype == "int32" for tensor in self._tensors)
            and any(isinstance(operation, Convolution) for operation in self._operations)
            and "runtime_compilation" not in engine.notes
        )

    def _described(self, target: Target) -> DescribedGraph:
        if not isinstance(target, Target):
            raise ArgumentTypeError(f"handle={target!r} must be a cudnn.Handle")
        target._require_open("handle")
        if library().version < (8,):
            raise NotSupportedError(f"the graph API came with cuDNN 8; this is {library()}")
        scalars = tuple(scalar for each in self._operations for scalar in each._scalars.values())
        tensors = {each: each._describe(uid) for uid, each in enumerate((*self._tensors, *scalars, *self._virtual), 1)}
        operations = [
            each._describe({name: tensors[tensor] for name, tensor in {**each._named, **each._scalars}.items()})
            for each in self._operations
        ]
        graph = Descriptor(raw.CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR)
        graph.set_object(raw.CUDNN_ATTR_OPERATIONGRAPH_OPS, *operations)
        if isinstance(target, Handle):
            graph.set_object(raw.CUDNN_ATTR_OPERATIONGRAPH_HANDLE, target)
        with alone_with(target):
            return DescribedGraph(graph.finalize(), target, self._tensors, scalars)

    def __repr__(self) -> str:
        return f"Graph({list(self._operations)})"


def _distinct_engines(graph: DescribedGraph, fallbacks: bool) -> Iterator[Engine]:
    seen = set()
    for engine in chain(_ranking(graph), listed_engines(graph, raw.CUDNN_HEUR_MODE_FALLBACK) if fallbacks else ()):
        if (key := (engine.index, *engine.knobs.items())) not in seen:
            seen.add(key)
            yield engine


def _ranking(graph: DescribedGraph) -> Iterator[Engine]:
    """Yields the engines that the heuristic ranks. There may be none, as for float64."""
    # Closing a generator inside a `with` statement would run Python code, where Ctrl-C is swallowed.
    try:
        yield from listed_engines(graph, raw.CUDNN_HEUR_MODE_INSTANT)
    except (CudnnNotSupportedError, CudnnArgumentError):
        return
