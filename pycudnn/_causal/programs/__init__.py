"""Launches the kernels of the causal convolution. They take every operand where it lies, and sizes at run time."""

from pycudnn._causal.programs.passes import backward, final_states, forward
from pycudnn._causal.programs.task import CausalTask
from pycudnn._causal.programs.update import update

__all__ = ["CausalTask", "backward", "final_states", "forward", "update"]
