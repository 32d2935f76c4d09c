"""Layers that strain the workspace or the memory."""

import pytest

from pycudnn import Options, Plan, Problem
from pycudnn._core.checks import INT64_MAX
from pycudnn.problem import PASSES
from tests.support.whole_numbers import WholeNumbers

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("dtype", ["float16", pytest.param("float32", marks=pytest.mark.quick)])
@pytest.mark.parametrize("direction", PASSES)
def test_a_sample_too_large_for_the_workspace_is_right_in_slabs(most_of_the_gpu, direction, dtype):
    shapes = (1, 96, 1537 * (2 if dtype == "float16" else 1), 2048), (80, 96, 3, 3)
    problem = Problem(*shapes, dtype=dtype, direction=direction, stride=2, padding=1)
    options = Options(allow_tf32=True)
    assert ",slabs=" in Plan(problem, options).algorithm
    assert WholeNumbers(problem, "cuda").fault(options) == ""


def test_a_huge_filter_gradient_is_right_in_one_call(most_of_the_gpu):
    shapes = (6, 48, 160, 160, 160), (96, 48, 3, 3, 3)
    problem = Problem(*shapes, dtype="float16", direction="backward_filter", stride=2, padding=1)
    options = Options(workspace_limit=INT64_MAX)
    assert "batch=" not in Plan(problem, options).algorithm
    assert WholeNumbers(problem, "cuda").fault(options) == ""


@pytest.mark.quick
def test_a_pointwise_layer_of_many_sizes_takes_at_most_twice_the_memory_of_torch(torch):
    import pycudnn.torch

    def peak(rows):
        x, dy = (torch.randn(256, channels, rows, 7, device="cuda", dtype=torch.bfloat16) for channels in (1024, 2048))
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        torch.nn.grad.conv2d_weight(x, (2048, 1024, 1, 1), dy)
        return torch.cuda.max_memory_allocated() - before

    torchs = max(map(peak, range(2, 8)))
    with pycudnn.torch.enable():
        assert max(map(peak, range(2, 8))) <= 2 * torchs


@pytest.mark.parametrize("direction", PASSES)
def test_a_huge_narrow_layer_is_right_in_slices(most_of_the_gpu, direction):
    problem = Problem((360, 48, 256, 256), (48, 48, 3, 3), dtype="bfloat16", direction=direction, padding=1)
    assert ",batch=" in Plan(problem).algorithm
    assert WholeNumbers(problem, "cuda").fault(Options()) == ""
