from functools import partial
from unittest import mock

import numpy as np
import pytest

from pycudnn._conv.operation import Convolution


def _by_reference(problem, inputs, shapes):
    import jax

    operation, order = Convolution(problem), np.arange(inputs[0].ndim)
    if problem.layout == "channels_last":
        order[1:] = np.roll(order[1:], -1)

    def compute(*arrays):
        values = (np.asarray(each, np.float64).transpose(np.argsort(order)) for each in arrays)
        results = operation.results(dict(zip(operation.operands.inputs, values, strict=True)), 1.0)
        return [each.transpose(order).astype(problem.dtype) for each in results.values()]

    return jax.pure_callback(compute, [jax.ShapeDtypeStruct(each, inputs[0].dtype) for each in shapes], *inputs)


@pytest.fixture
def as_for_cuda(monkeypatch):
    """Lowers for the CPU as for CUDA, where no plan is faster than XLA."""
    import jax
    from jax.interpreters import mlir

    from pycudnn.jax import _lowering, _primitive

    monkeypatch.setattr(_lowering, "_call_for", lambda _: None)
    with mock.patch.dict(mlir._platform_specific_lowerings["cpu"]), jax.default_device(jax.devices("cpu")[0]):
        _primitive.use_kernels_on("cpu")
        yield


@pytest.fixture
def served(as_for_cuda, monkeypatch):
    """Puts the reference in the place of every plan, and lists the problems that it gets."""
    from pycudnn.jax import _lowering

    problems = []

    def call_for(problem):
        problems.append(problem)
        return partial(_by_reference, problem)

    monkeypatch.setattr(_lowering, "_call_for", call_for)
    return problems
