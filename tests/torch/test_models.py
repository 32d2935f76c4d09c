"""Unmodified models under `enable()`."""

import itertools
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from multiprocessing import get_context
from unittest import mock

import pytest

torch = pytest.importorskip("torch")

from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import pycudnn.torch
from pycudnn import Options
from pycudnn.torch._conv import kernels
from tests.support.frontend import (
    counting,
    only_pycudnn,
    output_and_gradients,
    randn,
    serving,
    small_batch,
    small_model,
)


def _options_of_a_call(device):
    """None if the call is not pycudnn's. No search runs, since the call stops short of it."""
    x, w = randn(device, (1, 2, 4), (2, 2, 3))
    seen = [None]

    def stop(operation, arguments, *_):
        seen.append(arguments.options)
        raise InterruptedError

    pycudnn.clear_caches()
    with mock.patch.object(kernels, "bind", stop), suppress(InterruptedError):
        functional.conv1d(x, w)
    return seen[-1]


def _in_layout(tensor, channels_last):
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else tensor


def _train_as_rank(rank, device, folder):
    torch.distributed.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
    with serving(device), pycudnn.torch.enable(), only_pycudnn():
        torch.backends.cudnn.benchmark = True
        model = torch.nn.parallel.DistributedDataParallel(small_model(device))
        model(small_batch(device).chunk(2)[rank]).square().mean().backward()
    torch.distributed.destroy_process_group()
    return [parameter.grad.cpu().numpy() for parameter in model.parameters()]


def test_enable_nests_and_disable_ends_it(device):
    outer, inner = Options(workspace_limit=1 << 20), Options(deterministic=True)
    pycudnn.torch.enable(outer)
    with pycudnn.torch.enable(inner):
        assert _options_of_a_call(device) == inner
    assert _options_of_a_call(device) == outer
    pycudnn.torch.disable()
    pycudnn.torch.disable()
    assert _options_of_a_call(device) is None
    with pytest.raises(pycudnn.ArgumentTypeError, match="must be a pycudnn"):
        pycudnn.torch.enable("exhaustive")
    assert _options_of_a_call(device) is None


def test_torchs_flags_are_read_at_every_call(device, tmp_path, monkeypatch):
    pycudnn.torch.enable()
    for benchmark, deterministic, allow_tf32 in itertools.product((False, True), repeat=3):
        with torch.backends.cudnn.flags(True, benchmark, deterministic=deterministic, allow_tf32=allow_tf32):
            search = "exhaustive" if benchmark and not deterministic else "heuristic"
            expected = Options(search=search, deterministic=deterministic, allow_tf32=allow_tf32)
            assert replace(_options_of_a_call(device), workspace_limit=1 << 30) == expected
    monkeypatch.setenv("PYCUDNN_STORE", str(tmp_path))
    with torch.backends.cudnn.flags(True, benchmark=True, deterministic=True, allow_tf32=False):
        assert _options_of_a_call(device) == Options(search="exhaustive", deterministic=True)
    with torch.backends.cudnn.flags(enabled=False):
        assert _options_of_a_call(device) is None


def test_options_are_never_dropped_by_a_fallback(device):
    with pycudnn.torch.enable(Options(algorithm="depthwise")), pytest.raises(pycudnn.NotSupportedError):
        small_model(device)(small_batch(device))


@pytest.mark.parametrize(
    ("rank", "groups", "transposed", "dtype"),
    [
        (1, 1, False, torch.float32),
        (2, 1, False, torch.float32),
        (2, 1, False, torch.float64),
        (2, 8, False, torch.float32),
        (2, 2, True, torch.float32),
        (3, 2, False, torch.float32),
    ],
)
def test_results_have_torchs_strides(device, rank, groups, transposed, dtype):
    conv = getattr(functional, f"conv{'_transpose' * transposed}{rank}d")
    # Small integers make every sum exact.
    x, w, dy = (
        torch.randint(-2, 3, shape, device=device, dtype=dtype)
        for shape in ((4, 8, *[8] * rank), (8, 8 // groups, *[3] * rank), (4, 8, *[8] * rank))
    )

    def results(x_last, w_last, dy_last):
        operands = [_in_layout(x, x_last).detach().requires_grad_(), _in_layout(w, w_last).detach().requires_grad_()]
        y = conv(*operands, padding=1, groups=groups)
        return y, *torch.autograd.grad(y, operands, _in_layout(dy, dy_last))

    for layouts in itertools.product((False, True), repeat=3):
        expected = results(*layouts)
        with pycudnn.torch.enable(), only_pycudnn():
            actual = results(*layouts)
        assert [each.stride() for each in actual] == [each.stride() for each in expected], layouts
        torch.testing.assert_close(actual, expected, rtol=0, atol=0.01)


@pytest.mark.quick
def test_autocast(device):
    model, x = small_model(device), small_batch(device)
    exact = output_and_gradients(model, model, x)
    with pycudnn.torch.enable(), only_pycudnn():
        actual = output_and_gradients(torch.autocast(device, torch.bfloat16)(model), model, x)
    assert [each.dtype for each in actual] == [torch.bfloat16] + [torch.float32] * 4
    for each, expected in zip(actual, exact, strict=True):
        # Eight roundings to bfloat16 lie on the longest path.
        torch.testing.assert_close(each.float(), expected, rtol=0, atol=8 * 2**-8 * expected.abs().max().item())


def test_inference_mode_leaves_no_trace_in_training(device):
    model, x = small_model(device), small_batch(device)
    expected = output_and_gradients(model, model, x)
    pycudnn.clear_caches()
    with pycudnn.torch.enable(), only_pycudnn():
        with torch.inference_mode():
            y = model(x)
        torch.testing.assert_close(output_and_gradients(model, model, x), expected)
    assert y.is_inference()
    torch.testing.assert_close(y, expected[0])


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(device, reentrant):
    model, x = small_model(device), small_batch(device).requires_grad_()
    _, *expected = output_and_gradients(model, model, x)
    with pycudnn.torch.enable(), only_pycudnn():
        checkpoint(model, x, use_reentrant=reentrant).square().mean().backward()
    torch.testing.assert_close([parameter.grad for parameter in model.parameters()], expected)


def test_other_threads(device):
    model, x = small_model(device), small_batch(device)
    expected = output_and_gradients(model, model, x)
    with pycudnn.torch.enable(), counting() as counts, ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: output_and_gradients(model, model, x), range(8)))
    assert counts == {"pycudnn": 32, "torch": 0}
    torch.testing.assert_close(results, [expected] * 8)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_compile(device, compiler):
    model, x = small_model(device), small_batch(device)
    expected = output_and_gradients(model, model, x)
    torch.compiler.reset()
    with pycudnn.torch.enable(), only_pycudnn():
        actual = output_and_gradients(torch.compile(model, backend=compiler, fullgraph=True), model, x)
    torch.testing.assert_close(actual, expected)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_compiler_never_looks_into_the_kernels(device):
    x, w = randn(device, (1, 2, 4), (2, 2, 3))
    uncompiled = torch.compiler.disable(lambda: functional.conv1d(x, w), recursive=False)

    def frames_seen():
        torch.compiler.reset()
        frames = torch._dynamo.utils.counters["frames"]
        before = frames["total"]
        torch.compile(lambda: uncompiled().sin(), backend="eager")()
        return frames["total"] - before

    expected = frames_seen()
    with pycudnn.torch.enable(), only_pycudnn():
        assert frames_seen() == expected > 0


def test_two_ranks_with_one_store_train_like_one_process(device, tmp_path, monkeypatch):
    model = small_model(device)
    _, *expected = output_and_gradients(model, model, small_batch(device))
    monkeypatch.setenv("PYCUDNN_STORE", str(tmp_path / "store"))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    with ProcessPoolExecutor(2, get_context("spawn")) as pool:
        for gradients in pool.map(_train_as_rank, range(2), [device] * 2, [tmp_path] * 2):
            torch.testing.assert_close([torch.tensor(each, device=device) for each in gradients], expected)
    assert (tmp_path / "store").exists() == (device == "cuda")
