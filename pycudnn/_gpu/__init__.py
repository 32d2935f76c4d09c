"""Provides devices, NVRTC, memory and cuBLASLt, and the programs that run on them."""
