"""Convolution for PyTorch: functions like torch's, their operators, and the kernels that take aten's place."""
