"""With a compiler or a card that our tests have not run on, each binary is verified before it is used."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

import pycudnn
from pycudnn import Options, Plan, Problem
from pycudnn._causal.operation import CausalBackward, CausalForward, CausalUpdate
from pycudnn._core.operands import Strided
from pycudnn._gpu import disk_cache, nvrtc, verdicts
from pycudnn._gpu.device import CompilingDevice, Kernel, described_h100
from pycudnn._gpu.source import Source
from pycudnn.problem import DIRECTIONS
from tests.support import causal
from tests.support.double_backward import check_double_backward
from tests.support.grouped import narrow_problem
from tests.support.host_device import host_device
from tests.support.new_kernels import IN_ANY_SIZE, IN_CAUSAL, IN_COPIES, IN_SLICED, LAYER, new_compiler
from tests.support.oracle import decode, encode
from tests.support.problems import random_problem, with_random_epilogue
from tests.support.storage import check_any_strides

SPECIALISED = Options(algorithm="depthwise", specialize="now")


def assert_convolves_rightly(memory, options=None, width=8, step=1):
    """x takes every `step`th element from rows of this width."""
    rng = np.random.default_rng(0)
    x, w = rng.integers(-2, 3, (2, 8, 6, width)), rng.integers(-2, 3, LAYER.w_shape)
    uploads = [memory.upload(encode(each, "bfloat16").view(np.uint8)) for each in (x, w, np.zeros(LAYER.y_shape))]
    forms = (LAYER.x_shape, (48 * width, 6 * width, width, step)), (LAYER.w_shape, None), (LAYER.y_shape, None)
    views = [
        pycudnn.View(at, shape, "bfloat16", strides) for (at, _), (shape, strides) in zip(uploads, forms, strict=True)
    ]
    pycudnn.conv(*views[:2], out=views[2], padding=1, groups=8, options=options)
    y = decode(memory.download(uploads[2][1]).view(encode(w, "bfloat16").dtype)).reshape(LAYER.y_shape)
    assert (y == pycudnn.reference.conv(x[..., : 8 * step : step], w, padding=1, groups=8)).all()


@pytest.mark.quick
def test_a_binary_is_verified_once(target):
    with new_compiler(target.device) as verified:
        for _ in range(2):
            assert_convolves_rightly(target.memory, SPECIALISED)
            pycudnn.clear_caches()  # Only the disk is left, as for a new process.
    assert verified == [["depthwise_tiled"]]


@pytest.mark.quick
def test_a_binary_that_failed_is_never_used(target):
    with new_compiler(target.device, IN_ANY_SIZE) as verified:
        for _ in range(2):
            assert_convolves_rightly(target.memory, Options(algorithm="depthwise", specialize="never"))
            pycudnn.clear_caches()
        assert len(verified) == 2
        pinned = Options(algorithm="depthwise:any_size")
        assert [each.status for each in pycudnn.search(LAYER, pinned, device=0)] == ["wrong"]
        with pytest.raises(pycudnn.NotSupportedError, match="checked elements of y are wrong"):
            Plan(LAYER, pinned, device=0)
        assert len(verified) == 2


@pytest.mark.quick
def test_a_search_has_no_winner_that_fails(target):
    with new_compiler(target.device, IN_ANY_SIZE):
        results = pycudnn.search(LAYER, Options(algorithm="depthwise", specialize="never"), device=0)
    assert [(each.name, each.status) for each in results] == [
        ("depthwise:general", "ok"),
        ("depthwise:any_size", "wrong"),
    ]


@pytest.mark.quick
def test_a_slice_is_read_in_place_only_by_a_kernel_that_passed(target):
    strict = Options(algorithm="depthwise", copy="error")
    with new_compiler(target.device) as verified:
        assert_convolves_rightly(target.memory, strict, width=16)
    assert verified == [["depthwise_tiled"], ["copy"], ["depthwise_tiled"]]
    with new_compiler(target.device, IN_SLICED):
        assert_convolves_rightly(target.memory, SPECIALISED, width=16)
        with pytest.raises(pycudnn.ArgumentError, match="a copy is needed"):
            assert_convolves_rightly(target.memory, strict, width=16)


@pytest.mark.quick
def test_a_wrong_copy_is_an_error(target):
    with (
        new_compiler(target.device, IN_COPIES),
        pytest.raises(pycudnn.NotSupportedError, match="x needs a copy of shape"),
    ):
        assert_convolves_rightly(target.memory, SPECIALISED, width=16, step=2)


@pytest.mark.quick
def test_a_large_batch_is_verified_on_a_small_one(target):
    requests = []

    def allocator(nbytes, index, stream):
        requests.append(nbytes)
        with target.device.current():
            blocks.append(target.device.memory.allocate(nbytes, stream))
        return blocks[-1].ptr

    problem, blocks = Problem((4096, 8, 6, 8), LAYER.w_shape, dtype="bfloat16", padding=1, groups=8), []
    with new_compiler(target.device) as verified, mock.patch("pycudnn._conv.operation.MINIATURE_BYTES", 1 << 18):
        Plan(problem, Options(algorithm="depthwise:any_size", allocator=allocator), device=0)
    assert verified == [["depthwise_tiled"]]
    assert 0 < max(requests) <= 1 << 18


def _causal_call(memory, **keywords):
    case = causal.Case(1, memory)
    x, weight, y = (case.random(shape) for shape in ((2, 8, 20), (8, 4), (2, 8, 20)))
    pycudnn.causal_conv1d(x.view, weight.view, activation="silu", out=y.view, **keywords)


@pytest.mark.quick
def test_a_wrong_causal_kernel_is_an_error(target):
    with (
        new_compiler(target.device, IN_CAUSAL),
        pytest.raises(pycudnn.NotSupportedError, match="elements of out are wrong"),
    ):
        _causal_call(target.memory)


@pytest.mark.quick
def test_verify_reaches_the_causal_kernels(target):
    with new_compiler(target.device, IN_CAUSAL, needs_verdicts=False) as verified:
        _causal_call(target.memory)
        assert verified == []
        with pytest.raises(pycudnn.NotSupportedError, match="elements of out are wrong"):
            _causal_call(target.memory, options=Options(verify=True))


H100 = described_h100().limits


def _verified_causal_kernels(check, seed):
    with new_compiler(host_device()) as verified:
        check(seed, host_device())
    return verified


@pytest.mark.parametrize("check", [causal.check_passes, causal.check_update])
@pytest.mark.seeds(2)
def test_right_causal_kernels_pass(sanitized, check, seed):
    assert sanitized(_verified_causal_kernels, check, 5 * seed + 1)


def _verified_for_missing_terms(batch):
    with new_compiler(host_device()) as verified:
        problem = replace(LAYER, x_shape=(batch, *LAYER.x_shape[1:]))
        for _ in range(2):
            check_double_backward(problem, ("ddb",), 0, host_device())
            pycudnn.clear_caches()
    return verified


@pytest.mark.parametrize(("batch", "times"), [(0, 2), (2, 1)])
def test_the_kernel_for_missing_terms_passes_but_an_empty_batch_does_not_vouch_for_it(sanitized, batch, times):
    verified = sanitized(_verified_for_missing_terms, batch)
    assert [set(each) for each in verified if "epilogue" in each] == [{"epilogue"}] * times


def _sources(operation):
    device, sources = CompilingDevice(H100), set()
    with mock.patch.object(device, "kernel", lambda source: sources.add(source) or Kernel(source.name, 64, 0)):
        next(operation.candidates(Options(), device, None)).build()
    return sources


@pytest.mark.parametrize(("channels", "length"), [(4096, 8192), (1030, 2047), (3, 100_000), (5120, 1)])
@pytest.mark.parametrize("layout", ["contiguous", "channels_last", "batch_inside", "some_channels"])
@pytest.mark.parametrize("kind", [CausalForward, CausalBackward, CausalUpdate])
def test_a_causal_miniature_is_small_and_gets_the_same_kernels(kind, layout, channels, length):
    strides = {
        "contiguous": (channels * length, length, 1),
        "channels_last": (channels * length, 1, channels),
        "batch_inside": (length, 16 * length, 1),
        "some_channels": (2 * channels * length, 1, 2 * channels),
    }[layout]
    x, states = Strided((16, channels, length), strides, "bfloat16"), (16, channels, 3)
    forms = {"x": x, "weight": Strided((channels, 4), (4, 1), "float32")}
    forms |= {
        "conv_state" if kind is CausalUpdate else "initial_states": Strided(states, (3 * channels, 3, 1), x.dtype)
    }
    forms |= {"dy": x, "seq_idx": Strided((16, length), (length, 1), "int32")} if kind is CausalBackward else {}
    operation = kind(tuple(forms.items()), silu=True)
    miniature = operation.miniature(Options(), H100)
    assert miniature.operands["x"].size < 100_000
    assert _sources(miniature) == _sources(operation)


def test_only_the_compiler_and_the_card_of_our_tests_need_no_verdict(monkeypatch):
    cubin = nvrtc.compile_kernel(Source.of("fill_random", T="float"), 90).cubin
    major, minor = nvrtc.version()
    monkeypatch.setattr(verdicts, "TESTED", [(90, f"release {major}.{minor}, V{major}.{minor}.".encode())])
    assert verdicts.key_of(cubin, H100) is None
    others = replace(H100, arch=100), replace(H100, arch=100, name="another model")
    monkeypatch.setattr(verdicts, "TESTED", [(90, f"release {major}.{minor}, V{major}.{minor}.999".encode())])
    keys = {verdicts.key_of(cubin, each) for each in (H100, *others)}
    assert len(keys - {None}) == 3


def test_a_verdict_has_format_1_and_a_damaged_one_is_none(monkeypatch, tmp_path):
    monkeypatch.setenv("PYCUDNN_CACHE_DIR", str(tmp_path))
    verdicts.record("first", None)
    verdicts.record("second", "it changed an input")
    pycudnn.clear_caches()
    assert (verdicts.has_passed("first"), verdicts.fault_of("second")) == (True, "it changed an input")
    first, second = (disk_cache.folder() / f"{key}.verdict" for key in ("first", "second"))
    assert (first.read_bytes()[:-32], second.read_bytes()[:-32]) == (
        b"\1\0\0\0right",
        b"\1\0\0\0wrong: it changed an input",
    )
    second.write_bytes(first.read_bytes())
    pycudnn.clear_caches()
    assert (verdicts.has_passed("second"), verdicts.fault_of("second")) == (False, None)


@pytest.fixture
def verified(gpu, caplog):
    """Lists the programs that are verified, none of which may fail."""
    with new_compiler(gpu) as programs:
        yield programs
    assert [each.message for each in caplog.get_records("call") if each.levelname == "WARNING"] == []


@pytest.mark.gpu
@pytest.mark.quick
def test_a_loaded_kernel_needs_a_verdict_unless_its_compiler_and_card_are_listed(gpu, monkeypatch):
    source, (major, minor) = Source.of("fill_random", T="float"), nvrtc.version()
    keys = []
    for tested in ([(gpu.limits.arch, f"release {major}.{minor}, V".encode())], []):
        monkeypatch.setattr(verdicts, "TESTED", tested)
        keys.append(gpu._load(source).verdict_key)
    assert [key is None for key in keys] == [True, False]


@pytest.mark.gpu
@pytest.mark.quick_when(seed=(0, 3))
@pytest.mark.parametrize("kind", ["depthwise", "grouped", "dense"])
@pytest.mark.seeds(16)
def test_right_kernels_pass(memory, verified, kind, seed):
    problem = narrow_problem(seed) if kind == "grouped" else random_problem(5 * seed, kind == "depthwise", DIRECTIONS)
    problem = with_random_epilogue(problem, seed) if problem.direction == "forward" else problem
    check_any_strides(problem, seed, memory, Options(algorithm=None if kind == "dense" else kind, specialize="now"))
    assert verified or kind == "dense"


@pytest.mark.gpu
@pytest.mark.quick_when(seed=1)
@pytest.mark.parametrize("check", [causal.check_passes, causal.check_update])
@pytest.mark.seeds(20)
def test_right_causal_kernels_pass_without_a_warning(memory, verified, check, seed):
    check(seed, memory)
    assert verified


@pytest.mark.gpu
@pytest.mark.quick
@pytest.mark.parametrize(("specialize", "step", "kernel"), [("auto", 1, "depthwise_tiled"), ("never", 2, "copy")])
def test_the_kernel_that_a_capture_compiles_is_verified_beside_it(
    torch, verified, monkeypatch, tmp_path, specialize, step, kernel
):
    monkeypatch.setenv("PYCUDNN_CACHE_DIR", str(tmp_path))
    x, w = (torch.randint(-2, 3, shape, device="cuda").half() for shape in ((4, 24, 11, 13), (24, 1, 3, 3)))
    same_values, options = x.repeat_interleave(step, 3)[..., ::step], Options(specialize=specialize)
    expected = pycudnn.conv(x, w, groups=24, options=options)
    verified.clear()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = pycudnn.conv(same_values, w, groups=24, options=options)
    graph.replay()
    assert torch.equal(captured, expected)
    assert [kernel] in verified


@pytest.mark.gpu
@pytest.mark.quick
def test_the_options_of_enable_verify_the_causal_kernels(torch, gpu):
    from tests.support.frontend import serving

    x, weight = torch.ones(2, 8, 20, device="cuda", requires_grad=True), torch.ones(8, 4, device="cuda")
    with new_compiler(gpu, needs_verdicts=False) as verified, serving("cuda"):
        with pycudnn.torch.enable(Options(verify=True)), torch.no_grad():
            pycudnn.torch.causal_conv1d_update(x[..., 0], torch.zeros(2, 8, 3, device="cuda"), weight)
        with pycudnn.torch.enable(Options(verify=True)):
            pycudnn.torch.causal_conv1d_fn(x, weight).sum().backward()
    assert verified == [["causal_update"], ["causal_tiles"], ["causal_tiles", "fold"]]


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_kernel_that_fails_during_a_capture_leaves_that_intact(torch, gpu):
    x, w = (torch.ones(shape, device="cuda", dtype=torch.bfloat16) for shape in ((4, 8, 6, 12), (8, 1, 3, 3)))
    options = Options(specialize="never")
    with new_compiler(gpu, IN_COPIES):
        pycudnn.conv(x[..., ::2].contiguous(), w, groups=8, options=options)
        with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(pycudnn.NotSupportedError, match="needs a copy"):
            pycudnn.conv(x[..., ::2], w, groups=8, options=options)


@pytest.mark.gpu
@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize(
    "problem",
    [
        Problem((512, 96, 28, 28), (96, 1, 7, 7), dtype="bfloat16", layout="channels_last", padding=3, groups=96),
        Problem((512, 128, 28, 28), (128, 8, 3, 3), dtype="float16", layout="channels_last", padding=1, groups=16),
    ],
    ids=["depthwise", "grouped"],
)
def test_a_large_layer_passes_in_less_memory_than_its_operands_take(torch, verified, problem, direction):
    def allocator(nbytes, device, stream):
        return torch.empty(nbytes, dtype=torch.uint8, device=device)

    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    Plan(replace(problem, direction=direction), Options(allocator=allocator, specialize="now"))
    assert verified
    assert torch.cuda.max_memory_allocated() - before < 128 << 20
