"""The CUDA driver, and what both the thin layer and our own kernels need of it: contexts, streams and lifetimes."""
