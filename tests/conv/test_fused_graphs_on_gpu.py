"""The libraries' candidates that take the bias, the residual and the activation into their own kernel."""

import math
from dataclasses import replace
from functools import partial
from itertools import chain

import pytest

import pycudnn
from pycudnn import Options, Plan, Problem
from pycudnn._conv.families import matmul
from pycudnn._conv.families.cudnn import fused
from pycudnn._conv.task import lower
from pycudnn._engine.search.result import attempt
from pycudnn.problem import LAYOUTS
from tests.support.harness import check_program
from tests.support.oracle import Oracle

pytestmark = pytest.mark.gpu

DTYPES = ["float16", "bfloat16", "float32"]
WITH_TF32 = Options(allow_tf32=True)
EPILOGUES = {
    "bias": {"bias": True},
    "bias,relu": {"bias": True, "activation": "relu"},
    "bias,residual": {"bias": True, "residual": True},
    "bias,residual,relu": {"bias": True, "residual": True, "activation": "relu"},
    "residual": {"residual": True},
}


def layer(taps, dtype, epilogue, layout="channels_last"):
    shapes = (3, 64, 9, 12), (96, 64, taps, taps)
    return Problem(*shapes, dtype=dtype, layout=layout, padding=taps // 2, **EPILOGUES[epilogue])


def fused_trials(problem, gpu, compiled=False):
    """The first usable candidate of each engine, and of cuBLASLt."""
    task, trials = lower(problem), {}
    with gpu.current():
        for each in chain(matmul.propose_fused(task, gpu), fused.propose_rest(task, gpu)):
            kind = each.family == "graph" and each.name.split(",")[1]
            is_wanted = kind not in trials and each.slow_to_build == compiled
            if is_wanted and (trial := attempt(each, WITH_TF32, gpu)).program:
                trials[kind] = trial
                if compiled:
                    break
    assert trials, f"nothing fuses {problem}"
    return list(trials.values())


def check_trials(trials, problem, gpu, memory):
    for oracle in (Oracle(problem), Oracle(problem, alpha=-0.75)):
        for trial in trials:
            check_program(trial.program, trial.result.name, oracle, gpu, memory, trial.is_coarse)


@pytest.mark.quick_when(layout="channels_last", dtype="bfloat16", epilogue="bias,residual,relu")
@pytest.mark.parametrize("epilogue", EPILOGUES)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("taps", "layout"), [(1, "channels_last"), *((3, each) for each in LAYOUTS)])
def test_every_engine_is_right_in_a_plain_call_and_with_alpha(gpu, memory, taps, layout, dtype, epilogue):
    problem = layer(taps, dtype, epilogue, layout)
    check_trials(fused_trials(problem, gpu), problem, gpu, memory)


@pytest.mark.parametrize("change", [{"activation": "silu"}, {"activation": "gelu"}, {"bias_dtype": "float32"}], ids=str)
def test_an_engine_that_is_compiled_at_run_time_is_right(gpu, memory, change):
    problem = replace(layer(3, "float16", "bias,residual"), **change)
    check_trials(fused_trials(problem, gpu, compiled=True), problem, gpu, memory)


def whole_numbers(torch, problem):
    """x, w, the bias and the residual. Every sum is exact in every dtype."""
    shapes = problem.x_shape, problem.w_shape, problem.w_shape[:1], problem.y_shape
    tensors = (torch.randint(-1, 2, shape, device="cuda", dtype=getattr(torch, problem.dtype)) for shape in shapes)
    return [each.contiguous(memory_format=torch.channels_last) if each.ndim == 4 else each for each in tensors]


def assert_exact(torch, actual, problem, x, w, bias, residual, alpha=1.0, old=0.0):
    arrays = (each.double().cpu().numpy() for each in (x, w, bias))
    expected = alpha * torch.from_numpy(pycudnn.reference.conv(*arrays, padding=problem.padding))
    expected += residual.cpu() if problem.residual else 0
    expected = getattr(torch.nn.functional, problem.activation)(expected) if problem.activation else expected
    torch.testing.assert_close(actual.double().cpu(), expected + old, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("activation", ["relu", "relu6"])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("taps", [1, 3])
def test_a_nan_passes_through_every_engine(gpu, torch, taps, dtype, activation):
    problem = replace(layer(taps, dtype, "bias,residual,relu"), activation=activation)
    x, _, bias, residual = operands = whole_numbers(torch, problem)
    x[0, 5, 4, 4] = bias[7] = residual[2, 9, 0, 0] = math.nan
    y = Plan(problem, WITH_TF32)(*operands)
    assert_exact(torch, y, problem, *operands)
    for trial in fused_trials(problem, gpu):
        # Winograd's method spreads a NaN over its tile.
        pinned = Plan(problem, replace(WITH_TF32, algorithm=trial.result.name))(*operands)
        assert pinned[y.isnan()].isnan().all(), trial.result.name


@pytest.mark.quick_when(epilogue="bias,residual,relu")
@pytest.mark.parametrize("epilogue", ["bias", "bias,residual", "bias,residual,relu"])
@pytest.mark.parametrize("taps", [1, 3])
def test_calls_that_are_not_plain_and_a_capture(torch, taps, epilogue):
    problem = layer(taps, "bfloat16", epilogue)
    x, w, bias, residual = whole_numbers(torch, problem)
    given = {"residual": residual if problem.residual else None, "activation": problem.activation}
    conv = partial(pycudnn.conv, x, w, padding=problem.padding, **given)
    check = partial(assert_exact, torch, problem=problem, x=x, w=w, bias=bias, residual=residual)

    check(conv(torch.cat([bias[:1], bias])[1:]))
    check(conv(bias, alpha=-2.0), alpha=-2.0)
    check(conv(bias, beta=3.0, out=torch.ones_like(residual)), old=3.0)
    check(conv(bias))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = conv(bias)
    for tensor in (x, bias, residual):
        tensor.neg_()
    graph.replay()
    check(y)


@pytest.mark.parametrize("epilogue", ["bias", "bias,residual"])
@pytest.mark.parametrize("taps", [1, 3])
def test_the_untimed_choice_is_one_launch(taps, epilogue):
    assert len(Plan(layer(taps, "float16", epilogue))._choice.program.plain_launches) == 1
