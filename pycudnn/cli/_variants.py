"""This module lists the problems that a job may look up in the store, given a pass that a recording shows.

A recording hides whether TF32 is allowed, and that both gradients are wanted at once. A cuDNN log also hides the
bias, and shows one spatial axis as two.
"""

from collections.abc import Collection, Iterator
from dataclasses import replace

from pycudnn import Options, Problem
from pycudnn._conv.operation import Convolution
from pycudnn._conv.task import lower
from pycudnn.problem import PASSES


def variants(problem: Problem, options: Options, searched: Collection[Problem]) -> list[tuple[Problem, Options]]:
    """Returns the variants that need a store entry of their own. `searched` holds the passes up to this one."""
    distinct: dict[str, tuple[Problem, Options]] = {}
    for each in _as_called(problem, searched):
        for form in (each, *_with_one_axis(each)):
            for its_options in (options, replace(options, allow_tf32=True)):
                distinct.setdefault(repr(Convolution(form).store_key(its_options)), (form, its_options))
    return list(distinct.values())[1:]


def _as_called(problem: Problem, searched: Collection[Problem]) -> Iterator[Problem]:
    yield problem
    if problem.direction == "forward":
        yield replace(problem, bias=True)
        return
    gradients = [replace(problem, direction=each) for each in PASSES[1:]]
    has_both = problem in gradients and all(each in searched for each in gradients)
    # Only our kernels make both gradients at once. Otherwise the job joins the stored passes.
    if has_both and lower(problem).is_depthwise and not problem.transposed:
        yield from (replace(problem, direction="backward", need=(True, True, db)) for db in (False, True))


def _with_one_axis(problem: Problem) -> Iterator[Problem]:
    if len(problem.x_shape) == 4 and problem.x_shape[2] == problem.w_shape[2] == problem.y_shape[2] == 1:
        x, w = problem.x_shape, problem.w_shape
        yield replace(
            problem,
            x_shape=(*x[:2], x[3]),
            w_shape=(*w[:2], w[3]),
            stride=problem.stride[1:],
            padding=problem.padding[1:],
            dilation=problem.dilation[1:],
            output_padding=problem.output_padding[1:],
        )
