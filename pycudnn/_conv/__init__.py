"""Computes the convolution. This package has its families of algorithms, their rewrites, and its binding."""
