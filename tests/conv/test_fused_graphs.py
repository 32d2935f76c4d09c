"""The libraries' candidates that take the bias, the residual and the activation into their own kernel."""

import json
import math
from dataclasses import replace
from functools import partial
from itertools import chain
from types import SimpleNamespace
from unittest import mock

import pytest

import pycudnn
from pycudnn import Options, Plan, Problem, cudnn
from pycudnn._conv.families import matmul
from pycudnn._conv.families.cudnn import errata, fused
from pycudnn._conv.operation import Convolution
from pycudnn._conv.task import lower
from pycudnn._engine.search import choose
from pycudnn._engine.search.result import attempt
from pycudnn._gpu.device import described_h100
from pycudnn._gpu.launch.program import WORKSPACE, Slot
from pycudnn._gpu.launch.routines import GraphCall
from pycudnn.problem import LAYOUTS
from tests.conv.test_planning import described
from tests.support.harness import check_program
from tests.support.oracle import Oracle
from tests.support.simulated_gpu import simulated_gpu

LAYER = Problem((32, 64, 28, 28), (64, 64, 3, 3), dtype="float16", layout="channels_last", padding=1, bias=True)
POINTWISE = replace(LAYER, w_shape=(128, 64, 1, 1), padding=0)


def chosen(problem, **options):
    pycudnn.clear_caches()
    return choose(Convolution(problem), Options(**options), described_h100(), None)


def fused_results(problem, **options):
    results = pycudnn.search(problem, Options(**options), device="described-h100")
    return [each for each in results if ":fused," in each.name]


def slots(launch):
    return [each.name for each in launch.arguments if isinstance(each, Slot)]


@pytest.mark.parametrize("residual", [False, True])
def test_a_plain_call_is_one_launch_and_any_other_ends_in_our_kernel(residual):
    name, program, *_ = chosen(replace(LAYER, residual=residual))
    (launch,) = program.plain_launches
    assert name.startswith("graph:fused,engine")
    assert slots(launch) == ["x", "w", *["residual"] * residual, "bias", "y", "workspace"]
    (convolution,) = (each for each in program.launches if isinstance(each.routine, GraphCall))
    assert not {"bias", "residual"} & set(slots(convolution))
    assert {"alpha", "bias"} <= set(slots(program.launches[-1]))
    assert chosen(replace(LAYER, residual=residual), algorithm=name).name == name


def test_a_residual_without_a_bias_gets_one_of_zeros():
    zeroing, fused = chosen(replace(LAYER, bias=False, residual=True)).program.plain_launches
    assert slots(fused) == ["x", "w", "residual", "workspace", "y", "workspace"]
    assert fused.arguments[3] in zeroing.arguments


@pytest.mark.parametrize("bias", [False, True])
def test_a_new_shape_takes_one_graph_one_engine_and_one_plan(bias):
    with (
        mock.patch.object(cudnn, "Graph", wraps=cudnn.Graph) as graphs,
        mock.patch.object(cudnn.Engine, "__init__", autospec=True, side_effect=cudnn.Engine.__init__) as engines,
        mock.patch.object(cudnn, "Plan", wraps=cudnn.Plan) as plans,
    ):
        chosen(replace(LAYER, bias=bias))
    assert (graphs.call_count, engines.call_count, plans.call_count) == (1, 1, 1)


@pytest.mark.parametrize(
    "change",
    [
        {"activation": "silu"},
        {"activation": "relu6"},
        {"bias_dtype": "float32"},
        {"groups": 2, "w_shape": (64, 32, 3, 3)},
    ],
    ids=str,
)
def test_the_untimed_choice_fuses_only_what_has_a_fast_precompiled_engine(change):
    problem = replace(LAYER, **change)
    bare = replace(problem, bias=False, bias_dtype=None, activation=None)
    assert chosen(problem).name == chosen(bare).name


@pytest.mark.parametrize(
    "change",
    [
        {"bias": False},
        {"accumulate": True},
        {"scaled": True},
        {"dtype": "float64"},
        {"activation": "hardswish"},
        {"transposed": True},
        {"direction": "backward_filter"},
    ],
    ids=str,
)
def test_nothing_is_fused_where_no_call_would_gain(change):
    assert not fused_results(replace(LAYER, **change))


def test_float32_is_fused_on_tensor_cores_only_under_allow_tf32():
    problem = replace(LAYER, dtype="float32")
    coarse = chosen(problem, allow_tf32=True)
    assert coarse.is_coarse
    assert {each.name: each.status for each in fused_results(problem)}[coarse.name] == "precision"
    assert not chosen(problem).is_coarse


def test_each_slice_of_a_huge_batch_has_its_own_part_of_the_residual():
    name, program, *_ = chosen(replace(LAYER, x_shape=(512, 64, 224, 224), residual=True))
    assert name.startswith("graph:fused,")
    size = int(name.rpartition("batch=")[2])
    starts = range(0, 512 * 64 * 224 * 224 * 2, size * 64 * 224 * 224 * 2)
    expected = [(Slot("residual", start), Slot("bias"), Slot("y", start)) for start in starts]
    assert [each.arguments[2:5] for each in program.plain_launches] == expected


def test_a_rule_against_any_forward_engine_blocks_the_fused_ones(monkeypatch, tmp_path):
    (file := tmp_path / "errata.json").write_text(json.dumps({"rules": [{"operation": "ConvFwd", "engine": 1}]}))
    monkeypatch.setenv("CUDNN_ERRATA_JSON_FILE", str(file))
    assert {each.status for each in fused_results(LAYER)} == {"blocked"}


@pytest.mark.parametrize(
    ("version", "arch", "calls_cublas", "is_blocked"),
    [
        ((9, 23, 1), 90, False, True),
        ((9, 24), 90, True, False),
        ((9, 24), 120, True, True),
        ((9, 24), 120, False, False),
    ],
)
def test_our_errata_hold_for_every_fused_engine_that_they_could_mean(version, arch, calls_cublas, is_blocked):
    assert bool(errata.objection_to_fused(lower(LAYER), version, arch, calls_cublas)) == is_blocked


def test_a_stored_fused_winner_serves_its_own_epilogue_and_the_best_unfused_one_the_others(tmp_path):
    problem, stored = replace(LAYER, residual=True), Options(search="stored", store=tmp_path)
    fused, unfused = fused_results(problem)[1].name, chosen(replace(LAYER, bias=False)).name
    with simulated_gpu() as device:
        device.times = {fused: 1.0, unfused: 2.0}
        assert Plan(problem, Options(search="exhaustive", store=tmp_path), device=0).algorithm == fused
        assert Plan(problem, stored, device=0).algorithm == fused
        for other in (LAYER, replace(LAYER, bias=False), replace(problem, activation="silu")):
            assert Plan(other, stored, device=0).algorithm == pycudnn.search(other, stored, device=0)[0].name == unfused
    assert len(list(tmp_path.iterdir())) == 1


def test_the_search_of_a_bare_layer_serves_one_with_an_epilogue(tmp_path):
    with simulated_gpu():
        timed = Plan(replace(LAYER, bias=False), Options(search="exhaustive", store=tmp_path), device=0)
        stored = Plan(replace(LAYER, residual=True), Options(search="stored", store=tmp_path), device=0)
    assert stored.algorithm == timed.algorithm


@pytest.fixture
def products(monkeypatch):
    """cuBLASLt ranks nothing without a GPU. In its place there is one call for each task, which tells that task."""

    def ranked_calls(device, tf32, may_split, task):
        return [SimpleNamespace(task=task, workspace_bytes=0)]

    monkeypatch.setattr(matmul, "_ranked_calls", ranked_calls)
    yield
    pycudnn.clear_caches()


def test_a_product_adds_the_residual_in_a_plain_call_only(products):
    name, program, *_ = chosen(problem := replace(POINTWISE, residual=True))
    (fused,), (bare, *_, finish) = program.plain_launches, program.launches
    assert name == "matmul:fused,rank0,split"
    assert (fused.routine.task, bare.routine.task) == (lower(problem), lower(problem).bare)
    assert slots(fused) == ["w", "x", "y", "bias", "residual", "workspace"]
    assert bare.arguments[3:] == (0, 0, WORKSPACE)
    assert {"alpha", "bias", "residual"} <= set(slots(finish))


@pytest.mark.parametrize(
    "change",
    [{"layout": "contiguous"}, {"w_shape": (12, 64, 1, 1)}, {"activation": "silu"}, {"bias_dtype": "float32"}],
    ids=str,
)
def test_a_product_is_not_fused_where_cublaslt_cannot_or_is_slow(products, change):
    assert not list(matmul.propose_fused(lower(replace(POINTWISE, residual=True, **change)), described_h100()))


@pytest.mark.parametrize("arch", [80, 90])
def test_a_librarys_relu_is_used_only_where_it_is_known_to_pass_a_nan_on(products, arch):
    for problem in (LAYER, POINTWISE):
        name = choose(Convolution(replace(problem, activation="relu")), Options(), described(arch), None).name
        assert (":fused," in name) == (arch == 90)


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


@pytest.mark.gpu
@pytest.mark.quick_when(layout="channels_last", dtype="bfloat16", epilogue="bias,residual,relu")
@pytest.mark.parametrize("epilogue", EPILOGUES)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("taps", "layout"), [(1, "channels_last"), *((3, each) for each in LAYOUTS)])
def test_every_engine_is_right_in_a_plain_call_and_with_alpha(gpu, memory, taps, layout, dtype, epilogue):
    problem = layer(taps, dtype, epilogue, layout)
    check_trials(fused_trials(problem, gpu), problem, gpu, memory)


@pytest.mark.gpu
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


@pytest.mark.gpu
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


@pytest.mark.gpu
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


@pytest.mark.gpu
@pytest.mark.parametrize("epilogue", ["bias", "bias,residual"])
@pytest.mark.parametrize("taps", [1, 3])
def test_the_untimed_choice_is_one_launch(taps, epilogue):
    assert len(Plan(layer(taps, "float16", epilogue))._choice.program.plain_launches) == 1
