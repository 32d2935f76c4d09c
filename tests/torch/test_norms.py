"""The norms of `pycudnn.torch`, and torch's own under `enable()`."""

import copy
import io
from functools import partial

import pytest

torch = pytest.importorskip("torch")

from torch import nn
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import pycudnn.torch
from pycudnn._core.activations import ACTIVATIONS
from pycudnn.torch._activations import activated
from pycudnn.torch._norm import aten, operators
from tests.support.frontend import randn
from tests.support.torch_on_host import on_the_host_device

NOW = pycudnn.Options(specialize="now")
KINDS = ["batch", "batch-eval", "group", "instance", "instance-eval"]


def call(namespace, kind, x, weight, bias, running, **epilogue):
    name, _, mode = kind.partition("-")
    if name == "group":
        return namespace.group_norm(x, 2, weight, bias, 1e-3, **epilogue)
    return getattr(namespace, f"{name}_norm")(x, *running, weight, bias, not mode, 0.3, 1e-3, **epilogue)


def running_statistics(device, channels=6, dtype=torch.float64):
    return [torch.linspace(0.5, 2, channels, device=device, dtype=dtype) * sign for sign in (-1, 1)]


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


@pytest.mark.quick_when(activation="relu")
@pytest.mark.parametrize("activation", [None, *ACTIVATIONS])
@pytest.mark.parametrize("kind", KINDS)
def test_the_functions_and_two_derivatives_equal_torchs(device, exact_hardswish, kind, activation):
    shape = (3, 6, *[4] * (1 + len(activation or "") % 3))
    leaves = x, weight, bias, residual = randn(device, shape, 6, 6, shape)
    x = channels_last(3 * x) if len(kind) % 2 else 3 * x

    def results(norm):
        y = norm(running := running_statistics(device))
        plain = torch.autograd.grad(y.sin().sum(), leaves, retain_graph=True)
        first = torch.autograd.grad(y.sin().sum(), leaves, create_graph=True)
        return (
            y,
            running,
            plain,
            first,
            torch.autograd.grad(sum(each.square().sum() for each in first), leaves, retain_graph=True),
        )

    epilogue = {"activation": activation, "residual": residual}
    ours = results(lambda running: call(pycudnn.torch, kind, x, weight, bias, running, **epilogue))
    theirs = results(
        lambda running: activated(call(functional, kind, x, weight, bias, running) + residual, activation, 0.01)
    )
    assert_close(ours, theirs)
    assert ours[0].stride() == x.stride()


@pytest.mark.parametrize("kind", KINDS)
def test_the_functions_compile_and_export_whole(device, kind):
    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.bias = (nn.Parameter(each) for each in randn(device, 6, 6))
            self.mean, self.var = map(nn.Buffer, running_statistics(device))

        def forward(self, x):
            return call(
                pycudnn.torch, kind, x, self.weight, self.bias, (self.mean, self.var), activation="relu", residual=x
            )

    def results(run, layer):
        y = run(x)
        return y, layer.mean, layer.var, torch.autograd.grad(y.square().sum(), (x, layer.weight, layer.bias))

    torch.compiler.reset()
    (x,), layer = randn(device, (3, 6, 4, 5)), Layer()
    compiled, saved = copy.deepcopy(layer), io.BytesIO()
    torch.export.save(exported := torch.export.export(copy.deepcopy(layer), (x.detach(),)), saved)
    assert "pycudnn.norm" in str(exported.graph)
    loaded, expected = torch.export.load(saved).module(), results(layer, layer)
    assert_close(results(torch.compile(compiled, backend="aot_eager", fullgraph=True), compiled), expected)
    assert_close(results(loaded, loaded), expected)


@pytest.mark.parametrize("fault", ["weight", "bias", "running_mean", "running_var", "residual"])
@pytest.mark.parametrize("spoil", [lambda each: each[1:], lambda each: each.half()], ids=["shape", "dtype"])
@pytest.mark.parametrize("name", ["batch_norm", "instance_norm"])
def test_a_wrong_argument_is_named_before_anything_is_written(device, name, fault, spoil):
    x, residual = torch.randn(2, 3, 6, 4, device=device)
    given = {each: torch.ones(6, device=device) for each in ("weight", "bias", "running_mean", "running_var")}
    given["residual"] = residual
    given[fault] = spoil(given[fault])
    with pytest.raises((pycudnn.ArgumentError, pycudnn.ArgumentTypeError), match=fault):
        getattr(pycudnn.torch, name)(x, **given, **{"training": True} if name == "batch_norm" else {})
    assert all(given[each].eq(1).all() for each in ("running_mean", "running_var"))


def test_an_empty_batch_leaves_the_running_statistics(device):
    x, weight, bias = randn(device, (0, 6, 4), 6, 6)
    y = call(pycudnn.torch, "batch", x, weight, bias, running := running_statistics(device))
    assert_close(running, running_statistics(device))
    assert_close(torch.autograd.grad(y.sum(), (weight, bias)), [torch.zeros_like(weight)] * 2)


def normed_model(device):
    torch.manual_seed(0)
    shared = nn.BatchNorm2d(8, momentum=None)
    instance = nn.InstanceNorm2d(8, affine=True, track_running_stats=True)
    model = nn.Sequential(shared, nn.SiLU(), nn.GroupNorm(2, 8), nn.Tanh(), instance, nn.Tanh(), shared).to(device)
    for parameter in model.parameters():
        nn.init.normal_(parameter)
    return model


def steps(model, x, run=None):
    found = []
    for step in range(3):
        y = (run or model)(x * (step + 1))
        found += y, *torch.autograd.grad(y.sin().sum(), (x, *model.parameters()))
    return *found, *model.buffers()


@pytest.fixture
def calls(monkeypatch):
    """Has the layer of each norm that reaches Python and is computed by pycudnn."""
    found, attempt = [], aten.attempt

    def noting(*arguments):
        call = attempt(*arguments)
        found.extend(arguments[4:5] * (not isinstance(call, tuple)))
        return call

    monkeypatch.setattr(aten, "attempt", noting)
    pycudnn.clear_caches()
    return found


@pytest.mark.quick
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("layout", [torch.clone, channels_last])
def test_an_unmodified_model_gives_torchs_results_and_strides(device, calls, layout, training):
    x = layout(torch.randn(4, 8, 6, 5, device=device, dtype=torch.float64)).requires_grad_()
    expected = steps(normed_model(device).double().train(training), x)
    with pycudnn.torch.enable(NOW):
        actual = steps(normed_model(device).double().train(training), x)
    assert_close(actual, expected, check_stride=True)
    assert {layer.groups for layer in calls} == {None, 2}


@pytest.mark.parametrize("settings", [{"norms": False}, {"only": bool}])
def test_the_norms_can_be_left_to_torch(device, calls, settings):
    with pycudnn.torch.enable(NOW):
        pass
    with pycudnn.torch.enable(NOW, **settings):
        normed_model(device)(torch.randn(4, 8, 6, 5, device=device))
    assert calls == []


def test_checkpointing_and_second_derivatives_go_as_in_torch(device, calls):
    (x,) = randn(device, (4, 8, 6, 5))

    def results():
        model = normed_model(device).double()
        (dx,) = torch.autograd.grad(model(x).sin().sum(), x, create_graph=True)
        second = torch.autograd.grad(dx.square().sum(), list(model.parameters()))
        return second, steps(model, x, partial(checkpoint, model, use_reentrant=False))

    expected = results()
    with pycudnn.torch.enable(NOW):
        assert_close(results(), expected)
    assert calls


def _check_repeats():
    x = torch.randn(4, 8, 6, 4, requires_grad=True)
    expected = steps(normed_model("cpu"), x)
    fused = partial(pycudnn.torch.batch_norm, x, *running_statistics("cpu", 8, torch.float32), training=True)
    with on_the_host_device(), pycudnn.torch.enable(NOW):
        steps(normed_model("cpu"), x)
        for _ in range(2):
            first = fused(), *torch.autograd.grad(fused().sin().sum(), x)
        with pytest.MonkeyPatch.context() as patch:
            for function in (aten._NORM, operators._FORWARD, operators._BACKWARD):
                patch.setattr(function, "invoke", None)
            assert_close(steps(normed_model("cpu"), x), expected, rtol=1e-4, atol=1e-4, check_stride=True)
            assert_close((fused(momentum=0.7), *torch.autograd.grad(fused().sin().sum(), x)), first, rtol=0, atol=0)


def test_repeated_norms_stay_in_c_whatever_their_momentum(sanitized):
    sanitized(_check_repeats)


def errors_from_float64(model, x, dy):
    def results(model, x):
        y = model(x := x.detach().requires_grad_())
        return y, *torch.autograd.grad(y, (x, *model.parameters()), dy.to(y.dtype)), *list(model.buffers())[:2]

    with pycudnn.torch.enable(norms=False):
        exact, theirs = results(copy.deepcopy(model).double(), x.double()), results(copy.deepcopy(model), x)
    with pycudnn.torch.enable(NOW):
        ours = results(model, x)
    return [
        [(a - b).square().mean().sqrt().item() for a, b in zip(each, exact, strict=True)] for each in (ours, theirs)
    ]


@pytest.mark.usefixtures("torch")
@pytest.mark.gpu
@pytest.mark.quick
@pytest.mark.parametrize(
    ("dtype", "mean"), [(torch.float32, 0), (torch.float32, 3000), (torch.bfloat16, 1), (torch.float16, 1)]
)
@pytest.mark.parametrize("layout", [torch.clone, channels_last])
@pytest.mark.parametrize("norm", [nn.BatchNorm2d, partial(nn.GroupNorm, 16)])
def test_results_are_as_close_to_float64_as_torchs(norm, layout, dtype, mean):
    torch.manual_seed(0)
    x, dy = (
        layout(each).to(dtype)
        for each in torch.randn(2, 32, 128, 28, 28, device="cuda")
        + torch.tensor([mean, 0], device="cuda").view(2, 1, 1, 1, 1)
    )
    model = norm(128).to("cuda", torch.float32 if norm is nn.BatchNorm2d else dtype)
    ours, theirs = errors_from_float64(model, x, dy)
    # Both are noise of a few roundings, measured on as few as 128 values.
    # A mean near zero counts as exact if it is within a hundredth of one rounding of the data.
    least = 0.01 * torch.finfo(torch.float32).eps
    print(*(f"{mine:.2e} against {torchs:.2e}" for mine, torchs in zip(ours, theirs, strict=True)), sep=", ")
    assert all(mine <= max(1.5 * torchs, least) for mine, torchs in zip(ours, theirs, strict=True))


def small_cnn():
    torch.manual_seed(0)
    first = nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(inplace=True)
    second = nn.Conv2d(16, 32, 3, 2), nn.GroupNorm(4, 32), nn.SiLU(), nn.Conv2d(32, 32, 1), nn.BatchNorm2d(32)
    return nn.Sequential(*first, *second, nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 3)).cuda()


def trained_loss(wrap=lambda model: model):
    """The task is to tell which channel is brightest."""
    model, losses = wrap(small_cnn()), []
    optimizer = torch.optim.SGD(model.parameters(), 0.02, momentum=0.9)
    for _ in range(300):
        x = torch.randn(64, 3, 16, 16, device="cuda") + 0.3 * torch.randn(64, 3, 1, 1, device="cuda")
        with torch.autocast("cuda", torch.bfloat16):
            loss = functional.cross_entropy(model(x), x.mean((2, 3)).argmax(1))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses[-100:]).mean().item()


@pytest.mark.usefixtures("torch")
@pytest.mark.gpu
@pytest.mark.quick
def test_a_small_cnn_reaches_torchs_loss_also_under_distributed_data_parallel(calls, tmp_path):
    expected = trained_loss()
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/rendezvous", rank=0, world_size=1)
    try:
        with pycudnn.torch.enable(NOW):
            losses = trained_loss(), trained_loss(nn.parallel.DistributedDataParallel)
    finally:
        torch.distributed.destroy_process_group()
    print(f"loss: {expected:.4f} in torch, {losses[0]:.4f} under enable(), {losses[1]:.4f} with DDP")
    assert calls
    assert expected < 0.3
    assert losses == pytest.approx([expected] * 2, rel=0.03)


@pytest.mark.usefixtures("torch")
@pytest.mark.gpu
@pytest.mark.quick
def test_a_captured_step_updates_the_running_statistics_at_each_replay(calls):
    x = torch.randn(8, 3, 16, 16, device="cuda")
    theirs, ours, graph = small_cnn(), small_cnn(), torch.cuda.CUDAGraph()
    for _ in range(3):
        theirs.zero_grad()
        theirs(x).square().sum().backward()
    with pycudnn.torch.enable(NOW):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda.synchronize()
            ours(x).square().sum().backward()
            torch.cuda.synchronize()
        ours.zero_grad()
        calls.clear()
        with torch.cuda.graph(graph):
            ours(x).square().sum().backward()
    graph.replay()
    graph.replay()
    assert len(calls) == 6
    assert_close(
        *([*each.buffers(), *(p.grad for p in each.parameters())] for each in (ours, theirs)), rtol=0.02, atol=0.02
    )
