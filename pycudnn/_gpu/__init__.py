"""Devices, NVRTC, memory, cuBLASLt, and programs with their replay."""
