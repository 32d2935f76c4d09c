"""Offers the norms to PyTorch: functions like torch's, their operators, and kernels in the place of aten's."""

from pycudnn.torch._norm.aten import aten_operators
from pycudnn.torch._norm.functions import batch_norm, group_norm, instance_norm

__all__ = ["aten_operators", "batch_norm", "group_norm", "instance_norm"]
