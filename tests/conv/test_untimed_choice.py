"""Where the untimed choice keeps to cuDNN's first engine, which PyTorch runs, on the described H100."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from pycudnn import Options, Problem
from pycudnn._conv.families import grouped, matmul, propose
from pycudnn._conv.families.cudnn import graph
from pycudnn._conv.operation import Convolution
from pycudnn._conv.task import lower
from pycudnn._core.checks import INT64_MAX
from pycudnn._engine.candidate import Tier
from pycudnn._engine.search import choose
from pycudnn._gpu.device import described_h100
from pycudnn.problem import LAYOUTS, PASSES


def chosen(problem, **options):
    return choose(Convolution(problem), Options(allow_tf32=True, **options), described_h100(), None).name


def cudnns_first(problem):
    return next(graph.in_cudnns_order(lower(problem), described_h100())).name


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_huge_filter_gradient_is_not_widened(layout):
    shapes = (6, 48, 160, 160, 160), (96, 48, 3, 3, 3)
    problem = Problem(*shapes, dtype="float16", layout=layout, direction="backward_filter", stride=2, padding=1)
    assert chosen(problem, workspace_limit=INT64_MAX) == cudnns_first(problem)


@pytest.mark.parametrize("direction", PASSES)
@pytest.mark.parametrize(("x_shape", "suffix"), [((48, 96, 256, 256), ",batch=16"), ((1, 96, 3072, 1024), ",slabs=3")])
def test_a_large_layer_is_cut_up_only_if_it_needs_too_much_workspace(x_shape, suffix, direction):
    problem = Problem(x_shape, (96, 96, 3, 3), dtype="float32", direction=direction, padding=1)
    assert chosen(problem).endswith(suffix)
    assert chosen(problem, workspace_limit=INT64_MAX) == cudnns_first(problem)


@pytest.mark.parametrize("rows", [2, 7, 200])
def test_a_pointwise_fallback_needs_no_more_scratch_than_its_operands(monkeypatch, rows):
    """cuBLASLt ranks nothing without a GPU, so a call is made up."""
    monkeypatch.setattr(matmul, "_ranked_calls", lambda *_: [SimpleNamespace(workspace_bytes=0)])
    task = lower(Problem((256, 1024, rows, 7), (2048, 1024, 1, 1), dtype="bfloat16", direction="backward_filter"))
    candidate = next(propose(task, described_h100(), tier=Tier.GENERIC))
    assert candidate.family == "matmul"
    assert candidate.build().workspace_bytes <= task.x.nbytes + task.y.nbytes


def test_the_filter_gradient_of_one_sample_is_one_product(monkeypatch):
    monkeypatch.setattr(matmul, "_ranked_calls", lambda *_: [SimpleNamespace(workspace_bytes=0)])
    task = lower(Problem((1, 96, 40, 40), (256, 96, 1, 1), dtype="bfloat16", direction="backward_filter"))
    assert len(next(matmul.propose(task, described_h100())).build().plain_launches) == 1


def groups_of(width, direction, stride=1):
    shapes = (64, 16 * width, 20, 20), (16 * width, width, 3, 3)
    geometry = {"stride": stride, "padding": 1, "groups": 16}
    return Problem(*shapes, dtype="bfloat16", layout="channels_last", direction=direction, **geometry)


@pytest.mark.parametrize(
    "problem",
    [
        groups_of(16, "forward", stride=2),
        groups_of(32, "forward", stride=2),
        groups_of(32, "backward_filter"),
        groups_of(16, "backward_filter", stride=2),
        Problem((8, 96, 128, 128), (3, 96, 1, 1), dtype="bfloat16", direction="backward_data"),
        Problem((4, 24, 200, 200), (48, 24, 2, 2), dtype="float32", stride=2),
        Problem((4, 96, 100, 100), (3, 96, 3, 3), dtype="float32", padding=1, bias=True),
        Problem((32, 24, 100, 100), (48, 24, 3, 3), dtype="bfloat16", padding=1, bias=True),
        Problem((2, 3, 96, 96), (192, 3, 2, 2), dtype="float32", stride=2),
    ],
)
def test_cudnn_keeps_the_layers_where_it_is_faster(problem):
    assert chosen(problem) == cudnns_first(problem)


@pytest.mark.parametrize(
    "problem",
    [
        groups_of(24, "forward", stride=2),
        groups_of(32, "backward_data", stride=2),
        replace(groups_of(32, "forward", stride=2), bias=True),
        replace(groups_of(32, "backward_filter"), dw_dtype="float32"),
        replace(groups_of(32, "backward_filter"), layout="contiguous"),
    ],
)
def test_our_kernels_keep_the_groups_for_which_cudnn_needs_more_passes(problem):
    assert grouped.wins(lower(problem), described_h100().limits)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("x_shape", [(4, 256, 128, 128), (16, 128, 64, 64), (16, 32, 64, 64)])
def test_a_bias_does_not_change_the_kernel_of_a_large_filter(x_shape, dtype):
    problem = Problem(x_shape, (64, x_shape[1], 5, 5), dtype=dtype, layout="channels_last", padding=2, bias=True)
    assert chosen(problem).partition(",k")[2] == cudnns_first(problem).partition(",k")[2]
