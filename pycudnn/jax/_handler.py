"""Hands plans to the handler in xla.c, and makes the calls that XLA passes to it."""

import ctypes
import hashlib
from collections.abc import Mapping, Sequence
from ctypes import c_uint64
from functools import cache

import jax
import numpy as np

from pycudnn._gpu import native
from pycudnn.plan import Plan

TARGET = "pycudnn_conv"


class Call:
    """Holds a problem's plan for each device. The handler keeps them for good, since XLA may run them at any time."""

    def __init__(self, plans: Mapping[int, Plan]) -> None:
        library, first = native.require(), next(iter(plans.values()))
        self._algorithm = first.algorithm
        self._workspace_bytes = max(plan.workspace_bytes for plan in plans.values())
        # Every process gives a pass the same key, since they share programs in a cluster and through JAX's cache.
        self._key = int.from_bytes(hashlib.sha256(repr((first.problem, self._workspace_bytes)).encode()).digest()[:7])
        _register()
        for device, plan in plans.items():
            entry = (c_uint64 * 4)(self._key, device, plan.native.context)
            # XLA's threads may outlast Python's shutdown, so this reference is never dropped.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object((entry, plan.native)))
            library.pycudnn_xla_add(entry)

    def __call__(self, inputs: Sequence[jax.Array], shapes: Sequence[Sequence[int]]) -> Sequence[jax.Array]:
        """Emits the custom call. XLA provides the workspace, as a last result that is dropped."""
        results = [jax.ShapeDtypeStruct(each, inputs[0].dtype) for each in shapes]
        call = jax.ffi.ffi_call(TARGET, [*results, jax.ShapeDtypeStruct((self._workspace_bytes,), np.uint8)])
        return list(call(*inputs, algorithm=self._algorithm, key=np.uint64(self._key))[:-1])


@cache
def _register() -> None:
    jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(native.require().pycudnn_xla_handler), platform="CUDA")
