"""Checks, dtypes, strides, operands and caches, which every layer may use."""
