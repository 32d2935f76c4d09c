"""Decides which passes run pycudnn's kernels. XLA calls cuDNN itself, so it keeps those where cuDNN is the fastest."""

import math

from pycudnn._conv.families import grouped
from pycudnn._conv.task import lower
from pycudnn._gpu.gpu import gpu
from pycudnn.errors import NotSupportedError
from pycudnn.options import Options
from pycudnn.plan import Plan
from pycudnn.problem import Problem


def faster_plan(problem: Problem, device: int) -> Plan | None:
    """Returns a plan that calls no library, or None if the pass is XLA's."""
    if (family := _family(problem, device)) is None:
        return None
    try:
        plan = Plan(problem, Options(algorithm=family), device=device)
    except NotSupportedError:
        return None
    return None if "depthwise:general" in plan.algorithm else plan


def _family(problem: Problem, device: int) -> str | None:
    task = lower(problem)
    if task.is_depthwise:
        # The derivative of a filter gradient has the images of a whole batch as its filters.
        has_images_as_filters = task.taps > math.prod(task.x.shape[2:]) and task.y_channels > task.x_channels
        return None if has_images_as_filters else "depthwise"
    return "grouped" if grouped.wins(task, gpu(device).limits) else None
