"""`conv_double_backward`: the derivative of `conv_backward`."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from pycudnn import _checks
from pycudnn._calls.arguments import Arguments
from pycudnn._calls.binding import bind
from pycudnn._calls.call import Call
from pycudnn._calls.convolution import laid_out, problem_of
from pycudnn._calls.dispatch import Function
from pycudnn._ops.double_backward import INPUTS, OUTPUTS, DoubleBackward
from pycudnn.options import Options, checked_options
from pycudnn.plan import triple_of_outputs
from pycudnn.problem import Padding, PerAxis

# The inputs of which a result needs at least one to have a term.
_SOURCES = {"ddy": ("ddx", "ddw", "ddb"), "dx": ("ddw",), "dw": ("ddx",)}


class DoubleGradients(NamedTuple):
    """None where a gradient was not needed, or no term contributes to it."""

    ddy: Any
    dx: Any
    dw: Any


def conv_double_backward(
    dy: Any,
    x: Any,
    w: Any,
    ddx: Any = None,
    ddw: Any = None,
    ddb: Any = None,
    need: Sequence[bool] = (True, True, True),
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    transposed: bool = False,
    output_padding: PerAxis = 0,
    out: Sequence[Any] | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    stream: Any = None,
    options: Options | None = None,
) -> DoubleGradients:
    """The gradients with respect to the dy, x and w of `conv_backward`, given those with respect to its results.

        ddy = conv(ddx, w) + conv(x, ddw) + ddb
        dx = conv_backward_data(dy, ddw)
        dw = conv_backward_filter(ddx, dy)

    None stands for zeros, in arguments and results. `out` is a triple, with None for any to be allocated; one
    to which no term contributes becomes beta * out. The other keywords are those of `conv_backward`.
    """
    need = _checks.triple_of_flags("need", need)
    keywords = ("double_backward", stride, padding, dilation, groups, transposed, output_padding, need)
    arrays = [dy, x, w, ddx, ddw, ddb, *triple_of_outputs(out, need)]
    _FUNCTION.invoke(arrays, keywords, alpha, beta, stream, checked_options(options))
    ddy, dx, dw = arrays[-3:]
    return DoubleGradients(
        None if ddx is None and ddw is None and ddb is None else ddy,
        None if ddw is None else dx,
        None if ddx is None else dw,
    )


def _bind(arguments: Arguments) -> Call:
    _, *geometry, need = arguments.keywords
    given = arguments.given.keys()
    wanted = (name for name, needed in zip(OUTPUTS, need, strict=True) if needed and given & _SOURCES[name])
    operation_of = partial(DoubleBackward, names=frozenset((*given, *wanted)))
    operation, results = laid_out(operation_of, problem_of(arguments, "forward", *geometry), arguments)
    return bind(operation, arguments, results)


_FUNCTION = Function(INPUTS[:3], OUTPUTS, _bind, optional=INPUTS[3:])
