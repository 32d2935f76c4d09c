"""Simulates a compiler that our tests have not run on, and that miscompiles some kernels."""

import hashlib
import uuid
from contextlib import contextmanager
from copy import copy
from functools import cache
from unittest import mock

import pycudnn
from pycudnn import Problem
from pycudnn._engine.search import new_kernels
from pycudnn._gpu.source import Source

LAYER = Problem((2, 8, 6, 8), (8, 1, 3, 3), dtype="bfloat16", padding=1, groups=8)
# Each fault has the text that marks its victims, and a macro that it changes.
RELU = "ACTIVATION identity", "ACTIVATION relu"
IN_ANY_SIZE, IN_SLICED = ("ANY_SIZE 1", *RELU), ("SLICES 1", *RELU)
IN_COPIES, IN_CAUSAL = ("copy.cu", "FROM BFloat16", "FROM Half"), ("causal_", "SILU 1", "SILU 0")


@cache
def _loaded(device, source):
    return type(device)._load(device, source)


@contextmanager
def new_compiler(device, fault=None, needs_verdicts=True):
    """Yields a list that gets the names of the kernels in each program that is verified."""
    release, verified, fault_in = uuid.uuid4(), [], new_kernels._fault_in

    def load(source):
        if fault and fault[0] in source.text:
            source = Source(source.name, source.text.replace(*fault[1:]))
        kernel = copy(_loaded(device, source))
        kernel.verdict_key = hashlib.sha256(f"{release}{source}".encode()).hexdigest() if needs_verdicts else None
        return kernel

    def listing(program, *arguments):
        verified.append(sorted(each.name for each in program.kernels))
        return fault_in(program, *arguments)

    pycudnn.clear_caches()
    with mock.patch.object(device, "_load", load), mock.patch.object(new_kernels, "_fault_in", listing):
        try:
            yield verified
        finally:
            pycudnn.clear_caches()
