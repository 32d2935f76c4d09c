"""`torch.compile(model, backend="pycudnn")` against eager PyTorch."""

import copy
import logging
import random
from unittest import mock

import pytest

torch = pytest.importorskip("torch")

from torch import nn
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from pycudnn.errors import NotSupportedError
from pycudnn.torch._backend import layout, running
from pycudnn.torch._conv.kernels import Geometry
from pycudnn.torch._fusion.layer import Layer
from pycudnn.torch._graphs import upsampling
from tests.support.random_nets import RandomNet
from tools.data import nets


@pytest.fixture(autouse=True)
def fresh_compiler(monkeypatch):
    """On the CPU, too, a group norm is to make its input contiguous. torch's fake tensors assume that everywhere."""
    group_norm = torch.group_norm
    monkeypatch.setattr(
        torch, "group_norm", lambda x, *others, **keywords: group_norm(x.contiguous(), *others, **keywords)
    )
    torch.compiler.reset()


@pytest.fixture
def always_channels_last():
    """The comparisons are in float64, which has no tensor cores and so would never be converted.

    Their images are also too small for a doubling to be folded.
    """
    with mock.patch.object(layout, "_cost", return_value=-1), mock.patch.object(upsampling, "_is_large"):
        yield


@pytest.fixture
def graphs():
    """Has the names of the operators that each half of a graph ends up calling."""
    found, as_python = [], running.as_python

    def noting(module, is_backward):
        function = as_python(module, is_backward)
        calls = (node for node in module.graph.nodes if node.op == "call_function")
        found.append([name for node in calls if (name := node.target.__name__.partition(".")[0]) != "getitem"])
        return function

    with mock.patch.object(running, "as_python", noting):
        yield found


def results(run, model, x):
    """The outputs, the gradients, and the buffers afterwards."""
    x = x.detach().requires_grad_(torch.is_grad_enabled())
    outputs = run(x)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    if not torch.is_grad_enabled():
        return outputs, list(model.buffers())
    loss = sum((each * torch.linspace(-1, 2, each.shape[-1], device=x.device)).sin().sum() for each in outputs)
    return outputs, torch.autograd.grad(loss, (x, *model.parameters()), allow_unused=True), list(model.buffers())


def assert_same_strides(actual, expected):
    """The stride of an axis of size 1 enters no address."""
    for one, other in zip(*map(torch.utils._pytree.tree_leaves, (actual, expected)), strict=True):
        if other is not None:
            axes = zip(other.shape, one.stride(), other.stride(), strict=True)
            assert all(n == 1 or a == b for n, a, b in axes), (other.shape, one.stride(), other.stride())


def check(model, *inputs, strides=True, **keywords):
    eager, ours = model, copy.deepcopy(model)
    compiled = torch.compile(ours, backend="pycudnn", **{"fullgraph": True, **keywords})
    for x in inputs:
        expected, actual = results(eager, eager, x), results(compiled, ours, x)
        assert_close(actual, expected)
        if strides:
            assert_same_strides(actual, expected)


def image(device, *shape):
    return torch.randn(shape, dtype=torch.float64, device=device)


@pytest.mark.quick_when(seed=(0, 1, 2, 3))
@pytest.mark.seeds(10)
def test_random_graphs_give_eagers_values_and_strides(device, always_channels_last, exact_hardswish, seed):
    rng = random.Random(seed)
    model = RandomNet(seed).to(device, torch.float64).train(seed % 4 != 3)
    x = image(device, *model.input_shape)
    # For a channels-last batch of 1, the gradients of eager PyTorch itself can be wrong on the CPU.
    if rng.random() < 0.4 and len(x) > 1:
        model, x = (each.to(memory_format=model.channels_last) for each in (model, x))
    with torch.set_grad_enabled(seed % 3 != 2):
        check(model, x, 2 * x)


class Bottleneck(nn.Module):
    def __init__(self, before, after, stride):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(before, 4, 1, bias=False), nn.BatchNorm2d(4)
        self.conv2, self.bn2 = nn.Conv2d(4, after, 3, stride, 1, bias=False), nn.BatchNorm2d(after)
        shortcut = nn.Conv2d(before, after, 1, stride, bias=False), nn.BatchNorm2d(after)
        self.shortcut = nn.Sequential(*shortcut if before != after else ())

    def forward(self, x):
        y = self.bn2(self.conv2(functional.relu(self.bn1(self.conv1(x)), inplace=True)))
        y += self.shortcut(x)
        return y.relu_()


def resnet(device):
    stem = nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 5)
    blocks = Bottleneck(8, 8, 1), Bottleneck(8, 16, 2), Bottleneck(16, 16, 1)
    return nn.Sequential(*stem, *blocks, *head).to(device, torch.float64)


@pytest.mark.quick
def test_a_resnet_is_left_with_no_pass_between_its_convolutions_and_norms(device, always_channels_last, graphs, caplog):
    with caplog.at_level(logging.INFO, "pycudnn"):
        check(resnet(device), image(device, 3, 3, 14, 14), image(device, 3, 3, 14, 14))
    forward, backward = graphs
    assert (forward.count("norm_"), backward.count("norm_backward"), backward.count("add")) == (8, 8, 1)
    assert not {"relu", "add", "copy_", "threshold_backward"} & {*forward}
    assert "fuses batch_norm + residual + relu, 3 times" in caplog.text
    assert "makes 8 convolutions channels-last, and leaves 0 contiguous" in caplog.text


@pytest.mark.quick
def test_a_decoder_takes_its_residuals_and_doublings_into_its_convolutions(device, always_channels_last, graphs):
    """In float64, torch's convolutions on a GPU are never channels-last."""
    model, x = nets.decoder((64, 32), attends=True).to(device), image(device, 1, 16, 4, 5)
    with torch.no_grad():
        actual, expected = torch.compile(model, backend="pycudnn")(x.float()), copy.deepcopy(model).double()(x)
        assert (actual - expected).norm() < 3 * (model(x.float()) - expected).norm()
    assert actual.stride() == expected.stride()
    assert not {"silu", "interpolate"} & {*graphs[0]}
    assert graphs[0].count("fused_convolution") == 8


@pytest.mark.quick
def test_a_unet_takes_no_pass_for_the_gradient_of_a_bias_that_a_norm_cancels(device, always_channels_last, graphs):
    check(nets.UNet3d((4, 8)).to(device, torch.float64), image(device, 2, 1, 4, 6, 4))
    assert graphs[1].count("new_zeros") == 6


@pytest.mark.quick
def test_a_padded_average_pool_gets_the_right_gradient(device, always_channels_last):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.AvgPool2d(3, 1, 1), nn.Conv2d(4, 4, 3))
    check(model.to(device, torch.float64), image(device, 2, 3, 8, 7))


def test_it_saves_less_for_the_backward_pass_than_eager(device):
    def saved_bytes(run):
        saved = {}
        with torch.autograd.graph.saved_tensors_hooks(
            lambda each: saved.setdefault(each.data_ptr(), each), lambda each: each
        ):
            run(x)
        return sum(each.nbytes for each in saved.values())

    model, x = resnet(device), image(device, 3, 3, 14, 14)
    pooled_bytes = 3 * 8 * 12 * 12 * 8
    assert saved_bytes(torch.compile(model, backend="pycudnn")) <= saved_bytes(model) - pooled_bytes


def test_a_causal_video_decoder(device, always_channels_last):
    with torch.no_grad():
        check(nets.decoder((32, 32), is_video=True).to(device, torch.float64), image(device, 1, 16, 2, 3, 4))


@pytest.mark.quick
def test_dynamic_sizes_compile_once(device, always_channels_last, graphs):
    doubling = nn.Upsample(scale_factor=2), nn.Conv2d(8, 4, 3, padding=1), nn.GroupNorm(2, 4), nn.SiLU()
    model = nn.Sequential(Bottleneck(3, 8, 1), *doubling, nn.Upsample(scale_factor=1.5, mode="bilinear"))
    sizes = (2, 3, 6, 7), (5, 3, 9, 4)
    check(model.to(device, torch.float64), *(image(device, *each) for each in sizes), dynamic=True)
    assert len(graphs) == 2


class Checkpointed(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(
            nets.Residual(32, 32, lambda *sizes: nn.Conv2d(*sizes, padding=1)) for _ in range(2)
        )

    def forward(self, x):
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False)
        return x


def test_checkpointed_norms_are_fused_and_computed_again(device, always_channels_last, graphs):
    check(Checkpointed().to(device, torch.float64), image(device, 2, 32, 3, 4))
    assert [each.count("norm_") for each in graphs] == [4, 4]


@pytest.mark.quick_when(rest="inductor")
@pytest.mark.parametrize("rest", ["aot_eager", "inductor"])
def test_another_backend_takes_the_rest(device, always_channels_last, rest):
    if rest == "inductor" and device == "cpu":
        pytest.skip("inductor would spend most of a minute in g++")
    model = nn.Sequential(Bottleneck(3, 8, 2), nn.Tanh(), nn.Conv2d(8, 4, 1), nn.ReLU()).to(device, torch.float64)
    check(model, image(device, 2, 3, 6, 6), options={"rest": rest})


def test_unknown_options_are_refused(device):
    for keywords, message in (({"options": {"rets": "inductor"}}, "'rets'"), ({"mode": "max-autotune"}, "no modes")):
        with pytest.raises(Exception, match=f"ArgumentError: .*{message}"):
            torch.compile(resnet(device), backend="pycudnn", **keywords)(image(device, 2, 3, 8, 8))


def test_a_region_stays_contiguous_where_its_borders_cost_more_than_it_gains(device, caplog):
    def fenced(layers):
        return nn.Sequential(nn.Softmax(3), *(nn.Conv2d(8, 8, 3, padding=1) for _ in range(layers)), nn.Softmax(3))

    for layers, counts in ((1, "0 convolutions channels-last, and leaves 1"), (4, "4 convolutions channels-last")):
        with caplog.at_level(logging.INFO, "pycudnn"), torch.no_grad():
            model, x = fenced(layers).to(device).bfloat16(), image(device, 2, 8, 16, 16).bfloat16()
            assert torch.compile(model, backend="pycudnn")(x).is_contiguous()
        assert counts in caplog.text


@pytest.mark.quick
def test_under_autocast_it_is_as_close_to_float64_as_eager(device, graphs):
    exact = nn.Sequential(Bottleneck(3, 32, 1), nets.Residual(32, 64, lambda *sizes: nn.Conv2d(*sizes, padding="same")))
    exact, x = exact.to(device, torch.float64), image(device, 8, 3, 12, 12)
    eager, ours = (copy.deepcopy(exact).float() for _ in range(2))
    expected = results(exact, exact, x)

    def errors(run, model):
        found = results(torch.autocast(device, torch.bfloat16)(run), model, x.float())
        leaves = (torch.utils._pytree.tree_leaves(each[:2]) for each in (found, expected))
        return found, sum((a - b).square().sum() for a, b in zip(*leaves, strict=True)).sqrt()

    (theirs, their_error), (actual, error) = (
        errors(eager.__call__, eager),
        errors(torch.compile(ours, backend="pycudnn").__call__, ours),
    )
    assert error < 1.2 * their_error
    assert_close(actual, theirs, atol=float("inf"), rtol=0, check_stride=True)
    assert all("cast_each" in each for each in graphs)


def trained_twice(run, model, x):
    for _ in range(2):
        model.zero_grad()
        run(x).square().sum().backward()
    return [*model.buffers(), *(each.grad for each in model.parameters())]


@pytest.mark.quick
def test_distributed_data_parallel_splits_the_graph(device, always_channels_last, graphs, tmp_path):
    eager = nn.Sequential(Bottleneck(3, 128, 1), nn.Conv2d(128, 128, 3), Bottleneck(128, 8, 1)).to(
        device, torch.float64
    )
    ours, x = copy.deepcopy(eager), image(device, 2, 3, 5, 5)
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/rendezvous", rank=0, world_size=1)
    try:
        compiled = torch.compile(nn.parallel.DistributedDataParallel(ours), backend="pycudnn")
        assert_close(trained_twice(compiled, ours, x), trained_twice(eager, eager, x))
    finally:
        torch.distributed.destroy_process_group()
    assert len(graphs) == 4
    assert sum(each.count("norm_") for each in graphs) == 6


@pytest.mark.gpu
@pytest.mark.quick
@pytest.mark.usefixtures("torch")
def test_a_step_can_be_captured_after_one_call(always_channels_last):
    eager, x = resnet("cuda"), image("cuda", 3, 3, 14, 14)
    compiled = torch.compile(ours := copy.deepcopy(eager), backend="pycudnn")
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        compiled(x).square().sum().backward()
    ours.zero_grad()
    with torch.cuda.graph(graph, stream=stream):
        compiled(x).square().sum().backward()
    graph.replay()
    assert_close([*ours.buffers(), *(each.grad for each in ours.parameters())], trained_twice(eager, eager, x))


class Excited(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.gate = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Conv2d(8, 8, 1)

    def forward(self, x):
        y = functional.silu(self.norm(self.conv(x)))
        y = y * self.gate(y.mean((2, 3), keepdim=True)).sigmoid()
        return (y * y.new_ones(len(y), 1, 1, 1)).sum((2, 3))


def test_a_squeeze_and_excitation_stays_channels_last(device, always_channels_last, graphs):
    check(Excited().to(device, torch.float64), image(device, 2, 3, 6, 7))
    assert "addcmul" in graphs[1]
    assert graphs[0].count("_to_copy") == 1 or device == "cuda"


class Program(nn.Module):
    """Calls a function of itself and x, which may use its layers and its buffers."""

    def __init__(self, device, function):
        super().__init__()
        self.function, self.norm = function, nn.BatchNorm2d(4)
        self.conv, self.up = nn.Conv2d(4, 4, 3, padding=1), nn.ConvTranspose2d(4, 4, 2, 2)
        for name in ("current", "previous"):
            self.register_buffer(name, torch.randn(4))
        self.to(device, torch.float64)

    def forward(self, x):
        return self.function(self, x)


def remembers(self, x):
    y = self.conv(x) + self.current.sum()
    self.previous.copy_(self.current)
    self.current.add_(1)
    return y


def selects(self, x):
    chosen = x[x.sum((1, 2, 3)) > -100]
    return functional.interpolate(self.conv(chosen).relu() + chosen, scale_factor=2.0)


def clamps_zeros(self, x):
    return functional.batch_norm(self.conv(x), None, None, 0 * self.norm.weight, self.norm.bias, True).clamp(min=0)


def pools_a_volume(self, x):
    return functional.max_pool3d(self.conv(x), 2)


def broadcasts_to_more_axes(self, x):
    return self.conv(x) * x.new_ones(2, 1, 1, 1, 1, 1)


def adds_its_input_to_a_norm(self, x):
    return (self.norm(y := self.up(x)) + y).relu()


@pytest.mark.parametrize(
    "function", [remembers, selects, clamps_zeros, pools_a_volume, broadcasts_to_more_axes, adds_its_input_to_a_norm]
)
def test_unusual_programs(device, always_channels_last, function):
    check(Program(device, function), image(device, 2, 4, 5, 6))


@pytest.mark.quick
def test_outputs_that_are_views_of_each_other_stay_so(device, always_channels_last):
    model = Program(device, lambda self, x: (y := self.norm(self.conv(x)), y.flatten(1), y[:, 1:]))
    with torch.no_grad():
        y, *views = torch.compile(model, backend="pycudnn")(image(device, 2, 4, 5, 6))
    y.fill_(7)
    assert all((each == 7).all() for each in views)


@pytest.mark.quick
@pytest.mark.parametrize("training", [True, False])
def test_a_norm_takes_in_the_bias_of_a_transposed_convolution(device, always_channels_last, training):
    norms = nn.BatchNorm2d(4), nn.InstanceNorm2d(4), nn.InstanceNorm2d(4, track_running_stats=True), nn.GroupNorm(2, 4)
    model = nn.Sequential(*(layer for norm in norms for layer in (nn.ConvTranspose2d(4, 4, 2), norm)))
    with mock.patch.object(running, "as_python", wraps=running.as_python) as halves:
        check(model.to(device, torch.float64).train(training), image(device, 2, 4, 3, 4))
    layers = (
        halves.call_args_list[0]
        .args[0]
        .graph.find_nodes(op="call_function", target=torch.ops.pycudnn.convolution.default)
    )
    assert [node.args[2] is not None for node in layers] == [False, False, training, True]


def test_steps_that_change_nothing_take_no_pass(device, graphs):
    model = Program(device, lambda self, x: (self.conv(functional.dropout(self.norm(x), 0.0)) + x) / 1.0)
    check(model, image(device, 2, 4, 5, 6))
    assert not {"clone", "div"} & {*graphs[0], *graphs[1]}


@pytest.mark.filterwarnings("ignore:.*is deprecated")
def test_a_small_doubling_stays_one_call_under_any_name(device, graphs):
    model = Program(device, lambda self, x: self.conv(functional.upsample_nearest(x, scale_factor=2)))
    check(model, image(device, 2, 4, 5, 6))
    assert graphs[0] == ["interpolate", "convolution"]


@pytest.mark.gpu
@pytest.mark.quick
@pytest.mark.usefixtures("torch")
def test_an_interpolated_output_has_the_dtype_that_autocast_gives_it():
    model = nn.Sequential(nn.Conv2d(4, 4, 3), nn.Upsample(scale_factor=2, mode="bilinear")).cuda()
    with torch.autocast("cuda"):
        x = image("cuda", 2, 4, 5, 6).float()
        assert torch.compile(model, backend="pycudnn")(x).dtype == model(x).dtype


def test_a_checkpointed_batch_norm_can_run_twice_before_its_backward_pass(device):
    model = Program(device, lambda self, x: checkpoint(self.norm, self.conv(x), use_reentrant=False))
    x = image(device, 2, 4, 5, 6)
    actual, expected = (
        torch.autograd.grad((run(x) * run(2 * x).sin()).sum(), model.conv.weight)
        for run in (torch.compile(model, backend="pycudnn"), model)
    )
    assert_close(actual, expected)


def test_a_later_step_can_retain_its_graph(device):
    model, x = Program(device, lambda self, x: self.norm(self.conv(x)).sin().sum()), image(device, 2, 4, 5, 6)
    compiled, w = torch.compile(model, backend="pycudnn"), model.conv.weight
    first, loss = torch.autograd.grad(compiled(x), w), compiled(x)
    for retains in (True, False):
        assert_close(torch.autograd.grad(loss, w, retain_graph=retains), first)


def test_a_gradient_penalty_is_refused_even_if_no_input_was_saved(device):
    model = Program(device, lambda self, x: functional.conv2d(2 * x, 2 * self.conv.weight).sum())
    x = image(device, 2, 4, 5, 6).requires_grad_()
    loss = torch.compile(model, backend="pycudnn")(x)
    with pytest.raises((NotSupportedError, RuntimeError), match=r"no second derivative|double backward"):
        (loss + torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()).backward()


def test_a_fused_layer_has_the_same_number_whatever_came_before():
    """Inductor's disk cache would otherwise give one process the sizes of another's layer."""
    first, second = (Layer(Geometry([step], [0], [1], False, [0], 1), "relu", 0.01, False) for step in (1, 2))
    with mock.patch.dict("pycudnn.torch._fusion.layer._layers", clear=True):
        numbers = first.number(), second.number()
    with mock.patch.dict("pycudnn.torch._fusion.layer._layers", clear=True):
        assert (second.number(), first.number()) == numbers[::-1] != numbers


@pytest.mark.quick_when(name="efficientnet_b0")
@pytest.mark.parametrize("name", ["efficientnet_b0", "resnet18", "convnext_atto", "densenet121"])
def test_models_of_timm(device, always_channels_last, name):
    if device == "cpu":
        pytest.skip("the reference would take minutes")
    model = pytest.importorskip("timm").create_model(name, num_classes=4)
    check(model.to(device, torch.float64), image(device, 2, 3, 64, 64))
