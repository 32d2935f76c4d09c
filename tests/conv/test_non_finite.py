"""With finite weights, our kernels give a NaN or an infinity just where the float64 reference does."""

import math

import pytest

import pycudnn
from pycudnn.problem import LAYOUTS, PASSES
from tests.support.checks import check_family
from tests.support.non_finite import KERNELS, check_non_finite
from tests.support.problems import patchify_problem, pointwise_problem

SPECIALISED = pycudnn.Options(specialize="now")


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.seeds(3, gpu=24)
def test_nan_and_inf_reach_only_the_results_that_they_are_terms_of(target, kernel, seed):
    check_non_finite(kernel, seed, *target)


@pytest.mark.gpu
@pytest.mark.quick
@pytest.mark.parametrize("kernel", KERNELS)
def test_a_sample_of_each_kernel(gpu, memory, kernel):
    check_non_finite(kernel, 25, gpu, memory)


@pytest.mark.gpu
@pytest.mark.parametrize("draw", [pointwise_problem, patchify_problem])
@pytest.mark.seeds(18)
def test_matrix_products_keep_nan_and_inf_in_place(gpu, memory, draw, seed):
    check_family(draw(seed), seed, "matmul", gpu, memory, non_finite=("x", "dy"))


@pytest.mark.gpu
@pytest.mark.quick
@pytest.mark.parametrize("channels_last", [False, True])
def test_a_nan_under_a_large_filter_reaches_its_window(torch, channels_last):
    x = torch.randn(32, 128, 56, 56, dtype=torch.bfloat16, device="cuda")
    x = x.contiguous(memory_format=torch.channels_last if channels_last else torch.contiguous_format)
    w = torch.randn(128, 1, 7, 7, dtype=torch.bfloat16, device="cuda")
    x[5, 9, 10, 12] = math.nan
    window = torch.zeros_like(x, dtype=torch.bool)
    window[5, 9, 7:14, 9:16] = True
    assert torch.equal(pycudnn.conv(x, w, padding=3, groups=128, options=SPECIALISED).isnan(), window)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("direction", PASSES)
@pytest.mark.parametrize(("w_shape", "stride"), [((128, 1, 7, 7), 1), ((128, 1, 3, 3), 2), ((128, 4, 3, 3), 2)])
def test_the_default_kernel_of_a_whole_layer_keeps_infinities_in_place(torch, w_shape, stride, direction, layout):
    from tools.bench.measuring import in_float64, operand_sets, pycudnn_call  # It needs torch.

    geometry = {"stride": stride, "padding": w_shape[2] // 2, "groups": 128 // w_shape[1]}
    problem = pycudnn.Problem(
        (32, 128, 55, 55), w_shape, dtype="bfloat16", layout=layout, direction=direction, **geometry
    )
    operands = operand_sets(problem)[0]
    for name in operands.keys() & {"x", "dy"}:
        operands[name][3, ::3, 0, 0], operands[name][-1, ::5, -1, -1] = math.inf, -math.inf
    name = list(operands)[-1]
    pycudnn_call(problem, SPECIALISED)(operands)
    expected = in_float64(problem, name, operands)
    torch.testing.assert_close(operands[name].double(), expected, rtol=2**-7, atol=0.05, equal_nan=True)
