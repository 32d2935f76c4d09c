"""Works out which problem the arrays of a function call pose, and in which layout to compute it."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from pycudnn import _checks
from pycudnn._calls.binding import BIASES, Argument, Binding
from pycudnn._calls.dispatch import Site
from pycudnn._strides import is_channels_last
from pycudnn._task import MAX_ALIGNMENT, Tensor, lower, problem_operands, unused_inputs
from pycudnn.errors import ArgumentError
from pycudnn.problem import LAYOUTS, Problem

_ACTIVATION_INPUTS = ("x", "dy", "ddx")
_ACTIVATION_OUTPUTS = ("y", "dx", "ddy")
_ACTIVATIONS = _ACTIVATION_INPUTS + _ACTIVATION_OUTPUTS


class Request(NamedTuple):
    """The arguments of a function that are not arrays, as given."""

    direction: str
    stride: Any = 1
    padding: Any = 0
    dilation: Any = 1
    groups: Any = 1
    transposed: Any = False
    output_padding: Any = 0
    # x_shape or w_shape, for the gradient that has no array to take it from; else `need`.
    extra: Any = None


class ResultLayouts(NamedTuple):
    """Whether the results that a call allocates are channels-last."""

    activations: bool
    dw: bool

    @classmethod
    def following(cls, site: Site) -> "ResultLayouts":
        """Activations follow the inputs that are activations; filters never decide."""
        if site.kind.only_contiguous:
            return cls(False, False)
        activations = any(_looks_channels_last(site.arguments.get(name)) for name in _ACTIVATION_INPUTS)
        return cls(activations, _looks_channels_last(site.arguments.get("w")))

    def applied_to(self, outputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {
            name: tensor._replace(channels_last=self.activations if name in _ACTIVATIONS else self.dw)
            for name, tensor in outputs.items()
        }


def pose(request: Request, site: Site, layouts: ResultLayouts | None = None) -> Binding:
    problem = checked_problem(request, site)
    layouts = layouts or ResultLayouts.following(site)
    problem = laid_out(problem, site, unused_inputs(problem), layouts)
    return Binding(problem, site.arguments, layouts.applied_to(problem_operands(problem)[1]))


def checked_problem(request: Request, site: Site) -> Problem:
    """The problem, with its layouts and alignment still to be settled."""
    arguments = site.arguments
    shapes = {name: argument.operand.shape for name, argument in arguments.items()}
    for name in ("x", "w", "dy"):
        if name in shapes and not 3 <= len(shapes[name]) <= 5:
            raise ArgumentError(f"{name}.shape={shapes[name]} must have two axes and then one to three spatial ones")
    direction, need, groups = request.direction, (True, True, True), request.groups
    if direction == "backward_bias":
        # The bias gradient of a pointwise depthwise convolution, which asks nothing more of dy.
        direction, need, groups = "backward", (False, False, True), shapes["dy"][1]
        shapes |= {"x": shapes["dy"], "w": (groups, *[1] * (len(shapes["dy"]) - 1))}
    elif direction == "backward":
        need = _checks.triple_of_flags("need", request.extra)
    dtypes = {name: argument.operand.dtype for name, argument in arguments.items()}
    dtype = next(iter(dtypes.values()))
    return Problem(
        shapes.get("x", request.extra),
        shapes.get("w", request.extra),
        dtype=dtype,
        direction=direction,
        need=need,
        stride=request.stride,
        padding=request.padding,
        dilation=request.dilation,
        groups=groups,
        transposed=request.transposed,
        output_padding=request.output_padding,
        bias="bias" in arguments,
        accumulate=site.has_beta,
        scaled=site.has_alpha and dtype == "float16",
        dw_dtype=_widened(dtypes, "dw"),
        db_dtype=_widened(dtypes, "db"),
    )


def laid_out(problem: Problem, site: Site, unused: Collection[str], layouts: ResultLayouts) -> Problem:
    """The problem in the layouts, and with the alignment, that need the fewest copies."""
    used = {name: argument for name, argument in site.arguments.items() if name not in unused}
    channels_last = _cheapest_layout(used, layouts.activations)
    w_last = _filter_layout(used, layouts.dw, channels_last)
    problem = replace(problem, layout=LAYOUTS[channels_last], w_layout=LAYOUTS[w_last])
    # Our kernels take any alignment. For cuDNN, an operand that is misaligned is repacked, and only that one.
    if not lower(problem).is_depthwise and problem.need != (False, False, True):
        return problem
    in_place = (
        argument.alignment
        for name, argument in used.items()
        if name not in BIASES and argument.is_packed(channels_last if name in _ACTIVATIONS else w_last)
    )
    return replace(problem, alignment=min(in_place, default=MAX_ALIGNMENT))


def _looks_channels_last(argument: Argument | None) -> bool:
    return argument is not None and is_channels_last(argument.operand.shape, argument.operand.strides)


def _cheapest_layout(arguments: Mapping[str, Argument], results_last: bool) -> bool:
    """The results' layout, unless the other needs fewer copies: `out` may be in it, or the input ambiguous."""
    activations = [argument for name, argument in arguments.items() if name in _ACTIVATIONS]
    if not arguments.keys() & _ACTIVATION_OUTPUTS:
        return results_last
    return min((results_last, not results_last), key=lambda last: sum(not a.is_packed(last) for a in activations))


def _filter_layout(arguments: Mapping[str, Argument], dw_last: bool, channels_last: bool) -> bool:
    """The layout that the filter already has. One that must be repacked anyway goes to the activations'."""
    given = arguments.get("w") or arguments.get("ddw") or arguments.get("dw")
    if given is None or ("dw" not in arguments and dw_last == channels_last):
        return dw_last
    return next((last for last in (channels_last, not channels_last) if given.is_packed(last)), channels_last)


def _widened(dtypes: Mapping[str, str], name: str) -> str | None:
    """Any other mismatch is left for the binding to report."""
    narrow = next(iter(dtypes.values())) in ("float16", "bfloat16")
    return "float32" if narrow and dtypes.get(name) == "float32" else None
