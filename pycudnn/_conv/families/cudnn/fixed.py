"""The `fixed` and `loop` families make cuDNN's fixed-function calls, on all groups at once or on one at a time."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from pycudnn._conv import rewrites
from pycudnn._conv.families.cudnn import errata, precision
from pycudnn._conv.families.cudnn.group_loop import GroupLoop
from pycudnn._conv.task import Task
from pycudnn._core.dtypes import accumulator
from pycudnn._engine.candidate import Candidate
from pycudnn._engine.family import Family
from pycudnn._gpu.device import Device
from pycudnn._gpu.launch.program import ALPHA, BETA, WORKSPACE, Program
from pycudnn._gpu.launch.routines import FixedFunctionCall
from pycudnn.cudnn import Algorithm, ConvolutionDescriptor, FilterDescriptor, TensorDescriptor, version
from pycudnn.errors import NotSupportedError


def propose_fixed(task: Task, device: Device) -> Iterator[Candidate]:
    return _propose("fixed", task, 1, device)


def propose_loop(task: Task, device: Device) -> Iterator[Candidate]:
    """Yields candidates that call cuDNN for each group, since it had no group count before version 7."""
    return _propose("loop", task, task.groups, device)


def _propose(family: str, task: Task, count: int, device: Device) -> Iterator[Candidate]:
    """Yields the algorithms for the first form of the task that has a sound one.

    float64, for one, must be contiguous.
    """
    nearest = rewrites.for_cudnn(task, symmetric=True)
    if precision.may_hide_narrow_sums(nearest):
        nearest = rewrites.widened(nearest)
    contiguous = replace(nearest, channels_last=False, w_channels_last=False)
    for inner in dict.fromkeys((nearest, contiguous, rewrites.widened(contiguous))):
        candidates = list(_Described(task, inner, count, device).candidates(family))
        if any(candidate.objection is None for candidate in candidates):
            break
    if not candidates:
        raise NotSupportedError("none of cuDNN's fixed-function algorithms supports this problem")
    yield from candidates


class _Described:
    """Holds cuDNN's descriptors for `inner`, which is computed in place of `outer` by `count` calls."""

    def __init__(self, outer: Task, inner: Task, count: int, device: Device) -> None:
        self._outer, self._inner, self._count, self._device = outer, inner, count, device
        self._handle = device.handles.planning
        self._loop = GroupLoop(rewrites.with_two_axes(inner), count)
        x, w, y = self._loop.shares.values()
        self._descriptors = (
            TensorDescriptor(x.shape, x.strides, inner.dtype, inner.channels_last),
            FilterDescriptor(w.shape, inner.dtype, inner.channels_last),
            TensorDescriptor(y.shape, y.strides, inner.dtype, inner.channels_last),
        )

    def candidates(self, family: str) -> Iterator[Candidate]:
        x, w, y = self._descriptors
        arch, inner = self._device.limits.arch, self._inner
        has_tf32 = inner.dtype == "float32" and version() >= (8,) and arch >= 80
        is_suspect = errata.may_hide_blocked_engine(self._outer, version(), arch)
        seen = set()
        for conv in map(self._convolution, ("tensor_op", None) if has_tf32 else (None,)):
            for algorithm in self._handle.algorithms(inner.direction, x, w, conv, y):
                if (name := f"{family}:{algorithm.name},{algorithm.math}") in seen:
                    continue
                seen.add(name)
                method = precision.Method(
                    tf32=has_tf32 and algorithm.math != "fma",
                    fft=algorithm.name.startswith("fft"),
                    winograd=algorithm.name.startswith("winograd"),
                    narrow_sums=not algorithm.deterministic,
                )
                yield Candidate(
                    name,
                    partial(self._build, algorithm, conv),
                    deterministic=algorithm.deterministic,
                    needs_tf32=precision.needs_tf32(method, self._outer, inner),
                    launches=self._count,
                    suspect=is_suspect,
                    objection=errata.objection_to_fixed(algorithm.name, self._outer, version(), arch)
                    or precision.objection(method, inner),
                )

    def _convolution(self, math: str | None) -> ConvolutionDescriptor:
        axes = rewrites.with_two_axes(self._inner).axes
        return ConvolutionDescriptor(
            [axis.before for axis in axes],
            [axis.stride for axis in axes],
            [axis.dilation for axis in axes],
            accumulator(self._inner.dtype),
            groups=self._inner.groups // self._count,
            math=math,
        )

    def _build(self, algorithm: Algorithm, conv: ConvolutionDescriptor) -> Program:
        call = FixedFunctionCall.of(algorithm, self._descriptors, conv)
        tensors = (self._inner.operand_for("xwy"[position]) for position in call.described.order)
        share = Program.of(call, *tensors, WORKSPACE, ALPHA, BETA, workspace_bytes=algorithm.workspace_bytes)
        looped = self._loop.program(share, self._device)
        complete = rewrites.with_bias(looped, self._inner, self._device)
        return rewrites.through_copies(complete, self._outer, self._inner, self._device)


# A fixed-function call takes the host five times as long as a graph engine's, and often runs the same kernel.
# So it must win by more than the noise.
FAMILY = Family("fixed", propose_fixed, handicap=1.05)
# With one group, the loop is the fixed family again.
LOOP_FAMILY = Family[Task]("loop", propose_loop, applies=lambda task, _: task.groups > 1, handicap=FAMILY.handicap)
