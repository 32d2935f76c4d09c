"""The `graph` family's fused candidates run a forward pass with its residual, bias and activation in one cuDNN graph.

Such a graph has no alpha and needs an aligned bias, so it is a program's fast path. Other calls take two passes.
"""

from collections.abc import Callable, Iterator
from functools import cache, partial

from pycudnn import cudnn
from pycudnn._conv import rewrites
from pycudnn._conv.families import matmul
from pycudnn._conv.families.cudnn import errata, graph, precision
from pycudnn._conv.families.cudnn.task_graph import Step, TaskGraph, inner_task
from pycudnn._conv.rewrites import reshaped, unfused
from pycudnn._conv.rewrites.unfused import FUSED
from pycudnn._conv.task import Task
from pycudnn._core.dtypes import ITEMSIZE
from pycudnn._core.operands import Operand
from pycudnn._engine.candidate import Candidate, Objection, Reason
from pycudnn._gpu.device import Device
from pycudnn._gpu.launch.elementwise import scaled_zero
from pycudnn._gpu.launch.program import Program
from pycudnn.errors import NotSupportedError

# cuDNN has no hardswish. Its leaky ReLU is a parameter of ReLU, which no engine has been shown to obey.
_ACTIVATIONS = {
    "relu": Step("relu"),
    "relu6": Step("relu", parameters={"upper_clip": 6.0}),
    "silu": Step("swish", parameters={"beta": 1.0}),
    "gelu": Step("gelu"),
    "gelu_tanh": Step("gelu_approx_tanh"),
}
_LARGE_RESULT, _FEW_FILTERS, _FEW_TAPS = 2**20, 8, 9


def propose_first(task: Task, device: Device) -> Iterator[Candidate]:
    """Yields the candidates that an untimed choice should take ahead of every unfused one. None of them compiles."""
    if not _applies(task):
        return
    if reshaped.is_huge(task):
        yield from reshaped.in_batch_slices(_likely_fastest, task, device)
    else:
        yield from reshaped.space_to_depth_if_it_pays(_likely_fastest, task, device)
        yield from _likely_fastest(task, device)


def propose_rest(task: Task, device: Device) -> Iterator[Candidate]:
    """Yields the candidates that only timing can speak for."""
    if _applies(task) and not reshaped.is_huge(task):
        fused = _Fused(task, device)
        yield from map(fused.candidate, fused.graph.engines())


def _applies(task: Task) -> bool:
    has_activation = task.activation is None or task.activation in _ACTIVATIONS
    is_forward = task.direction == "forward" and task.dtype != "float64"
    return unfused.can_gain(task) and is_forward and has_activation and cudnn.version() >= (8, 1)


def _likely_fastest(task: Task, device: Device) -> Iterator[Candidate]:
    """Yields the fused counterpart of the engine that the convolution would run on alone."""
    is_precompiled = task.activation in (None, "relu") and task.bias_dtype is None
    # Alone, groups may have kernels of their own, and a pointwise layer has cuBLAS, which changes no layout.
    has_fused_engines = task.groups == 1 and (matmul.suits(task) or not matmul.applies(task))
    if not (is_precompiled and has_fused_engines) or unfused.may_lose_nan(task, device) or _is_better_apart(task):
        return
    fused = _Fused(task, device)
    # Only the first: each takes time to read, and an option that rules it out, as for TF32, tends to rule out all.
    engine = next(fused.graph.engines(fallbacks=False), None)
    # A suspect would have to be verified first, and may compile.
    if not engine or "tensor_core" not in engine.notes or (candidate := fused.candidate(engine)).suspect:
        return
    # With other knobs it is another kernel, which on a large filter can lose more than a bias alone gains.
    if task.has_epilogue or task.taps <= _FEW_TAPS or _has_the_bare_knobs(engine, task, device):
        yield candidate


def _has_the_bare_knobs(engine: cudnn.Engine, task: Task, device: Device) -> bool:
    bare = next(TaskGraph(inner_task(task.bare), device).engines(fallbacks=False), None)
    return bare is not None and bare.knobs == engine.knobs


def _is_better_apart(task: Task) -> bool:
    """Returns whether a fused engine would lose more than a pass for the bias takes, as contiguous ones often do."""
    is_large = ITEMSIZE[task.dtype] == 2 and task.y.size >= _LARGE_RESULT
    return not (task.has_epilogue or task.channels_last) and (is_large or task.y_channels < _FEW_FILTERS)


class _Fused:
    """Holds the graph of one task, and what its candidates share."""

    def __init__(self, task: Task, device: Device) -> None:
        self._outer, self._inner, self._device = task, inner_task(task), device
        # cuDNN precompiles only graphs that have a bias, and that add the residual ahead of it.
        shape = (1, task.y_channels, *[1] * len(task.axes))
        self._bias = Operand("bias", shape, task.bias_dtype or task.dtype, task.channels_last)
        steps = [Step("add", self._inner.operands["residual"])] if task.residual else []
        steps.append(Step("add", self._bias))
        if task.activation:
            steps.append(_ACTIVATIONS[task.activation])
        self.graph = TaskGraph(self._inner, device, steps)
        self._bare: Callable[[bool], Program] = cache(partial(_bare_program, self._inner.bare, device))

    def candidate(self, engine: cudnn.Engine) -> Candidate:
        task, notes, method = self._inner, engine.notes, precision.method_by_notes(engine)
        compiles, calls_cublas = "runtime_compilation" in notes, "cublaslt_dependency" in notes
        needs_tf32 = precision.needs_tf32(method, self._outer, task)
        may_lose_nan = unfused.may_lose_nan(task, self._device) and "strict_nan_prop" not in notes
        return Candidate(
            graph.engine_name(engine.index, engine.knobs.items()).replace(":", FUSED),
            partial(self._build, engine, needs_tf32 is not None),
            deterministic="nondeterministic" not in notes,
            needs_tf32=needs_tf32,
            # As for a convolution alone: generated code, cuBLAS's split sums, and 32-bit indices.
            suspect=compiles or calls_cublas or max(task.x.size, task.y.size) >= 2**31,
            slow_to_build=compiles,
            objection=errata.objection_to_fused(self._outer, cudnn.version(), self._device.limits.arch, calls_cublas)
            or precision.objection(method, task)
            or (Objection(Reason.PRECISION, "its ReLU may turn a NaN into 0") if may_lose_nan else None),
        )

    def _build(self, engine: cudnn.Engine, may_use_tf32: bool) -> Program:
        task, device = self._inner, self._device
        fused = self.graph.program(engine)
        if task.has_epilogue:
            # alpha comes ahead of the residual and the activation, so this plan cannot serve.
            general = unfused.completed(self._bare(may_use_tf32), task, device)
        else:
            general = rewrites.with_scales(self._with_zero_bias(fused), task, device)
        fast_path = fused if task.bias else self._with_zero_bias(fused)
        return rewrites.through_copies(general.with_fast_path(fast_path), self._outer, task, device)

    def _with_zero_bias(self, fused: Program) -> Program:
        zeros = self._bias._replace(name="zeros")
        program = scaled_zero(zeros, self._device).bound(beta=0.0) + fused.bound(bias=zeros.name)
        return program.allocating(zeros=zeros.nbytes)


def _bare_program(task: Task, device: Device, may_use_tf32: bool) -> Program:
    """Builds the first engine that no option rules out, unless that option rules out the fused one too."""
    for each in graph.propose(task, device):
        is_sound = not (each.objection or each.suspect) and each.deterministic
        if is_sound and (may_use_tf32 or not each.needs_tf32):
            try:
                return each.build()
            except NotSupportedError:
                continue
    raise NotSupportedError("cuDNN has no engine for the convolution alone, which a call with alpha needs")
