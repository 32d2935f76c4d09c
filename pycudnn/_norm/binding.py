"""Works out which norm the arrays of a call stand for, and refuses arrays that do not go together."""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from pycudnn._core.activations import NEGATIVE_SLOPE
from pycudnn._core.dtypes import accumulator
from pycudnn._core.operands import MAX_ALIGNMENT
from pycudnn._core.strides import is_channels_last
from pycudnn._engine.calls.arguments import Arguments
from pycudnn._engine.calls.binding import bind
from pycudnn._engine.calls.call import Call
from pycudnn._norm.operation import Norm
from pycudnn._norm.problem import LIKE_X, PARAMETERS, RUNNING, STATISTICS, NormProblem
from pycudnn.errors import ArgumentError, ArgumentTypeError

# The kernels count channels and blocks in 31 bits.
_MOST_COUNT = 2**31 - 1


class Layer(NamedTuple):
    """Holds the arguments of a call that are not arrays."""

    # The results that it wants.
    results: tuple[str, ...]
    groups: int | None
    training: bool
    eps: float
    activation: str | None = None
    negative_slope: float = NEGATIVE_SLOPE


def bind_norm(arguments: Arguments) -> Call:
    return bound(problem_of(arguments, arguments.keywords), arguments)


def bound(problem: NormProblem, arguments: Arguments, may_defer: bool = False) -> Call:
    """Binds a call. Pins and timed searches are for convolutions, so it ignores them."""
    if (options := arguments.options).algorithm is not None or options.search != "heuristic":
        arguments = replace(arguments, options=replace(options, algorithm=None, search="heuristic"))
    return bind(Norm(problem), arguments, problem.operands.outputs, may_defer)


def problem_of(arguments: Arguments, layer: Layer, channels_last: bool | None = None) -> NormProblem:
    """Returns the problem that the arrays stand for. Unless `channels_last` decides, the results lie like x."""
    given, x = arguments.given, arguments.given["x"]
    _check_shape(x.shape, layer)
    if ("running_mean" in given) != ("running_var" in given):
        raise ArgumentError("running_mean and running_var must both be given, or neither")
    if not layer.training and not given.keys() & {"running_mean", "dy"}:
        raise ArgumentError("with training=False, running_mean and running_var must be given")
    if channels_last is None:
        channels_last = not arguments.kind.only_contiguous and is_channels_last(x.shape, x.strides)
    packed = (form for name, form in given.items() if name in LIKE_X and len(form.shape) > 1)
    problem = NormProblem(
        tuple(name for name in arguments.arrays if name in given or name in layer.results),
        x.shape,
        x.dtype,
        _dtype_of(PARAMETERS, arguments),
        _dtype_of(RUNNING, arguments),
        _dtype_of(STATISTICS, arguments),
        channels_last,
        *layer[1:],
        min((form.alignment for form in packed if form.is_packed(channels_last)), default=MAX_ALIGNMENT),
    )
    if problem.groups is None and problem.training and problem.set_size == 1 and not problem.is_backward:
        raise ArgumentError(f"x.shape={x.shape} has one value per channel; training needs more")
    arguments.check(problem.operands)
    return problem


def _check_shape(shape: tuple[int, ...], layer: Layer) -> None:
    if not 2 <= len(shape) <= 5:
        raise ArgumentError(f"x.shape={shape} must have two axes and then up to three spatial ones")
    if layer.groups and shape[1] % layer.groups:
        raise ArgumentError(f"groups={layer.groups} must divide the {shape[1]} channels of x")
    if shape[1] * (shape[0] if layer.groups else 1) > _MOST_COUNT:
        counted = "samples times channels" if layer.groups else "channels"
        raise ArgumentError(f"x.shape={shape} has more {counted} than the limit of {_MOST_COUNT:,}")


def _dtype_of(names: Iterable[str], arguments: Arguments) -> str:
    """Returns the dtype that these arrays share: that of x, or float32 beside 16-bit data."""
    given = arguments.given
    allowed = dict.fromkeys((accumulator(given["x"].dtype), given["x"].dtype))
    name = next(filter(given.__contains__, names), None)
    if name is not None and given[name].dtype not in allowed:
        raise ArgumentTypeError(
            f"{arguments.labels[name]}.dtype={given[name].dtype!r} must be {' or '.join(map(repr, allowed))}, "
            f"for x.dtype={given['x'].dtype!r}"
        )
    return next(iter(allowed)) if name is None else given[name].dtype
