"""Files that describe convolutions: cuDNN logs, profiler traces, MIOpenDriver lines, tables and our own JSON."""

from pycudnn._workloads.fields import describe, describe_layer, problem_from_fields
from pycudnn._workloads.reading import read
from pycudnn._workloads.workload import Item, Workload, printable

__all__ = ["Item", "Workload", "describe", "describe_layer", "printable", "problem_from_fields", "read"]
