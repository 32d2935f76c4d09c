"""The `graph` family uses cuDNN's backend API, with one candidate for each engine and choice of knobs."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial

from pycudnn import cudnn
from pycudnn._conv import rewrites
from pycudnn._conv.families import matmul
from pycudnn._conv.families.cudnn import errata, precision
from pycudnn._conv.families.cudnn.task_graph import TaskGraph, inner_task
from pycudnn._conv.rewrites import unfused
from pycudnn._conv.task import Task
from pycudnn._engine.candidate import Candidate, Reason
from pycudnn._engine.family import Family
from pycudnn._gpu.device import Device
from pycudnn._gpu.launch.program import Program
from pycudnn.errors import Error, NotSupportedError, OutOfMemoryError, UnavailableError

_NAME = re.compile(r"graph:engine([0-9]{1,9})((?:,k[0-9]{1,9}=-?[0-9]{1,18})*)")


def engine_name(index: int, knobs: Iterable[tuple[int, int]]) -> str:
    return f"graph:engine{index}" + "".join(f",k{kind}={value}" for kind, value in knobs)


def engine_of(name: str) -> tuple[int, list[tuple[int, int]]] | None:
    """Returns the index and the knobs, if the name is that of an engine without a rewrite."""
    if not (match := _NAME.fullmatch(name)):
        return None
    return int(match[1]), [(int(kind), int(value)) for kind, value in re.findall(r"k(\d+)=(-?\d+)", match[2])]


def in_cudnns_order(task: Task, device: Device) -> Iterator[Candidate]:
    """Yields the engines in cuDNN's order. PyTorch runs the first of them that it can."""
    graph = TaskGraph(inner_task(task), device)
    return (_candidate(engine, task, graph) for engine in _engines(graph))


def propose(task: Task, device: Device, with_matmul: bool = False) -> Iterator[Candidate]:
    """Yields the engines nearly in cuDNN's order. `with_matmul` puts that family where cuDNN uses cuBLAS less well."""
    graph = TaskGraph(inner_task(task), device)
    postponed = []
    for engine in _engines(graph):
        candidate = _candidate(engine, task, graph)
        is_blocked = candidate.objection is not None and candidate.objection.reason is Reason.BLOCKED
        if is_blocked or not precision.calls_cublas(engine, task.direction):
            yield candidate
            continue
        workspace_bytes = _workspace_bytes(engine, graph)
        may_sum_narrowly = precision.may_sum_narrowly(engine, graph.task, workspace_bytes)
        if with_matmul and (may_sum_narrowly or matmul.fuses_bias(task)):
            yield from _products(task, device, may_split=workspace_bytes > 0)
        if may_sum_narrowly:
            # That spares an untimed first call its verification.
            postponed.append(replace(candidate, suspect=True))
        else:
            yield candidate
    yield from postponed


def _products(task: Task, device: Device, may_split: bool) -> Iterator[Candidate]:
    """Yields the candidates of `matmul`, if it has any."""
    try:
        yield from matmul.propose(task, device, splits=[may_split])
    except (NotSupportedError, UnavailableError):
        return


def _engines(graph: TaskGraph) -> Iterator[cudnn.Engine]:
    engines = graph.engines()
    if (first := next(engines, None)) is None:
        raise NotSupportedError(f"cuDNN {'.'.join(map(str, cudnn.version()))} has no engine for this problem")
    yield first
    yield from engines


def _workspace_bytes(engine: cudnn.Engine, graph: TaskGraph) -> int:
    try:
        return graph.program(engine).workspace_bytes
    except Error:
        return 1  # Building the candidate will say what is wrong.


def _rebuild(name: str, task: Task, device: Device) -> Iterable[Candidate]:
    return unfused.propose(partial(_named_engine, name), task, device)


def _named_engine(name: str, task: Task, device: Device) -> Iterator[Candidate]:
    """Yields the engine with the knobs that a name gives, as one from another program's log does."""
    if not (engine := engine_of(name)):
        return
    try:
        graph = TaskGraph(inner_task(task), device)
        candidate = _candidate(graph.engine(engine[0], dict(engine[1])), task, graph)
    except OutOfMemoryError:
        raise
    except Error as error:
        yield Candidate.refused(name, str(error))
    else:
        # No heuristic vouches for it.
        yield replace(candidate, name=name, suspect=True)


def _candidate(engine: cudnn.Engine, outer: Task, graph: TaskGraph) -> Candidate:
    inner, knobs = graph.task, list(engine.knobs.items())
    method = precision.method_of_engine(engine, outer.direction)
    is_for_stems = precision.is_stem_engine(engine, outer.direction)
    compiles = "runtime_compilation" in engine.notes
    return Candidate(
        engine_name(engine.index, knobs),
        partial(_build, engine, outer, graph),
        deterministic="nondeterministic" not in engine.notes,
        needs_tf32=precision.needs_tf32(method, outer, inner),
        # cuDNN generates these for shapes it has never seen, and one gave NaN for a grouped convolution.
        suspect=compiles
        # Its own note speaks against it.
        or is_for_stems
        # Engines have accepted such sizes and then indexed with 32 bits.
        or max(inner.x.size, inner.y.size) >= 2**31,
        is_for_stems=is_for_stems,
        slow_to_build=compiles,
        objection=errata.objection(engine.index, outer, cudnn.version(), graph.device.limits.arch)
        or errata.users_objection_to_engine(outer.direction, engine.index, knobs)
        or precision.objection(method, inner),
    )


def _build(engine: cudnn.Engine, outer: Task, graph: TaskGraph) -> Program:
    # alpha and beta are fixed when a graph is built, but a call may bring any.
    complete = rewrites.with_scales(graph.program(engine), graph.task, graph.device)
    return rewrites.through_copies(complete, outer, graph.task, graph.device)


FAMILY = Family("graph", propose, rebuild=_rebuild)
