"""Wraps the CUDA driver's contexts, streams and lifetimes, which both the thin layer and our own kernels need."""
