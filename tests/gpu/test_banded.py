"""What is particular to the tensor-core kernel for large depthwise filters. test_kernels.py checks its values."""

import math

import pytest

import pycudnn
from pycudnn import Options, Plan, Problem
from pycudnn.problem import LAYOUTS, PASSES

IMAGES = (32, 256, 28, 28)
SPECIALISED = Options(specialize="now")
CUDA_CORES = Options(algorithm="depthwise", allow_banded=False, specialize="now")


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("direction", PASSES)
@pytest.mark.parametrize(
    ("dtype", "x_shape", "taps"),
    [("bfloat16", IMAGES, 7), ("float16", IMAGES, 7), ("bfloat16", IMAGES, 29), ("bfloat16", (2, 256, 16, 28, 28), 5)],
)
def test_it_is_the_default_and_as_precise_as_the_cuda_cores(torch, dtype, x_shape, taps, direction, layout):
    from tools.measuring import in_float64, operand_sets, pycudnn_call  # It needs torch.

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


@pytest.mark.parametrize("channels_last", [False, True])
def test_a_nan_stays_in_the_rows_that_it_reaches_or_on_request_in_its_window(torch, channels_last):
    x = torch.randn(32, 256, 28, 28, dtype=torch.bfloat16, device="cuda")
    x = x.contiguous(memory_format=torch.channels_last if channels_last else torch.contiguous_format)
    w = torch.randn(256, 1, 7, 7, dtype=torch.bfloat16, device="cuda")
    x[5, 9, 10, 12] = math.nan
    window = torch.zeros_like(x, dtype=torch.bool)
    window[5, 9, 7:14, 9:16] = True
    assert torch.equal(pycudnn.conv(x, w, padding=3, groups=256, options=CUDA_CORES).isnan(), window)
    spread = pycudnn.conv(x, w, padding=3, groups=256, options=SPECIALISED).isnan()
    assert spread[window].all()
    assert torch.equal(spread.any(3), window.any(3))


@pytest.mark.parametrize("depth", [0, 15])
def test_a_nan_at_the_end_of_a_volume_keeps_out_of_the_next_one_in_the_ring(torch, depth):
    x = torch.randn(6, 64, 16, 56, 56, dtype=torch.bfloat16, device="cuda")
    w = torch.randn(64, 1, 5, 5, 5, dtype=torch.bfloat16, device="cuda")
    x[3, 9, depth, 10, 12] = math.nan
    rows = torch.zeros(x.shape[:4], dtype=torch.bool, device="cuda")
    rows[3, 9, max(depth - 2, 0) : depth + 3, 8:13] = True
    assert torch.equal(pycudnn.conv(x, w, padding=2, groups=64, options=SPECIALISED).isnan().any(4), rows)
