"""`search` shows the choice of algorithm, and a `Plan` keeps it."""

from functools import partial
from typing import Any, NamedTuple

from pycudnn._arrays.intake import KINDS
from pycudnn._arrays.raw import View
from pycudnn._conv.operation import Convolution
from pycudnn._conv.task import OUTPUTS
from pycudnn._core import checks
from pycudnn._core.cache import NAMED_CACHES, Cache
from pycudnn._cuda.holding import drop_unused
from pycudnn._engine import search as _search
from pycudnn._engine.calls.arguments import Arguments, device_name
from pycudnn._engine.calls.binding import mismatches
from pycudnn._engine.calls.call import Call, GpuCall, new_testbed
from pycudnn._engine.calls.dispatch import Function
from pycudnn._engine.search import SearchResult
from pycudnn._gpu.device import described_h100
from pycudnn._gpu.gpu import Gpu, gpu
from pycudnn._gpu.launch.native_plan import NativePlan
from pycudnn._gpu.launch.program import Program
from pycudnn._gpu.memory import POOLS
from pycudnn.errors import ArgumentError, ArgumentTypeError
from pycudnn.options import DEFAULT_OPTIONS, Options, checked_options
from pycudnn.problem import Problem

__all__ = ["CacheInfo", "Gradients", "NativePlan", "Plan", "SearchResult", "cache_info", "clear_caches", "search"]

DESCRIBED_H100 = "described-h100"


class Gradients(NamedTuple):
    """Holds the results of `conv_backward`. A gradient is None where it was not needed."""

    dx: Any
    dw: Any
    db: Any


def search(problem: Problem, options: Options | None = None, *, device: Any = None) -> list[SearchResult]:
    """Returns every candidate for a problem, best first, and then those that cannot be used, each with its reason.

    They come from the store, else are timed if the search is exhaustive, else come in the heuristic order. `device` is
    a GPU's index, None for the current one, or "described-h100", which needs no GPU and times nothing.
    Raises NotSupportedError if `options.algorithm` names no candidate.
    """
    return ranking(problem, options, device).results


def ranking(problem: Problem, options: Options | None, device: Any) -> _search.Ranking:
    """Returns what `search` finds, and its winner."""
    operation, options = _operation(problem), checked_options(options)
    if isinstance(device, str) and device == DESCRIBED_H100:
        return _search.search(operation, options, described_h100(), None)
    target = _gpu_named(device)
    return _search.search(operation, options, target, _own_testbed(target, options))


def copy_time_us(problem: Problem, device: Any = None) -> float:
    """Returns how long the GPU takes just to move the problem's bytes."""
    target = _gpu_named(device)
    with target.current():
        return _search.copy_time(Convolution(problem), _own_testbed(target, DEFAULT_OPTIONS))


class Plan:
    """A plan is a problem with its algorithm chosen and compiled.

    Call it with (x, w[, bias][, residual]), (dy, w), (x, dy) or (dy, x, w), by direction; the residual may also be a
    keyword. The operands must match the problem exactly; nothing is copied for them. Threads may share a plan. Given
    `out` and `workspace`, a call never allocates, compiles or synchronises.
    """

    _native: NativePlan

    def __init__(self, problem: Problem, options: Options | None = None, *, device: Any = None) -> None:
        operation, self._options = _operation(problem), checked_options(options)
        self._problem, target = problem, _gpu_named(device)
        self._choice = _search.choose(operation, self._options, target, _own_testbed(target, self._options))
        self._operation, self._gpu = operation, target
        self._inputs = tuple(operation.operands.inputs)
        self._triple = problem.direction == "backward"
        # Not a method, so that there is no cycle and a dropped plan frees its code at once.
        bind = partial(_bind, operation, target, self._choice.program)
        self._function = Function(self._inputs, OUTPUTS[problem.direction], bind, calls=Cache(64), keyed=True)

    @property
    def problem(self) -> Problem:
        return self._problem

    @property
    def algorithm(self) -> str:
        """Returns the chosen candidate's name."""
        return self._choice.name

    @property
    def workspace_bytes(self) -> int:
        return self._choice.program.workspace_bytes

    @property
    def native(self) -> NativePlan:
        """Returns the plan as a C function and its context. Raises UnavailableError if the C library is missing."""
        if "_native" not in vars(self):
            made = NativePlan(self._choice.program, self._operation.operands, self._operation.alignment, self._gpu)
            # If two threads get here, both must hand out the one that the plan keeps alive.
            vars(self).setdefault("_native", made)
        return self._native

    def __call__(
        self,
        *inputs: Any,
        residual: Any = None,
        out: Any = None,
        alpha: float = 1.0,
        beta: float = 0.0,
        stream: Any = None,
        workspace: Any = None,
    ) -> Any:
        if residual is not None:
            if not self._problem.residual:
                raise ArgumentError("a residual needs a plan whose problem has residual=True")
            inputs = (*inputs, residual)
        if len(inputs) != len(self._inputs):
            raise ArgumentTypeError(f"this plan takes ({', '.join(self._inputs)}), not {len(inputs)} arrays")
        arrays = [*inputs, *triple_of_outputs(out, self._problem.need)] if self._triple else [*inputs, out]
        self._function.invoke(arrays, None, alpha, beta, stream, self._options, workspace)
        return Gradients(*arrays[-3:]) if self._triple else arrays[-1]

    def __repr__(self) -> str:
        return f"<Plan {self.algorithm} for {self._problem}>"


def _bind(operation: Convolution, target: Gpu, program: Program, arguments: Arguments) -> Call:
    if arguments.device != target.index:
        raise ArgumentError(
            f"the arrays are on device={device_name(arguments.device)}; the plan is for {device_name(target.index)}"
        )
    stream = arguments.kind.current_stream(target.index) if arguments.stream is None else arguments.stream
    if target.for_stream(stream) is not target:
        raise ArgumentError(
            f"stream={stream:#x} belongs to another CUDA context than the one that the plan was made in"
        )
    if arguments.beta and not operation.problem.accumulate:
        raise ArgumentError("a nonzero beta needs a plan whose problem has accumulate=True")
    arguments.check(operation.operands)
    results = operation.operands.outputs
    if reasons := "; ".join(mismatches(operation, arguments, results).values()):
        raise ArgumentError(f"the operands do not match the plan's problem: {reasons}")
    return GpuCall.of(operation, arguments, results, target, program)


def triple_of_outputs(out: Any, need: Any) -> tuple[Any, ...]:
    if out is None:
        return None, None, None
    if not isinstance(out, tuple | list) or len(out) != 3:
        raise ArgumentTypeError(
            f"out must be a triple with an array or None for each result, not a {type(out).__name__}"
        )
    for index, needed in enumerate(checks.triple_of_flags("need", need)):
        if out[index] is not None and not needed:
            raise ArgumentError(f"out[{index}] is given, but need={tuple(need)} does not ask for it")
    return tuple(out)


def _operation(problem: Any) -> Convolution:
    if not isinstance(problem, Problem):
        raise ArgumentTypeError(f"problem={problem!r} must be a pycudnn.Problem")
    return Convolution(problem)


def _gpu_named(device: Any) -> Gpu:
    """Takes an index, or whatever prints as "cuda" or "cuda:1", as torch's devices do."""
    kind, _, index = str(device).partition(":")
    if kind == "cuda" and (index.isdecimal() or not index):
        return gpu(int(index) if index else None)
    return gpu(None if device is None else checks.integer("device", device))


def _own_testbed(target: Gpu, options: Options) -> _search.Testbed:
    return new_testbed(KINDS[View], options, target, 0)


class CacheInfo(NamedTuple):
    """Says how many entries each cache holds, and how much device memory the workspace cache does."""

    calls: int
    plans: int
    kernels: int
    workspace_bytes: int


def cache_info() -> CacheInfo:
    calls, plans, kernels = (len(NAMED_CACHES[name]) for name in ("calls", "plans", "kernels"))
    return CacheInfo(calls, plans, kernels, sum(pool.reserved_bytes for pool in POOLS))


def clear_caches() -> None:
    """Forgets every choice and frees what is idle. Live plans and captured CUDA graphs keep what they use."""
    for cache in NAMED_CACHES.values():
        cache.clear()
    drop_unused()
    for pool in POOLS:
        pool.trim()
