"""Under `enable()`, a call that is left to torch gives torch's values, strides and errors, by either override."""

import random
import subprocess
import sys
import warnings
from functools import partial
from unittest import mock

import pytest

torch = pytest.importorskip("torch")

import pycudnn.torch
from pycudnn.torch._override import native

aten = torch.ops.aten
DTYPES = [torch.float32] * 4 + [torch.float64, torch.bfloat16, torch.complex64, torch.int64]


@pytest.fixture(params=["c", "python"])
def override(request):
    refusal = mock.patch.object(native, "register", side_effect=pycudnn.UnavailableError("a test says so"))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if request.param == "c":
            yield
        else:
            with refusal:
                yield


def drawn(rng, device, dtype, *shape):
    """Small whole numbers, whose sums are exact in any order. Some tensors are channels-last, and some have gaps."""
    generator = torch.Generator().manual_seed(rng.getrandbits(32))
    tensor = torch.randint(-2, 3, (*shape, 2), generator=generator).to(device)
    tensor = torch.complex(*tensor.float().unbind(-1)) if dtype.is_complex else tensor.to(dtype)[..., 0]
    form = rng.choice(["packed", "packed", "channels-last", "gaps"])
    if form == "channels-last" and len(shape) > 2:
        return tensor.movedim(1, -1).contiguous().movedim(-1, 1)
    return tensor if form == "gaps" else tensor.contiguous()


def random_convolution(rng, device):
    rank, groups, transposed = rng.randint(1, 3), rng.choice([1, 1, 2]), rng.random() < 0.3
    batch, inputs, outputs = rng.choice([0, 1, 2, 2]), *(groups * rng.choice([0, 1, 2, 2, 3, 3]) for _ in range(2))
    draw = partial(drawn, rng, device, rng.choice(DTYPES))
    x = draw(batch, inputs, *(rng.choice([1, 4, 5, 6]) for _ in range(rank)))
    filters = (inputs, outputs // groups) if transposed else (outputs, inputs // groups)
    w = draw(*filters, *(rng.randint(1, 3) for _ in range(rank)))
    bias = draw(outputs) if rng.random() < 0.6 else None
    geometry = [[rng.randint(1, 2)] * rank, [rng.randint(0, 1)] * rank, [1] * rank, transposed, [0] * rank, groups]
    fault = rng.choice([None] * 8 + ["stride", "padding", "groups", "dtype", "bias", "axes"])
    if fault in ("stride", "padding"):
        geometry[fault == "padding"] = [-1] * rank
    geometry[5] += fault == "groups"
    w = w.to(torch.float16) if fault == "dtype" else w[..., None] if fault == "axes" else w
    bias = draw(outputs + 1) if fault == "bias" else bias

    def call():
        y = aten.convolution(x, w, bias, *geometry)
        dy, sizes = drawn(random.Random(0), device, y.dtype, *y.shape), None if bias is None else list(bias.shape)
        masks = [[bool(bits >> at & 1) for at in range(3)] for bits in range(4 if bias is None else 8)]
        found = [
            outcome(partial(needed, mask, aten.convolution_backward, dy, x, w, sizes, *geometry)) for mask in masks
        ]
        leaves = [each.detach().requires_grad_() for each in (x, w, bias) if each is not None and is_inexact(each)]
        return (
            y,
            found,
            outcome(lambda: torch.autograd.grad(aten.convolution(*(*leaves, None)[:3], *geometry), leaves, dy)),
        )

    return call


def is_inexact(tensor):
    return tensor.is_floating_point() or tensor.is_complex()


def needed(mask, backward, *arguments):
    """Some of torch's backends also return gradients that nobody asked for."""
    return [each for each, is_needed in zip(backward(*arguments, mask), mask, strict=True) if is_needed]


def random_norm(rng, device):
    dtype, channels = rng.choice(DTYPES), rng.choice([0, 1, 4, 4, 6])
    shape = rng.choice([0, 1, 3, 3]), channels, *(rng.choice([0, 1, 2, 3, 3, 3]) for _ in range(rng.randint(0, 4)))
    x = drawn(rng, device, dtype, *shape)

    def vector():
        size, kind = channels + (rng.random() < 0.05), rng.choice([dtype] * 12 + [torch.float32, torch.float64])
        return drawn(rng, device, kind, size) + 3 if rng.random() < 0.8 else None

    kind, parameters, running = rng.choice(["batch", "group", "instance"]), [vector(), vector()], [vector(), vector()]
    training, groups = rng.random() < 0.7, rng.choice([1, 2, 2, 4])

    def call():
        given = [each if each is None else each.detach().requires_grad_(is_inexact(each)) for each in (x, *parameters)]
        updated = [each if each is None else each.clone() for each in running]
        if kind == "group":
            run = partial(torch.nn.functional.group_norm, given[0], groups, *given[1:], 1.0)
        else:
            run = partial(
                getattr(torch.nn.functional, f"{kind}_norm"), given[0], *updated, *given[1:], training, 0.5, 1.0
            )
        y = outcome(run)
        leaves = [each for each in given if each is not None]
        dy = drawn(random.Random(0), device, x.dtype, *shape)
        return y, updated, outcome(lambda: torch.autograd.grad(y, leaves, dy, allow_unused=True))

    return call


def outcome(call):
    try:
        return call()
    except Exception as error:
        return f"{type(error).__name__}: {str(error).splitlines()[0]}"


def assert_same(actual, expected, exact):
    if isinstance(expected, torch.Tensor):
        assert isinstance(actual, torch.Tensor), actual
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        # The stride of an axis of size 1 enters no address.
        assert [s for s, n in zip(actual.stride(), actual.shape, strict=True) if exact or n > 1] == [
            s for s, n in zip(expected.stride(), expected.shape, strict=True) if exact or n > 1
        ]
        # A norm's sums of numbers up to 10 go through several roundings in torch's kernels.
        tolerance = 64 * torch.finfo(expected.dtype).eps if is_inexact(expected) else 0
        torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)
    elif isinstance(expected, tuple | list):
        assert isinstance(actual, tuple | list), actual
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair, exact)
    else:
        assert actual == expected


def check(calls, *ways):
    """The second run of each goes by the entry that the first has left."""
    expected = [outcome(call) for call in calls]
    for settings, exact in ways:
        with pycudnn.torch.enable(**settings):
            for call, wanted in list(zip(calls, expected, strict=True)) * 2:
                assert_same(outcome(call), wanted, exact)
    for call, wanted in zip(calls, expected, strict=True):
        assert_same(outcome(call), wanted, exact=True)


@pytest.mark.quick_when(seed=0)
@pytest.mark.seeds(3)
def test_odd_convolutions_go_as_in_torch(device, override, seed):
    rng = random.Random(seed)
    calls = [random_convolution(rng, device) for _ in range(40 if device == "cpu" else 15)]
    check(calls, ({"only": lambda _: False}, True), ({}, False))


@pytest.mark.quick_when(seed=0)
@pytest.mark.seeds(3)
def test_odd_norms_go_as_in_torch(device, override, seed):
    rng = random.Random(seed)
    calls = [random_norm(rng, device) for _ in range(60 if device == "cpu" else 30)]
    check(calls, ({"options": pycudnn.Options(specialize="now")}, True))


@pytest.mark.quick
def test_a_bias_gets_its_gradient_from_an_empty_batch(device, override):
    layer = torch.nn.Conv2d(2, 3, 3).to(device)
    with pycudnn.torch.enable():
        for _ in range(2):
            layer(torch.empty(0, 2, 5, 5, device=device)).sum().backward()
    assert layer.bias.grad.tolist() == [0, 0, 0]


def test_one_tensor_may_be_both_running_statistics(device):
    x, unused = torch.randn(4, 3, 2, device=device), torch.ones(3, device=device)
    normalize = partial(torch.nn.functional.batch_norm, x, unused, unused, training=True, momentum=0.0)
    check([normalize], ({}, True))


def run(program, device):
    preamble = f"import torch, pycudnn.torch; pycudnn.torch._state.STATE.device_type = device = {device!r}\n"
    return subprocess.run([sys.executable, "-c", f"{preamble}if True:{program}"], capture_output=True, text=True)


@pytest.mark.quick
def test_disable_is_safe_while_another_thread_convolves(device):
    program = """
        x, w = torch.randn(1, 4, 6, 6, device=device), torch.randn(4, 4, 3, 3, device=device) / 9
        source = "def f(x, w):\\n  for _ in range(2000):\\n    y = torch.conv2d(x, w)\\n  return torch.conv2d(x, w)\\n"
        unit = torch.jit.CompilationUnit(source + "def start(x, w):\\n  return torch.jit.fork(f, x, w)\\n")
        futures = [unit.start(x, w) for _ in range(2)]
        while not all(future.done() for future in futures):
            pycudnn.torch.enable()
            pycudnn.torch.disable()
        torch.testing.assert_close(futures[0].wait(), torch.conv2d(x, w), atol=1e-2, rtol=0)
    """
    done = run(program, device)
    assert done.returncode == 0, done.stderr


@pytest.mark.gpu
@pytest.mark.quick
@pytest.mark.usefixtures("torch")
def test_a_result_that_does_not_fit_gives_torchs_error_and_nothing_else():
    program = """
        x, w = torch.ones(8, 8, 256, 256, device=device), torch.ones(512, 8, 1, 1, device=device)
        pycudnn.torch.enable()
        for _ in range(2):
            torch.conv2d(x, w)
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction((512 << 20) / torch.cuda.get_device_properties().total_memory)
        try:
            torch.conv2d(x, w)
        except torch.OutOfMemoryError:
            print("out of memory")
    """
    done = run(program, "cuda")
    assert (done.stdout, done.stderr) == ("out of memory\n", "")


def test_ctrl_c_at_any_moment_of_a_call_that_needs_python_arrives_as_itself(device):
    program = """
        import signal
        from pycudnn.torch._override import Outcome
        pycudnn.torch._conv.kernels._run = lambda *_: Outcome(repeats=False)
        x, w = torch.ones(0, 2, 5, device=device), torch.ones(2, 2, 3, device=device)
        pycudnn.torch.enable()
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        torch.conv1d(x, w)
        for microseconds in range(100, 400):
            try:
                signal.setitimer(signal.ITIMER_REAL, microseconds / 1e6)
                for _ in range(100_000):
                    torch.conv1d(x, w)
                print("it was lost")
            except KeyboardInterrupt:
                pass
    """
    done = run(program, device)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
