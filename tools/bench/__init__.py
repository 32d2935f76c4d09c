"""The benchmarks, and the checks on whole models."""
