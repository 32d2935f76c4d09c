"""Offers the convolution to PyTorch: functions like torch's, their operators, and kernels in the place of aten's."""
