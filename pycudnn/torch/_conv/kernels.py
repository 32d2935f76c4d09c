"""These kernels compute `aten::convolution` and `aten::convolution_backward`, or leave a call to torch.

They run below autograd and autocast, on arguments that nobody has checked yet. Whatever pycudnn finds invalid is
left to torch too, so that the error is the one that the program expects.
"""

from collections.abc import Hashable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import torch

from pycudnn._conv.binding import laid_out, problem_of, with_epilogue
from pycudnn._conv.operation import Convolution
from pycudnn._conv.resizing import resizer_of, resizing
from pycudnn._core import torch_private as private
from pycudnn._core.activations import NEGATIVE_SLOPE
from pycudnn._core.dtypes import FLOATS
from pycudnn._core.strides import packed_strides
from pycudnn._engine.calls.arguments import Arguments
from pycudnn._engine.calls.binding import bind
from pycudnn._engine.calls.call import Call
from pycudnn._engine.calls.dispatch import Function
from pycudnn.errors import ArgumentError, ArgumentTypeError, NotSupportedError
from pycudnn.problem import Problem
from pycudnn.torch._fallback import DEFERRED, Refusal, attempt, is_waiting, may_defer, upgrade_at_new_size
from pycudnn.torch._override import Operator, Outcome, Tensor
from pycudnn.torch._state import Flags, Settings

_DTYPES = frozenset(getattr(torch, name) for name in FLOATS)
# torch's depthwise kernels take about a millisecond for so many, which is what binding a call takes the host.
_FEW_PRODUCTS = 2**29


class Geometry(NamedTuple):
    """Holds a layer's geometry, in the order of `aten::convolution`."""

    stride: list[int]
    padding: list[int]
    dilation: list[int]
    transposed: bool
    output_padding: list[int]
    groups: int


def convolution(settings: Settings, flags: Flags, x: Tensor, w: Tensor, bias: Tensor | None, *geometry: Any) -> Outcome:
    """`geometry` is stride, padding, dilation, transposed, output_padding and groups."""
    return _run(_FORWARD, settings, flags, w, [x, w, bias, None], *geometry)


def convolution_backward(
    settings: Settings, flags: Flags, dy: Tensor, x: Tensor, w: Tensor, _bias_sizes: Any, *rest: Any
) -> Outcome:
    """`rest` is the geometry, and then which of (dx, dw, db) are needed."""
    return _run(_BACKWARD, settings, flags, w, [dy, x, w, None, None, None], *rest)


def fused_convolution(
    settings: Settings, flags: Flags, x: Tensor, w: Tensor, bias: Tensor | None, residual: Tensor | None, *layer: Any
) -> Outcome:
    """`layer` is the arguments of `layer_key`."""
    return _run(_FUSED, settings, flags, w, [x, w, bias, residual, None], *layer)


def layer_key(
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
    need: Sequence[bool] = (),
    activation: str | None = None,
    negative_slope: float = NEGATIVE_SLOPE,
) -> Hashable:
    per_axis = (*stride,), (*padding,), (*dilation,), (*output_padding,)
    return *per_axis, transposed, groups, (*need,), activation, negative_slope


def _run(function: Function, settings: Settings, flags: Flags, w: Tensor, arrays: list[Any], *layer: Any) -> Outcome:
    if w.dtype not in _DTYPES or not flags.is_cudnn_enabled:
        return Outcome()
    # torch turns a complex convolution into real ones, on views of the parts.
    if (whole := private.base_of(w)) is not None and whole.is_complex():
        return Outcome(repeats=False)
    x, options, key, upgrade = (
        arrays[function is _BACKWARD],
        settings.options or flags.options(),
        layer_key(*layer),
        None,
    )
    may_skip_binding = may_defer(settings, options) and not (settings.only or function is _FUSED)
    if may_skip_binding and _is_quicker_than_binding(x, w, *layer[3:6]):
        upgrade = upgrade_at_new_size((key, w.shape, x.shape[0]), x)
    if is_waiting(upgrade, x):
        return DEFERRED
    call = attempt(function, settings, options, arrays, key, upgrade=upgrade)
    if isinstance(call, Outcome):
        return call
    return Outcome(tuple(arrays[3:]) if function is _BACKWARD else arrays[-1], call)


def _is_quicker_than_binding(x: Tensor, w: Tensor, transposed: bool, _output_padding: Any, groups: int) -> bool:
    """Returns whether this is a small call for torch's own depthwise kernel, which needs no planning."""
    shape = x.shape
    # torch gives float16 and channels-last images to cuDNN.
    if len(shape) < 3 or not 1 < groups == shape[1] or transposed or w.dtype is torch.float16:
        return False
    if not 0 < x.numel() * w.numel() // groups < _FEW_PRODUCTS:
        return False
    # A contiguous sequence is resized, which is quicker still.
    if len(shape) == 3:
        return not x.is_contiguous()
    return bool(x.is_contiguous() and w.stride() == packed_strides(w.shape, False))


@resizing
def _bind(arguments: Arguments) -> Call:
    settings, (*per_axis, transposed, groups, need, activation, negative_slope) = arguments.keywords
    x, w = arguments.arrays["x"], arguments.arrays["w"]
    if not x.numel():
        return Refusal("the input is empty")
    is_fused = "residual" in arguments.arrays
    # For torch, a list of one entry stands for every axis.
    stride, padding, dilation, output_padding = (each * (x.dim() - 2) if len(each) == 1 else each for each in per_axis)
    geometry = stride, padding, dilation, groups, transposed, output_padding
    try:
        arguments.device  # noqa: B018 (it raises if they are on several)
        problem = problem_of(arguments, "backward" if need else "forward", *geometry, need)
        if is_fused:
            problem = with_epilogue(problem, arguments, activation, negative_slope)
        backend = _torchs_backend(x, w, problem)
        operation, results = laid_out(Convolution, problem, arguments, _gives_channels_last(backend, x, w))
        arguments.check(operation.operands)
    except (ArgumentError, ArgumentTypeError) as error:
        return Refusal(error)
    if not settings.admits(operation.problem):
        return Refusal(f"only= declines {operation}")
    # cuDNN's depthwise engines can take seconds to prepare for each size, which is longer than our kernels do.
    stalls = operation.task.is_depthwise and groups > 1 and backend.name.startswith("Cudnn")
    try:
        call = bind(operation, arguments, results, may_defer(settings, arguments.options) and not (is_fused or stalls))
    except NotSupportedError as error:
        if settings.options is not None:
            raise
        return Refusal(error)
    # `only` is asked about every problem. And for a filter with other strides, torch's layout may vary with the sizes.
    if not settings.only and w.stride() == packed_strides(w.shape, False):
        call.resizer = resizer_of(call, operation, arguments)
    return call


def _torchs_backend(x: Tensor, w: Tensor, problem: Problem) -> Any:
    padding = [before for before, _ in problem.padding]
    geometry = (problem.stride, padding, problem.dilation, problem.transposed, problem.output_padding, problem.groups)
    try:
        return private.select_conv_backend(x, w, None, *geometry)
    except RuntimeError as error:
        raise ArgumentError(f"torch refuses it: {error}") from None


def _gives_channels_last(backend: Any, x: Tensor, w: Tensor) -> bool:
    """The layout of y, dx and dw depends on torch's backend, and compiled code relies on it.

    So torch is asked, through the two functions that its fake tensors use.
    """
    if x.dim() == 3:
        # It computes a 1-D convolution as a 2-D one, of a contiguous input.
        x, w = x.contiguous().unsqueeze(2), w.unsqueeze(2)
    return bool(private.memory_format_of_backend(x, w, backend) != torch.contiguous_format)


_FORWARD = Function(("x", "w"), ("y",), _bind, optional=("bias",), keyed=True)
_FUSED = Function(("x", "w"), ("y",), _bind, optional=("bias", "residual"), keyed=True)
_BACKWARD = Function(("dy", "x", "w"), ("dx", "dw", "db"), _bind, keyed=True)

CONVOLUTION = Operator(
    "aten::convolution",
    convolution,
    {"input": "x", "weight": "w", "bias": "bias"},
    ("y",),
    attrgetter("is_enabled"),
    is_counted=True,
    resizes=True,
)
CONVOLUTION_BACKWARD = Operator(
    "aten::convolution_backward",
    convolution_backward,
    {"grad_output": "dy", "input": "x", "weight": "w"},
    ("dx", "dw", "db"),
    attrgetter("is_enabled"),
    is_counted=True,
    resizes=True,
)
