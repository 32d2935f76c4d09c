"""Works out which convolution the arrays of a call stand for, and in which layout to compute it."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from pycudnn._conv.double_backward import OUTPUTS, DoubleBackward
from pycudnn._conv.operation import Convolution
from pycudnn._conv.resizing import resizer_of, resizing
from pycudnn._conv.task import lower
from pycudnn._core import checks
from pycudnn._core.operands import MAX_ALIGNMENT, Operands, Strided
from pycudnn._core.strides import is_channels_last
from pycudnn._engine.calls.arguments import Arguments
from pycudnn._engine.calls.binding import bind
from pycudnn._engine.calls.call import Call
from pycudnn._engine.operation import Operation
from pycudnn.errors import ArgumentError
from pycudnn.problem import LAYOUTS, Problem, variant_of

Made = TypeVar("Made", bound=Operation)

# The inputs of which a result needs at least one to have a term.
_SOURCES = {"ddy": ("ddx", "ddw", "ddb"), "dx": ("ddw",), "dw": ("ddx",)}


@resizing
def bind_convolution(arguments: Arguments) -> Call:
    return _bind(problem_of(arguments, *arguments.keywords), arguments)


@resizing
def bind_forward(arguments: Arguments) -> Call:
    *keywords, activation, negative_slope = arguments.keywords
    return _bind(with_epilogue(problem_of(arguments, *keywords), arguments, activation, negative_slope), arguments)


def _bind(problem: Problem, arguments: Arguments) -> Call:
    operation, results = laid_out(Convolution, problem, arguments)
    call = bind(operation, arguments, results)
    call.resizer = resizer_of(call, operation, arguments)
    return call


def bind_double_backward(arguments: Arguments) -> Call:
    _, *geometry, need = arguments.keywords
    given = arguments.given.keys()
    wanted = (name for name, needed in zip(OUTPUTS, need, strict=True) if needed and given & _SOURCES[name])
    operation_of = partial(DoubleBackward, names=frozenset((*given, *wanted)))
    operation, results = laid_out(operation_of, problem_of(arguments, "forward", *geometry), arguments)
    return bind(operation, arguments, results)


def with_epilogue(problem: Problem, arguments: Arguments, activation: Any, negative_slope: Any) -> Problem:
    given = arguments.given
    bias_dtype = _wider_dtype(given.get("bias"), problem.dtype)
    return replace(
        problem,
        activation=activation,
        negative_slope=negative_slope,
        residual="residual" in given,
        bias_dtype=bias_dtype,
    )


def problem_of(
    arguments: Arguments,
    direction: str,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: Any = 1,
    transposed: Any = False,
    output_padding: Any = 0,
    extra: Any = None,
) -> Problem:
    """Returns the problem, with layouts and alignment unsettled.

    `extra` is `need`, or the shape that no array gives.
    """
    shapes = {name: form.shape for name, form in arguments.given.items()}
    for name in ("x", "w", "dy"):
        if name in shapes and not 3 <= len(shapes[name]) <= 5:
            raise ArgumentError(f"{name}.shape={shapes[name]} must have two axes and then one to three spatial ones")
    need = checks.triple_of_flags("need", extra) if direction == "backward" else (True, True, True)
    if direction == "backward_bias":
        # The bias gradient of a pointwise depthwise convolution, which asks nothing more of dy.
        direction, need, groups = "backward", (False, False, True), shapes["dy"][1]
        shapes |= {"x": shapes["dy"], "w": (groups, *[1] * (len(shapes["dy"]) - 1))}
    dtype = next(iter(arguments.given.values())).dtype
    return Problem(
        shapes.get("x", extra),
        shapes.get("w", extra),
        dtype=dtype,
        direction=direction,
        need=need,
        stride=stride,
        padding=padding,
        dilation=dilation,
        groups=groups,
        transposed=transposed,
        output_padding=output_padding,
        bias="bias" in shapes,
        accumulate=arguments.beta != 0,
        scaled=arguments.alpha != 1 and dtype == "float16",
        dw_dtype=_wider_dtype(arguments.given.get("dw"), dtype),
        db_dtype=_wider_dtype(arguments.given.get("db"), dtype),
    )


def _wider_dtype(form: Strided | None, dtype: str) -> str | None:
    """Returns "float32" for such an array beside 16-bit data.

    Any other mismatch is reported with the arrays' checks.
    """
    return "float32" if form is not None and form.dtype == "float32" and dtype.endswith("16") else None


def laid_out(
    operation_of: Callable[[Problem], Made], problem: Problem, arguments: Arguments, channels_last: bool | None = None
) -> tuple[Made, Operands]:
    """Returns the operation in the layouts that need the fewest copies, and its results as the caller is to get them.

    Unless `channels_last` decides, results with a batch follow the convolved inputs, and dw follows w.
    """
    operands, given = operation_of(problem).operands, arguments.given
    batched = {name for name, operand in operands.items() if operand.batch_axis is not None}
    if channels_last is not None or arguments.kind.only_contiguous:
        results_last = dw_last = bool(channels_last)
    else:
        convolved = operands.inputs.keys() & batched - {"residual"}
        results_last = any(_looks_channels_last(given.get(name)) for name in convolved)
        dw_last = _looks_channels_last(given.get("w"))
    results = Operands.of(
        operand._replace(channels_last=results_last if name in batched else dw_last)
        for name, operand in operands.outputs.items()
    )

    used = {name: form for name, form in given.items() if operands[name].access and operands[name].aligned}
    last = results_last
    if used.keys() & results.keys() & batched:
        # `out` may be in the other layout, or the input ambiguous.
        last = min((last, not last), key=lambda each: sum(not used[n].is_packed(each) for n in used.keys() & batched))
    w_last = _filter_layout(used, dw_last, last)
    problem = variant_of(problem, layout=LAYOUTS[last], w_layout=LAYOUTS[w_last])
    # Our kernels take any alignment. For cuDNN, an operand that is misaligned is repacked, and only that one.
    if lower(problem).is_depthwise or problem.need == (False, False, True):
        in_place = (form for name, form in used.items() if form.is_packed(last if name in batched else w_last))
        problem = variant_of(problem, alignment=min((form.alignment for form in in_place), default=MAX_ALIGNMENT))
    return operation_of(problem), results


def _looks_channels_last(form: Strided | None) -> bool:
    return form is not None and len(form.shape) > 2 and is_channels_last(form.shape, form.strides)


def _filter_layout(used: Mapping[str, Strided], dw_last: bool, channels_last: bool) -> bool:
    """Returns the layout that the filter already has. One that must be repacked anyway goes to the activations'."""
    given = used.get("w") or used.get("ddw") or used.get("dw")
    if given is None or ("dw" not in used and dw_last == channels_last):
        return dw_last
    return next((last for last in (channels_last, not channels_last) if given.is_packed(last)), channels_last)
