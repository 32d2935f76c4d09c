"""With a compiler or a card that our tests have not run on, each binary is verified before it is used."""

from dataclasses import replace

import pytest

import pycudnn
from pycudnn import Options, Plan, Problem
from pycudnn._gpu import nvrtc, verdicts
from pycudnn._gpu.source import Source
from pycudnn.problem import DIRECTIONS
from tests.support import causal
from tests.support.grouped import narrow_problem
from tests.support.new_kernels import CHECKS, IN_COPIES, new_compiler
from tests.support.problems import random_problem, with_random_epilogue
from tests.support.storage import check_any_strides

pytestmark = pytest.mark.gpu


@pytest.fixture
def verified(gpu, caplog):
    """Lists the programs that are verified, none of which may fail."""
    with new_compiler(gpu) as programs:
        yield programs
    assert [each.message for each in caplog.get_records("call") if each.levelname == "WARNING"] == []


@pytest.mark.quick
@pytest.mark.parametrize("check", CHECKS)
def test_new_kernels(gpu, memory, check):
    check(gpu, memory)


@pytest.mark.quick
def test_a_loaded_kernel_needs_a_verdict_unless_its_compiler_and_card_are_listed(gpu, monkeypatch):
    source, (major, minor) = Source.of("fill_random", T="float"), nvrtc.version()
    keys = []
    for tested in ([(gpu.limits.arch, f"release {major}.{minor}, V".encode())], []):
        monkeypatch.setattr(verdicts, "TESTED", tested)
        keys.append(gpu._load(source).verdict_key)
    assert [key is None for key in keys] == [True, False]


@pytest.mark.quick_when(seed=(0, 3))
@pytest.mark.parametrize("kind", ["depthwise", "grouped", "dense"])
@pytest.mark.seeds(16)
def test_right_kernels_pass(memory, verified, kind, seed):
    problem = narrow_problem(seed) if kind == "grouped" else random_problem(5 * seed, kind == "depthwise", DIRECTIONS)
    problem = with_random_epilogue(problem, seed) if problem.direction == "forward" else problem
    check_any_strides(problem, seed, memory, Options(algorithm=None if kind == "dense" else kind, specialize="now"))
    assert verified or kind == "dense"


@pytest.mark.quick_when(seed=1)
@pytest.mark.parametrize("check", [causal.check_passes, causal.check_update])
@pytest.mark.seeds(20)
def test_right_causal_kernels_pass(memory, verified, check, seed):
    check(seed, memory)
    assert verified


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


@pytest.mark.quick
def test_the_options_of_enable_verify_the_causal_kernels(torch, gpu):
    from tests.support.frontend.common import serving

    x, weight = torch.ones(2, 8, 20, device="cuda", requires_grad=True), torch.ones(8, 4, device="cuda")
    with new_compiler(gpu, needs_verdicts=False) as verified, serving("cuda"):
        with pycudnn.torch.enable(Options(verify=True)), torch.no_grad():
            pycudnn.torch.causal_conv1d_update(x[..., 0], torch.zeros(2, 8, 3, device="cuda"), weight)
        with pycudnn.torch.enable(Options(verify=True)):
            pycudnn.torch.causal_conv1d_fn(x, weight).sum().backward()
    assert verified == [["causal_update"], ["causal_tiles"], ["causal_tiles", "fold"]]


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_kernel_that_fails_during_a_capture_leaves_that_intact(torch, gpu):
    x, w = (torch.ones(shape, device="cuda", dtype=torch.bfloat16) for shape in ((4, 8, 6, 12), (8, 1, 3, 3)))
    options = Options(specialize="never")
    with new_compiler(gpu, IN_COPIES):
        pycudnn.conv(x[..., ::2].contiguous(), w, groups=8, options=options)
        with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(pycudnn.NotSupportedError, match="needs a copy"):
            pycudnn.conv(x[..., ::2], w, groups=8, options=options)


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
