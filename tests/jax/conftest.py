from functools import partial

import numpy as np
import pytest

from pycudnn._conv.operation import Convolution


def _by_reference(problem, first, second, shape):
    import jax

    operation = Convolution(problem)
    (output,), order = operation.operands.outputs, np.arange(first.ndim)
    if problem.layout == "channels_last":
        order[1:] = np.roll(order[1:], -1)

    def compute(*arrays):
        values = (np.asarray(each, np.float64).transpose(np.argsort(order)) for each in arrays)
        inputs = dict(zip(operation.operands.inputs, values, strict=True))
        return operation.reference(output, inputs).transpose(order).astype(problem.dtype)

    return jax.pure_callback(compute, jax.ShapeDtypeStruct(shape, first.dtype), first, second)


@pytest.fixture
def as_for_cuda(monkeypatch):
    """Lowers for the CPU as for CUDA, where no plan is faster than XLA."""
    import jax
    from jax.interpreters import mlir

    from pycudnn.jax import _lowering, _primitive

    monkeypatch.setattr(_lowering, "_call_for", lambda _: None)
    mlir.register_lowering(_primitive.conv_p, _lowering.lower_for_cuda, platform="cpu")
    with jax.default_device(jax.devices("cpu")[0]):
        yield
    mlir.register_lowering(_primitive.conv_p, _lowering.lower_to_lax, platform="cpu")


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
