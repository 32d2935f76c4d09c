"""Convolution: its task, its families of algorithms, their rewrites, and the binding of its calls."""
