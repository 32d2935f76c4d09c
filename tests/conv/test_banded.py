"""What is particular to the tensor-core kernel for large depthwise filters. test_kernels.py checks its values."""

import math

import pytest

from pycudnn import Options, Plan, Problem
from pycudnn.problem import LAYOUTS, PASSES

pytestmark = pytest.mark.gpu

IMAGES = (32, 256, 28, 28)
SPECIALISED = Options(specialize="now")
CUDA_CORES = Options(algorithm="depthwise", allow_banded=False, specialize="now")


@pytest.mark.quick_when(dtype="float16", direction="forward", layout="channels_last")
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("direction", PASSES)
@pytest.mark.parametrize(
    ("dtype", "x_shape", "taps"),
    [("bfloat16", IMAGES, 7), ("float16", IMAGES, 7), ("bfloat16", IMAGES, 29), ("bfloat16", (2, 256, 16, 28, 28), 5)],
)
def test_it_is_the_default_and_as_precise_as_the_cuda_cores(torch, dtype, x_shape, taps, direction, layout):
    from tools.bench.measuring import in_float64, operand_sets, pycudnn_call  # It needs torch.

    shapes = x_shape, (256, 1, *[taps] * (len(x_shape) - 2))
    problem = Problem(*shapes, dtype=dtype, layout=layout, direction=direction, padding=taps // 2, groups=256)
    operands = operand_sets(problem)[0]
    name = list(operands)[-1]
    expected, errors = in_float64(problem, name, operands), {}
    for options in (SPECIALISED, CUDA_CORES):
        operands[name].fill_(math.nan)
        pycudnn_call(problem, options)(operands)
        errors[Plan(problem, options).algorithm] = (operands[name] - expected).square().mean().sqrt().item()
    (banded, error), (other, other_error) = errors.items()
    assert (banded.startswith("depthwise:banded,"), other.startswith("depthwise:banded,")) == (True, False)
    # Both round a float32 sum once, so they differ only where that sum is next to a tie.
    assert error <= 1.001 * other_error
