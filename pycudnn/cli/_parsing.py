"""Shapes and geometry as they are typed on a command line, which is how a table spells them too."""

from functools import partial

from pycudnn._workloads import spelling
from pycudnn._workloads.spelling import dtype, per_axis, shape

__all__ = ["dtype", "padding", "per_axis", "shape"]

padding = partial(spelling.padding, "--padding")
