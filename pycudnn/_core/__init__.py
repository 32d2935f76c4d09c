"""Provides the checks, dtypes, strides, operands and caches that every layer may use."""
