"""What real cuDNN plans and NVRTC compiles for a described H100."""

import itertools
import json
import re
import subprocess
import sys
from dataclasses import replace

import pytest

import pycudnn
from pycudnn import Options, Problem
from pycudnn._conv import families
from pycudnn._conv.families import depthwise, grouped, propose
from pycudnn._conv.families.compiling import without_spills
from pycudnn._conv.families.cudnn import errata
from pycudnn._conv.families.depthwise import any_size
from pycudnn._conv.families.depthwise.banded import all_bandings, ranked_bandings
from pycudnn._conv.families.depthwise.choice import all_tilings, ranked_tilings
from pycudnn._conv.operation import Convolution
from pycudnn._conv.task import lower
from pycudnn._engine.family import FAMILIES
from pycudnn._engine.search import choose
from pycudnn._gpu.device import DescribedDevice, described_h100
from pycudnn.problem import DIRECTIONS, LAYOUTS, PASSES
from tests.support.problems import random_problem
from tests.support.simulated_gpu import simulated_gpu
from tools.data.layers import LAYERS, kind_of, read_layers

DENSE = Problem((32, 64, 28, 28), (64, 64, 3, 3), dtype="float32", padding=1)


def search(problem, **options):
    return pycudnn.search(problem, Options(**options), device="described-h100")


def described(arch, shared_bytes=None):
    facts = json.loads(described_h100()._description) | {"deviceVer": 10 * arch}
    return DescribedDevice(json.dumps(facts | ({"maxSharedMemoryPerBlockOptin": shared_bytes} if shared_bytes else {})))


def statuses(problem, **options):
    return {result.name: result.status for result in search(problem, algorithm="graph", **options)}


@pytest.mark.seeds(96)
def test_the_graph_api_plans_any_problem(seed):
    best = search(random_problem(seed, depthwise=False), algorithm="graph")[0]
    assert (best.family, best.status, best.time_us) == ("graph", "ok", None)


@pytest.mark.parametrize("direction", PASSES)
@pytest.mark.parametrize(("dtype", "layout"), [("bfloat16", "channels_last"), ("float32", "contiguous")])
def test_every_benchmark_layer_has_its_family(dtype, layout, direction):
    for _, layer in read_layers(LAYERS):
        problem = replace(layer, dtype=dtype, layout=layout, direction=direction)
        if grouped.wins(lower(problem), described_h100().limits):
            assert kind_of(problem) in ("dense", "grouped")
            usable = (each for each in propose(lower(problem), described_h100()) if not each.objection)
            assert next(usable).family == "grouped"
        elif kind_of(problem) in ("dense", "grouped"):
            assert choose(Convolution(problem), Options(), described_h100(), None).name.partition(":")[0] == "graph"
        else:
            assert ranked_tilings(lower(problem), described_h100().limits)


@pytest.mark.parametrize("arch", [75, 90])
@pytest.mark.seeds(12)
def test_the_default_tiling_compiles_without_spills(seed, arch):
    device = described(arch)
    task = lower(random_problem(2 * seed + arch % 2, True, DIRECTIONS[:3], transposed=False, output_padding=0))
    kernel = without_spills(ranked_tilings(task, device.limits)[0], task.bias, device)
    assert (device.limits.arch, kernel.local_bytes) == (arch, 0)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("arguments", [{"bias": True}, {"direction": "backward", "need": (False, False, True)}])
def test_the_bias_and_its_gradient_compile_past_2_to_the_31_elements(arguments, layout):
    problem = Problem((1, 8, 2**14, 2**14), (8, 8, 1, 1), dtype="bfloat16", layout=layout, **arguments)
    assert "failed" not in {result.status for result in search(problem)}


def test_cudnn_gets_no_image_of_2_to_the_31_positions():
    results = search(Problem((1, 2, 2**31), (2, 2, 1), dtype="float16"), algorithm="graph")
    (whole,) = (each for each in results if ",slabs=" not in each.name)
    assert (whole.status, "has faulted" in whole.reason) == ("unsupported", True)


def test_knobs_that_the_heuristics_do_not_list_can_be_pinned(monkeypatch):
    listed = [result for result in search(DENSE, algorithm="graph") if result.status == "ok"]
    expected = next(result for result in listed if re.fullmatch(r"graph:engine\d+(,k\d+=\d+)+", result.name))
    monkeypatch.setattr(families, "ORDER", [FAMILIES["graph"].offering(lambda *_: ())])
    assert search(DENSE, algorithm=expected.name) == [expected]
    assert [result.status for result in search(DENSE, algorithm="graph:engine999")] == ["unsupported"]


def large_filter(batch=128, taps=7, **arguments):
    arguments = {"dtype": "bfloat16", "padding": "same", "groups": 192} | arguments
    return Problem((batch, 192, 28, 28), (192, 1, taps, taps), **arguments)


@pytest.mark.parametrize(("taps", "narrowest"), [(5, 16), (7, 8)])
def test_only_a_large_filter_may_read_less_than_a_sector_of_channels(taps, narrowest):
    task = lower(large_filter(taps=taps, layout="channels_last"))
    assert min(each.block_channels for each in all_bandings(task, described_h100().limits)) == narrowest


@pytest.mark.parametrize("direction", ["forward", "backward_filter"])
def test_a_tile_that_nvrtc_does_not_unroll_is_not_ranked_but_can_be_pinned(direction):
    layer = Problem((16, 256, 33, 33), (256, 1, 9, 9), dtype="float32", padding=4, groups=256, direction=direction)
    task, device = lower(layer), described_h100()
    name = next(each.name for each in all_tilings(task, device.limits) if each.name.startswith("tiled,tile=1x2x11,"))
    assert all(each.thread.is_unrolled for each in ranked_tilings(task, device.limits))
    assert not any(each.thread.is_unrolled for each in all_tilings(task, device.limits) if each.name == name)
    assert [each.name for each in depthwise.FAMILY.rebuild(f"depthwise:{name}", task, device)] == [f"depthwise:{name}"]


def default_kinds(problem, device, **options):
    names = choose(Convolution(problem), Options(**options), device, None).name.split("+")
    return [name.partition(",")[0].removeprefix("depthwise:") for name in names]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("arch", "shared_bytes"), [(80, 163 << 10), (86, 99 << 10), (90, None)])
def test_tensor_cores_take_large_16_bit_filters_from_ampere_on(arch, shared_bytes, layout):
    assert (
        default_kinds(large_filter(direction="backward", layout=layout), described(arch, shared_bytes))
        == ["banded"] * 2
    )


def test_cuda_cores_keep_the_rest():
    assert default_kinds(large_filter(), described(75)) == ["tiled"]
    assert default_kinds(large_filter(), described_h100(), allow_banded=False) == ["tiled"]
    for other in ({"dtype": "float32"}, {"taps": 4}, {"stride": 2}, {"dilation": 2}):
        assert not ranked_bandings(lower(large_filter(**other)), described_h100().limits)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("direction", PASSES)
def test_every_filter_size_has_a_banding_and_batch_sizes_share_a_few(direction, layout):
    def best(**arguments):
        task = lower(large_filter(layout=layout, direction=direction, **arguments))
        return ranked_bandings(task, described_h100().limits)[0]

    assert len({best(taps=taps) for taps in range(5, 32)}) == 27
    assert len({best(batch=batch).source(1, False) for batch in range(1, 201)}) <= 4


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("direction", DIRECTIONS)
def test_batch_sizes_and_lengths_share_a_few_kernels(direction, layout):
    def kernels(shapes, w_shape):
        problems = (
            Problem(shape, w_shape, dtype="float16", layout=layout, direction=direction, groups=64) for shape in shapes
        )
        return {ranked_tilings(lower(problem), described_h100().limits)[0].source(1, False) for problem in problems}

    assert len(kernels(((n, 64, 14, 14) for n in range(1, 201)), (64, 1, 3, 3))) <= 4
    assert len(kernels(itertools.product((1, 7, 300), (64,), range(4, 9000, 41)), (64, 1, 4))) <= 6


def test_tensor_cores_take_float32_only_if_allowed():
    strict, allowed = statuses(DENSE), statuses(DENSE, allow_tf32=True)
    best_with_tf32 = next(iter(allowed))
    assert (allowed[best_with_tf32], strict[best_with_tf32]) == ("ok", "precision")
    assert "ok" in strict.values()


def test_nondeterministic_engines_can_be_ruled_out():
    problem = replace(DENSE, direction="backward_filter")
    varying = {result.name for result in search(problem) if not result.deterministic and result.status == "ok"}
    assert varying
    assert {statuses(problem, deterministic=True)[name] for name in varying} == {"nondeterministic"}


def test_the_workspace_limit_rules_engines_out():
    results = search(replace(DENSE, dtype="float16"), algorithm="graph", workspace_limit=1000)
    assert {result.workspace_bytes > 1000 for result in results if result.status == "workspace"} == {True}
    assert {result.workspace_bytes > 1000 for result in results if result.status == "ok"} == {False}


def test_a_blocked_engine_is_listed_but_cannot_be_pinned(monkeypatch):
    best = search(DENSE)[0].name
    engine = int(best.partition(",")[0].removeprefix("graph:engine"))
    monkeypatch.setattr(errata, "ERRATA", [errata.Erratum(engine, ("forward",), (9,), (10,), "a test says so")])
    assert statuses(DENSE)[best] == "blocked"
    with pytest.raises(pycudnn.NotSupportedError, match="a test says so"):
        choose(Convolution(DENSE), Options(algorithm=best), described_h100(), None)


@pytest.mark.parametrize(
    ("culprit", "direction", "rank", "version", "arch", "blocked"),
    [
        (23, "forward", 3, (9, 8, 0), 90, True),
        (23, "forward", 3, (9, 7, 1), 90, False),
        (23, "forward", 3, (9, 15, 0), 90, False),
        (23, "forward", 2, (9, 10, 2), 90, False),
        (23, "backward_data", 3, (9, 29, 0), 80, True),
        (5, "forward", 2, (9, 23, 1), 90, True),
        (5, "forward", 2, (9, 23, 0), 90, False),
        (58, "forward", 2, (9, 24, 0), 120, True),
        (58, "forward", 2, (9, 24, 0), 90, False),
        (63, "backward_filter", 2, (9, 24, 0), 120, True),
        ("fft", "backward_data", 2, (7, 4, 2), 70, True),
        ("fft", "backward_data", 2, (7, 6, 5), 70, False),
    ],
)
def test_errata_are_scoped(culprit, direction, rank, version, arch, blocked):
    task = lower(Problem((1, 2, *[8] * rank), (2, 2, *[3] * rank), dtype="float32", direction=direction, stride=2))
    assert (errata.objection(culprit, task, version, arch) is not None) == blocked


def test_importing_loads_no_cuda_library_and_no_torch():
    script = "import sys, pycudnn; print(*sys.modules); print(open('/proc/self/maps').read())"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert "pycudnn.functional" in loaded
    assert not {"torch", "cupy", "jax", "cuda.bindings", "typer"} & set(loaded.split())
    assert not any(name in loaded for name in ("libcuda", "libcudnn", "libnvrtc"))


def test_a_missing_gpu_is_an_error_not_a_fallback(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    script = """if True:
        import pytest
        from pycudnn import *
        x = View(256, (1, 1, 4), "float32")
        problem = Problem(x.shape, x.shape, dtype="float32")
        for call in (lambda: conv(x, x), lambda: Plan(problem), lambda: search(problem), cudnn.Handle):
            pytest.raises(UnavailableError, call).match("NVIDIA driver")
    """
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_a_pin_that_names_no_candidate_is_an_error_with_a_reason():
    problem = Problem((2, 8, 9, 9), (8, 1, 3, 3), dtype="float32", groups=8, direction="backward")
    with pytest.raises(pycudnn.NotSupportedError, match=r"no candidate has that name; .* joined by '\+'"):
        search(problem, algorithm="depthwise:general")


def test_the_error_where_nothing_applies_is_short():
    with simulated_gpu(), pytest.raises(pycudnn.NotSupportedError) as caught:
        pycudnn.Plan(
            replace(DENSE, padding=[(0, 2)] * 2, direction="backward_data"), Options(workspace_limit=0), device=0
        )
    assert "workspace_limit=0" in str(caught.value)
    assert len(str(caught.value).splitlines()) <= 10


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("taps", "stride"), [(3, 1), (5, 2), (7, 1)])
def test_the_kernel_for_any_size_is_the_same_for_tiny_and_huge_images(taps, stride, layout, direction):
    def source(batch, channels, *sizes):
        shapes = (batch, channels, *sizes), (channels, 1, taps, taps)
        geometry = {"stride": stride, "padding": taps // 2, "groups": channels}
        task = lower(Problem(*shapes, dtype="bfloat16", layout=layout, direction=direction, **geometry))
        tiling = any_size.tiling_for(task, limits)
        return tiling and tiling.source(tiling.resident_blocks(limits), task.bias)

    limits, sizes = described_h100().limits, (2, 5, 12, 89, 800)
    cases = itertools.product((1, 16), (8, 96, 768), sizes, sizes)
    assert len({source(*case) for case in cases}) == 1


@pytest.mark.parametrize(
    ("layout", "direction", "taps", "details"),
    [
        ("channels_last", "backward", 5, "fused,tile=1x7x4,box=32x1x1x7,slots=7,stages=3"),
        ("contiguous", "forward", 5, "tiled,tile=1x7x14,box=16x1x4x2,slots=8,stages=2"),
        ("contiguous", "backward_data", 3, "tiled,tile=1x7x14,box=8x1x4x2,slots=8,stages=2"),
        ("contiguous", "backward_filter", 7, "banded,box=4x3x30x32,strip=6,shift=4,warps=4"),
        ("contiguous", "forward", 7, "banded,box=2x1x28x16,strip=2,shift=4,warps=2"),
    ],
)
def test_a_kernel_can_be_pinned_wherever_it_ranks(layout, direction, taps, details):
    """All but the last were the first choice of an earlier release."""
    problem, name = large_filter(taps=taps, layout=layout, direction=direction), f"depthwise:{details}"
    assert choose(Convolution(problem), Options(algorithm=name), described_h100(), None).name == name
    with pytest.raises(pycudnn.NotSupportedError):
        choose(Convolution(problem), Options(algorithm=f"{name}0"), described_h100(), None)
