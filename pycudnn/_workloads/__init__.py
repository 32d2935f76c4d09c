"""This package reads the convolutions in logs, traces, error messages, commands, tables and JSON."""

from pycudnn._workloads.fields import describe, describe_layer, problem_from_fields
from pycudnn._workloads.messages import printable
from pycudnn._workloads.reading import read
from pycudnn._workloads.workload import Item, Workload

__all__ = ["Item", "Workload", "describe", "describe_layer", "printable", "problem_from_fields", "read"]
