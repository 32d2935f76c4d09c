"""`pycudnn.torch` in a fresh process, and with what only CUDA has: streams, graphs and its allocator."""

import os
import subprocess
import sys

import pytest

pytest.importorskip("torch")

import pycudnn.torch
from tests.support.frontend import counting, only_pycudnn, output_and_gradients, serving, small_batch, small_model


def run(program, *flags, **environment):
    done = subprocess.run(
        [sys.executable, *flags, "-c", program], capture_output=True, text=True, env=os.environ | environment
    )
    assert done.returncode == 0, done.stderr
    return done.stderr


def test_torch_is_imported_on_first_use_and_a_process_can_end_while_enabled():
    program = "import sys, pycudnn; assert 'torch' not in sys.modules; pycudnn.torch.enable()"
    assert run(program, PYCUDNN_NATIVE="1") == ""


def test_the_python_replay_warns_once():
    program = """if True:
        import pycudnn.torch
        for _ in range(2):
            with pycudnn.torch.enable():
                pass
    """
    assert run(program, "-Walways::RuntimeWarning", PYCUDNN_NATIVE="0").count("<string>:4: RuntimeWarning") == 1
    assert run(program, PYCUDNN_NATIVE="1") == ""


def test_without_torchs_private_names_the_cpu_works_and_enable_refuses():
    run("""if True:
        import pytest, torch
        del torch._C._dynamo.guards._empty_strided_cuda, torch._C._select_conv_backend, torch._C._get_cudnn_benchmark
        del torch._C._dynamo.eval_frame._FrameAction
        import pycudnn.torch
        x, w = torch.ones(1, 2, 4), torch.ones(3, 2, 2)
        for y in (pycudnn.conv(x, w, out=torch.empty(1, 3, 3)), pycudnn.conv(x, w), pycudnn.torch.conv1d(x, w)):
            assert y.tolist() == [[[4] * 3] * 3]
        pytest.raises(pycudnn.UnavailableError, pycudnn.torch.enable).match("lacks .*torch._C._select_conv_backend")
    """)


@pytest.fixture
def device(torch):
    with serving("cuda") as name:
        yield name


@pytest.mark.gpu
@pytest.mark.quick
def test_cpu_tensors_are_left_alone(device):
    with pycudnn.torch.enable(), counting() as counts:
        small_model("cpu")(small_batch("cpu"))
    assert counts == {"pycudnn": 0, "torch": 0}


@pytest.mark.gpu
@pytest.mark.quick_when(enabled=True)
@pytest.mark.parametrize("enabled", [True, False])
def test_running_out_of_memory_in_a_repeated_call_raises_torchs_error(torch, device, enabled):
    x, w = torch.ones(64, 8, 256, 256, device=device), torch.ones(8, 1, 3, 3, device=device)
    with pycudnn.torch.enable(only=lambda problem: enabled):
        expected = torch.conv2d(x, w, groups=8).sum().item()
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction(1e-6)
        try:
            with pytest.raises(torch.OutOfMemoryError):
                [torch.conv2d(x, w, groups=8) for _ in range(100)]
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)
        assert torch.conv2d(x, w, groups=8).sum().item() == expected


@pytest.mark.gpu
@pytest.mark.quick
def test_repeated_calls_follow_the_current_stream(torch, device):
    model, x = small_model(device).requires_grad_(False), small_batch(device)
    expected, late = model(x), torch.zeros_like(x)
    with pycudnn.torch.enable(), only_pycudnn():
        model(late)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(100_000_000)
            torch.testing.assert_close(model(late.copy_(x)), expected)


@pytest.mark.gpu
@pytest.mark.quick
def test_a_training_step_in_a_cuda_graph(torch, device):
    model, x = small_model(device), small_batch(device)
    pycudnn.torch.enable()
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        output_and_gradients(model, model, x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=side), only_pycudnn():
        results = output_and_gradients(model, model, x)
    pycudnn.torch.disable()
    pycudnn.clear_caches()
    x.neg_()
    graph.replay()
    torch.testing.assert_close(results, output_and_gradients(model, model, x))


@pytest.mark.gpu
@pytest.mark.quick
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_miss_during_capture_goes_to_torch_unless_options_were_given(torch, device):
    model, x = small_model(device).requires_grad_(False), small_batch(device)
    expected = model(x)
    pycudnn.clear_caches()
    with pycudnn.torch.enable():
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()), counting() as counts:
            y = model(x)
        assert counts == {"pycudnn": 0, "torch": 2}
        graph.replay()
        torch.testing.assert_close(y, expected)
        with only_pycudnn():
            model(x)
    with (
        pycudnn.torch.enable(pycudnn.Options(deterministic=True)),
        torch.cuda.graph(torch.cuda.CUDAGraph()),
        pytest.raises(pycudnn.CaptureError),
    ):
        model(x)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_compilers_own_cuda_graphs(torch, device, compiler):
    model, x = small_model(device), small_batch(device)
    expected = output_and_gradients(model, model, x)
    torch.compiler.reset()
    pycudnn.clear_caches()
    compiled = torch.compile(model, backend=compiler, mode="reduce-overhead")
    with pycudnn.torch.enable(), only_pycudnn():
        for _ in range(4):  # A warm-up, the capture, and replays.
            torch.compiler.cudagraph_mark_step_begin()
            torch.testing.assert_close(output_and_gradients(compiled, model, x), expected)
    torch.compiler.reset()
