"""Adds the activation, the residual and a float32 bias as a pass of their own, after a convolution that lacks them."""

from collections.abc import Iterable

from pycudnn._conv.rewrites.reshaped import Proposer
from pycudnn._conv.task import Task
from pycudnn._engine.candidate import Candidate
from pycudnn._gpu.device import Device
from pycudnn._gpu.launch.elementwise import epilogue
from pycudnn._gpu.launch.program import Program

# This follows the family in the name of a library's candidate that was made for one bias, residual and activation.
FUSED = ":fused,"

# Our ReLU and ReLU6 pass a NaN on, which one that is written with fmax does not. A library's takes the place of ours
# only on the architectures where tests/conv/test_fused_graphs.py has shown that it does the same.
_RELU_PASSES_NAN_ON = (90,)


def may_lose_nan(task: Task, device: Device) -> bool:
    """Returns whether the activation must be left to our pass."""
    return task.activation in ("relu", "relu6") and device.limits.arch not in _RELU_PASSES_NAN_ON


def can_gain(task: Task) -> bool:
    """Returns whether fusing would spare a pass.

    Only plain calls fuse, and a task that accumulates or scales expects none.
    """
    return (task.bias or task.has_epilogue) and not (task.accumulate or task.scaled)


def propose(propose_bare: Proposer, task: Task, device: Device) -> Iterable[Candidate]:
    """Adds the pass to each candidate. They keep their names, so a pin or a stored winner serves any epilogue."""
    if not task.has_epilogue:
        return propose_bare(task, device)
    return (each.wrapped(lambda bare: completed(bare, task, device)) for each in propose_bare(task.bare, device))


def completed(bare: Program, task: Task, device: Device) -> Program:
    """Adds the pass to a program. The convolution applies alpha, since a float16 sum could overflow without it."""
    result = task.result
    scaled = "before the epilogue" if task.accumulate else result.name
    finish = epilogue(
        result,
        task.alignment,
        device,
        scaled,
        "bias" if task.bias else None,
        scale=1.0,
        residual="residual" if task.residual else None,
        activation=task.activation,
        negative_slope=task.negative_slope,
        bias_dtype=task.bias_dtype,
    )
    program = bare.bound(beta=0.0, **{result.name: scaled}) + finish
    return program.allocating(**{scaled: result.nbytes}) if task.accumulate else program
