"""The `graph` family: cuDNN's backend API, one candidate per engine and choice of knobs."""

import math
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

from pycudnn._families import matmul, rewrites
from pycudnn._families.candidate import Candidate, Reason
from pycudnn._families.cudnn import errata, precision
from pycudnn._launch.program import WORKSPACE, Program
from pycudnn._launch.routines import GraphCall
from pycudnn._runtime.device import Device
from pycudnn._task import INPUTS, Task
from pycudnn.cudnn._abi import NumericalNote
from pycudnn.cudnn._backend import Descriptor
from pycudnn.cudnn._graph import (
    EngineConfig,
    ExecutionPlan,
    Geometry,
    GraphTensor,
    engine_config,
    engine_configs,
    operation_graph,
)
from pycudnn.cudnn._library import library
from pycudnn.errors import Error, NotSupportedError, OutOfMemoryError, UnavailableError

_NAME = re.compile(r"graph:engine([0-9]{1,9})((?:,k[0-9]{1,9}=-?[0-9]{1,18})*)")


def engine_name(index: int, knobs: Iterable[tuple[int, int]]) -> str:
    return f"graph:engine{index}" + "".join(f",k{kind}={value}" for kind, value in knobs)


def engine_of(name: str) -> tuple[int, list[tuple[int, int]]] | None:
    """The index and the knobs, if the name is that of an engine without a rewrite."""
    if not (spelled := _NAME.fullmatch(name)):
        return None
    return int(spelled[1]), [(int(kind), int(value)) for kind, value in re.findall(r"k(\d+)=(-?\d+)", spelled[2])]


def in_cudnns_order(task: Task, device: Device) -> Iterator[Candidate]:
    """PyTorch runs the first of them that it can."""
    inner, graph = _graph_of(task, device)
    return (_candidate(config, task, inner, device) for config in _distinct_configs(graph, device))


def propose(task: Task, device: Device, with_matmul: bool = False) -> Iterator[Candidate]:
    """Nearly in cuDNN's order. `with_matmul` puts that family where cuDNN uses cuBLAS less well."""
    inner, graph = _graph_of(task, device)
    postponed = []
    for config in _distinct_configs(graph, device):
        candidate = _candidate(config, task, inner, device)
        is_blocked = candidate.objection is not None and candidate.objection.reason is Reason.BLOCKED
        if is_blocked or not precision.calls_cublas(config, task.direction):
            yield candidate
            continue
        workspace_bytes = _workspace_bytes(config)
        may_sum_narrowly = precision.may_sum_narrowly(config, inner, workspace_bytes)
        if with_matmul and (may_sum_narrowly or matmul.fuses_bias(task)):
            with suppress(NotSupportedError, UnavailableError):
                yield from matmul.propose(task, device, splits=[workspace_bytes > 0])
        if may_sum_narrowly:
            # That spares an untimed first call its verification.
            postponed.append(replace(candidate, suspect=True))
        else:
            yield candidate
    yield from postponed


def _distinct_configs(graph: Descriptor, device: Device) -> Iterator[EngineConfig]:
    seen = set()
    for config in engine_configs(graph, device.planning_target()):
        if (config.engine, config.knobs) not in seen:
            seen.add((config.engine, config.knobs))
            yield config
    if not seen:
        raise NotSupportedError(f"cuDNN {library()} has no engine for this problem")


def _workspace_bytes(config: EngineConfig) -> int:
    try:
        return ExecutionPlan(config).workspace_bytes
    except Error:
        return 1  # Building the candidate will say what is wrong.


def unlisted(name: str, task: Task, device: Device) -> Iterator[Candidate]:
    """The engine and knobs that a name spells, as from another program's log. No heuristic vouches for them."""
    if not (engine := engine_of(name)):
        return
    try:
        inner, graph = _graph_of(task, device)
        config = engine_config(graph, *engine, device.planning_target())
    except OutOfMemoryError:
        raise
    except Error as error:
        yield Candidate.refused(name, str(error))
    else:
        yield replace(_candidate(config, task, inner, device), name=name, suspect=True)


def _graph_of(task: Task, device: Device) -> tuple[Task, Descriptor]:
    """The task that cuDNN computes in this one's place, and its operation graph."""
    if library().version < (8,):
        raise NotSupportedError(f"the graph API came with cuDNN 8; this is {library()}")
    # Several gradient engines accept asymmetric padding and then compute something else (cuDNN 9.19: data
    # gradient 50; filter gradient 1, 18 and 20). So no gradient is given any.
    inner = rewrites.for_cudnn(task, symmetric=task.direction != "forward")
    if max(math.prod(inner.x.shape[2:]), math.prod(inner.y.shape[2:])) >= 2**31:
        raise NotSupportedError("cuDNN accepts images of 2^31 positions or more, but has faulted on one")
    return inner, operation_graph(task.direction, *_describe(inner), device.planning_target())


def _candidate(config: EngineConfig, outer: Task, inner: Task, device: Device) -> Candidate:
    method = precision.method_of_engine(config, outer.direction)
    is_for_stems = precision.is_stem_engine(config, outer.direction)
    return Candidate(
        engine_name(config.engine, config.knobs),
        partial(_build, config, outer, inner, device),
        deterministic=NumericalNote.NONDETERMINISTIC not in config.numerical_notes,
        needs_tf32=precision.needs_tf32(method, outer, inner),
        # cuDNN generates these for shapes it has never seen, and one gave NaN for a grouped convolution.
        suspect=config.compiles_at_run_time
        # Its own note speaks against it.
        or is_for_stems
        # Engines have accepted such sizes and then indexed with 32 bits.
        or max(inner.x.size, inner.y.size) >= 2**31,
        is_for_stems=is_for_stems,
        slow_to_build=config.compiles_at_run_time,
        objection=errata.objection(config.engine, outer, library().version, device.limits.arch)
        or errata.users_objection_to_engine(outer.direction, config.engine, config.knobs)
        or precision.objection(method, inner),
    )


def _describe(task: Task) -> tuple[list[GraphTensor], Geometry]:
    task = rewrites.with_two_axes(task)
    tensors = (task.operands[name] for name in _tensor_names(task))
    return (
        [GraphTensor(t.shape, t.strides, t.dtype, t.channels_last, task.alignment) for t in tensors],
        Geometry(
            before=tuple(axis.before for axis in task.axes),
            after=tuple(map(rewrites.padding_after, task.axes)),
            stride=tuple(axis.stride for axis in task.axes),
            dilation=tuple(axis.dilation for axis in task.axes),
        ),
    )


def _tensor_names(task: Task) -> tuple[str, ...]:
    return *INPUTS[task.direction], task.result.name


def _build(config: EngineConfig, outer: Task, inner: Task, device: Device) -> Program:
    plan = _compiled_plan(config, inner, device) if config.compiles_at_run_time else ExecutionPlan(config)
    convolve = Program.of(GraphCall(plan), *_tensor_names(inner), WORKSPACE, workspace_bytes=plan.workspace_bytes)
    # alpha and beta are fixed when a graph is built, but a call may bring any.
    complete = rewrites.with_scales(convolve, inner, device)
    return rewrites.through_copies(complete, outer, inner, device)


def _compiled_plan(config: EngineConfig, inner: Task, device: Device) -> ExecutionPlan:
    """A graph is tied to a handle, so it is described again for one that no other thread waits for."""
    with device.compiling_target() as target:
        graph = operation_graph(inner.direction, *_describe(inner), target)
        return ExecutionPlan(engine_config(graph, config.engine, config.knobs, target))
