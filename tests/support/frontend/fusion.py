"""`fuse`, against the model that it was given."""

import copy
import io
import logging
import threading
from collections import OrderedDict
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.nn import functional

import pycudnn.torch
from pycudnn import ArgumentError
from pycudnn.torch import fuse
from tests.support.frontend.common import counting, only_pycudnn


class Block(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.depthwise, self.norm = nn.Conv2d(8, 8, 3, padding="same", groups=8, bias=False), nn.BatchNorm2d(8)
        self.project = nn.Sequential(nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8), nn.Dropout(), nn.Identity())
        self.activation = activation

    def forward(self, x):
        y = self.project(self.activation(self.norm(self.depthwise(x))))
        y += x
        return self.activation(y)


class Wired(nn.Module):
    """Two convolutions with their norms, used as `wiring` says."""

    def __init__(self, wiring):
        super().__init__()
        self.a, self.b = (nn.Conv2d(8, 8, 3, padding=1) for _ in range(2))
        self.m, self.n, self.wiring = nn.BatchNorm2d(8), nn.BatchNorm2d(8), wiring
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, *arguments):
        return self.wiring(self, *arguments)


@dataclass
class Output(OrderedDict):
    """Like those of transformers."""

    logits: torch.Tensor

    def __post_init__(self):
        self["logits"] = self.logits


def prepared(model, device, dtype=torch.float64):
    """A new norm does next to nothing, which would hide a wrong fold."""
    for name, tensor in model.state_dict().items():
        if tensor.dim() == 1:
            tensor.uniform_(0.5, 2) if name.endswith("var") else tensor.normal_()
    return model.to(device, dtype).eval()


def images(device, shape=(2, 8, 6, 6), dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, device=device)


def listed(fused):
    return list(map(str, fused.fusions))


def assert_same(fused, model, *tensors):
    """Twice, since a model may have state, and with what it does to its inputs."""
    for _ in range(2):
        ours, theirs = ([each.clone() for each in tensors] for _ in range(2))
        with torch.no_grad():
            torch.testing.assert_close((fused(*ours), ours), (model(*theirs), theirs), rtol=1e-11, atol=1e-11)


def _downsampled(s, x):
    y = s.m(s.a(x))
    y += s.n(s.b(x))
    return y.relu()


def _added_into_the_input(s, x):
    view = x[:, :1]
    x += s.m(s.a(x))
    return x.relu(), view


def _residual_changed_meanwhile(s, x):
    y = s.m(s.a(x))
    x.mul_(2)
    return y + x


def _activated_as_a_statement(s, x):
    y = s.m(s.a(x))
    y.relu_()
    return y * 2


def _weight_that_changes(s, x):
    s.a.weight.data.mul_(0.5)
    return s.m(s.a(x)), s.n(s.b(x))


def _sizes_counted_in_place(s, x):
    count = first = x.shape[0]
    count += 1
    return s.m(s.a(x)) * count / first


def _as_timm_writes_a_norm(s, x):
    y = s.a(x)
    torch._assert(y.ndim == 4, f"got {y.ndim} axes")
    return functional.batch_norm(y, s.m.running_mean, s.m.running_var, s.m.weight, s.m.bias, False, 0.1, 0.01) + x


WIRINGS = [
    (_downsampled, ["a: conv + batch norm", "b: conv + batch norm + residual + relu"]),
    (lambda s, x: torch.add(x, s.a(x)).relu_(), ["a: conv + residual + relu"]),
    (lambda s, x: x + functional.silu(s.m(s.a(x))), ["a: conv + batch norm + silu"]),
    (lambda s, x: s.m(s.a(x)) * s.n(s.a(x)), ["a: conv + batch norm"] * 2),
    (lambda s, x: {"y": s.m(y := s.a(x)), "before the norm": y}, []),
    (lambda s, x: (y := s.a(x)) + y, []),
    (lambda s, x: torch.add(s.a(x), x, alpha=2).relu(), []),
    (lambda s, x: (x.mean(0, keepdim=True) + s.a(x)).relu(), []),
    (lambda s, x: (x.transpose(2, 3) + s.a(x)).relu(), []),
    (lambda s, x: (s.a(x) + 1).relu(), []),
    (lambda s, x: functional.hardtanh(s.a(x), 0.0, 1.0), []),
    (lambda s, x: s.a(s.m(x)), []),
    (lambda s, x: functional.conv2d(x, s.a.weight * 2).relu(), []),
    (lambda s, x: functional.conv2d(x, s.a.weight, stride=x.shape[0]).relu(), []),
    (lambda s, x: s.m(functional.conv2d(x.to(s.a.weight.dtype), s.a.weight)), ["a: conv + batch norm"]),
    (_as_timm_writes_a_norm, ["a: conv + batch norm + residual"]),
    (lambda s, x: functional.batch_norm(s.a(x), s.m.running_mean, s.m.running_var, training=True), []),
    (_added_into_the_input, ["a: conv + batch norm"]),
    (_residual_changed_meanwhile, ["a: conv + batch norm"]),
    (_activated_as_a_statement, ["a: conv + batch norm"]),
    (_weight_that_changes, ["b: conv + batch norm"]),
    (_sizes_counted_in_place, ["a: conv + batch norm"]),
]


def _branching(s, x):
    return s.m(s.a(x)) if x.sum() > 0 else s.n(s.b(x))


def _counting(s, x):
    s.calls = s.calls + 1
    return s.m(s.a(x)) * s.calls


def _without_autocast(s, x):
    with torch.autocast("cpu", enabled=False):
        return s.m(s.a(x))


class TestFuse:
    @pytest.mark.parametrize(
        ("name", "activation"),
        [
            *(("relu", nn.ReLU(inplace=True)), ("relu6", nn.ReLU6()), ("silu", nn.SiLU())),
            *(("gelu", nn.GELU()), ("gelu_tanh", nn.GELU("tanh")), ("hardswish", nn.Hardswish())),
        ],
    )
    def test_a_block_becomes_two_calls_for_any_size(self, device, name, activation):
        model = prepared(Block(activation), device)
        state, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
        fused = fuse(model, torch.ones(1, 8, 4, 4, dtype=torch.float64, device=device))
        assert fused.fusions == (("depthwise", True, False, name), ("project.0", True, True, name))
        assert f"project.0: conv + batch norm + residual + {name}" in repr(fused)
        assert torch.equal(torch.get_rng_state(), random_state)
        torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
        assert all(each.requires_grad for each in model.parameters())
        exact = copy.deepcopy(model).cpu()  # On CUDA, torch's hardswish takes a sixth in float32.
        for x in (4 * images(device), images(device, (3, 8, 5, 7)).contiguous(memory_format=torch.channels_last)):
            assert_same(fused, lambda x: exact(x.cpu()).to(device), x)
            with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile, only_pycudnn():
                y = fused(x)
            assert not {"aten::add", "aten::batch_norm"} & {each.name for each in profile.events()}
            assert y.stride() == model(x).stride()

    @pytest.mark.parametrize(
        ("conv", "norm", "is_fused"),
        [
            (nn.Conv1d(4, 6, 3, stride=2, padding=2, dilation=2, groups=2), nn.BatchNorm1d(6, eps=0.1), True),
            (nn.Conv2d(4, 6, (1, 3), padding=1, padding_mode="reflect"), nn.BatchNorm2d(6, affine=False), True),
            (nn.Conv3d(4, 6, 2, padding="valid", bias=False), nn.SyncBatchNorm(6), True),
            (nn.ConvTranspose1d(4, 4, 3), nn.BatchNorm1d(4), True),
            (nn.ConvTranspose2d(4, 6, 3, 2, 1, output_padding=1, groups=2), nn.BatchNorm2d(6), True),
            (nn.Conv2d(4, 6, 3), nn.BatchNorm2d(6, track_running_stats=False), False),
            (nn.Conv2d(4, 6, 2, padding="same"), nn.BatchNorm2d(6), False),
            (nn.utils.parametrizations.weight_norm(nn.Conv2d(4, 6, 3)), nn.BatchNorm2d(6), False),
        ],
        ids=lambda each: type(each).__name__,
    )
    @pytest.mark.filterwarnings("ignore:Using padding='same'")
    def test_the_norm_is_folded_into_any_convolution(self, device, conv, norm, is_fused):
        model = prepared(nn.Sequential(conv, norm), device)
        x = images(device, (2, 4, *[5] * len(conv.stride)))
        fused = fuse(model, x)
        assert listed(fused) == ["0: conv + batch norm"] * is_fused
        assert_same(fused, model, x)

    @pytest.mark.parametrize(("wiring", "fusions"), WIRINGS, ids=range(len(WIRINGS)))
    def test_only_what_keeps_its_meaning_is_fused(self, device, wiring, fusions):
        model, x = prepared(Wired(wiring), device), images(device)
        fused = fuse(model, x)
        assert listed(fused) == fusions
        assert_same(fused, model, x)

    @pytest.mark.parametrize(("groups", "bias", "is_ours"), [(1, True, True), (8, False, True), (1, False, False)])
    def test_a_convolution_alone_is_taken_over_where_that_gains(self, device, groups, bias, is_ours):
        model, x = prepared(nn.Sequential(nn.Conv2d(8, 8, 3, groups=groups, bias=bias)), device), images(device)
        fused = fuse(model, x)
        with counting() as counts:
            assert_same(fused, model, x)
        assert (listed(fused), counts) == ([], {"pycudnn": 2 * is_ours, "torch": 0})

    def test_a_residual_may_later_broadcast(self, device):
        model, x = prepared(Wired(lambda s, x, other: (s.a(x) + other).relu()), device), images(device)
        fused = fuse(model, x, x)
        assert listed(fused) == ["a: conv + residual + relu"]
        assert_same(fused, model, x, images(device, (1, 8, 1, 6)))
        assert_same(fused, model, x[:1], x)
        assert_same(fused, model, x[:0], x[:0])

    @pytest.mark.parametrize(
        ("weight", "variance", "gains", "is_fused"),
        [(1000, 1, [1000, 1], False), (1e-4, 1e4, [1, 1], False), (0.1, 1, [1e-6, 1], True), (0, 1, [0, 0], True)],
        ids=["overflow", "underflow", "a dead channel", "zeros"],
    )
    def test_a_norm_stays_if_float16_cannot_hold_the_folded_weights(self, device, weight, variance, gains, is_fused):
        model = nn.Sequential(nn.Conv2d(8, 2, 1, bias=False), nn.BatchNorm2d(2)).to(device, torch.float16).eval()
        model[0].weight.data.fill_(weight)
        model[1].running_var.fill_(variance)
        model[1].weight.data.copy_(torch.tensor(gains))
        x = torch.full((1, 8, 2, 2), 1e-3 / (weight or 1), dtype=torch.float16, device=device)
        fused = fuse(model, x)
        assert len(fused.fusions) == is_fused
        torch.testing.assert_close(fused(x), model(x))

    @pytest.mark.parametrize("wiring", [_branching, _counting, _without_autocast])
    def test_what_cannot_be_traced_runs_whole_or_is_refused(self, device, wiring, caplog):
        model, x = prepared(nn.Sequential(Wired(wiring), Block(nn.ReLU())), device), images(device).abs()
        with caplog.at_level(logging.INFO, "pycudnn"):
            fused = fuse(model, x)
        assert "nothing is fused in model.0" in caplog.text
        assert [each.layer for each in fused.fusions] == ["1.depthwise", "1.project.0"]
        assert_same(fused, model, x)
        assert_same(fused, model, -x)
        with pytest.raises(ArgumentError, match="cannot trace the model's forward"):
            fuse(model[0], x)

    @pytest.mark.filterwarnings("ignore::FutureWarning")
    def test_hooks_are_still_called(self, device):
        model, x = prepared(Block(nn.ReLU()), device), images(device)
        model.norm.register_forward_hook(lambda _, __, y: y * 2)
        nn.utils.weight_norm(model.project[0])
        fused = fuse(model, x)
        assert listed(fused) == []
        assert_same(fused, model, x)
        model.register_forward_hook(lambda *_: None)
        with pytest.raises(ArgumentError, match="has hooks"):
            fuse(model, x)

    @pytest.mark.parametrize(
        "wiring",
        [
            lambda s, x: s.a(x) if isinstance(x, torch.Tensor) else s.b(x),
            lambda s, x: s.a(x) + torch.randn(6).to(x),
            lambda s, x: s.a(x) * s.scale.mul_(2),
        ],
    )
    def test_a_trace_that_computes_something_else_is_refused(self, device, wiring):
        model = prepared(Wired(wiring), device)
        model.scale = torch.ones(())
        with pytest.raises(ArgumentError, match="cannot trace the model: its trace"):
            fuse(model, images(device))

    def test_arguments_that_are_not_tensors_are_fixed(self, device):
        class Model(Block):
            def forward(self, pair, twice, mask=None):
                y = super().forward(pair[0] * pair[1]["gain"]) * (2 if twice else 1)
                return y if mask is None else y * mask

        model, x = prepared(Model(nn.ReLU()), device), images(device)
        fused, pair = fuse(model, [x, {"gain": x}], True), [2 * x, {"gain": x[:1]}]
        torch.testing.assert_close(fused(pair, twice=True), model(pair, True))
        for arguments, keywords in [
            ((pair, False), {}),
            ((pair, True, x), {}),
            ((pair, True), {"mask": x}),
            (([x[0], pair[1]], True), {}),
        ]:
            with pytest.raises(ArgumentError, match="was fused for the arguments"):
                fused(*arguments, **keywords)

    @pytest.mark.parametrize("kind", [dict, OrderedDict, Output])
    def test_a_result_keeps_its_class(self, device, kind):
        model, x = prepared(Wired(lambda s, x: kind(logits=s.m(s.a(x)))), device), images(device)
        fused = fuse(model, x)
        assert type(fused(x)) is kind
        assert_same(fused, model, x)

    def test_mistakes_are_named(self, device):
        model, x = prepared(Block(nn.ReLU()), device), images(device)
        with pytest.raises(ArgumentError, match="cannot be trained"):
            fuse(model, x).train()
        with pytest.raises(ArgumentError, match="example inputs"):
            fuse(model)
        with pytest.raises(TypeError, match="not a method"):
            fuse(model.forward, x)
        with pytest.raises(RuntimeError, match="channels"):
            fuse(model, x[:, :3])
        model.lock = threading.Lock()
        with pytest.raises(ArgumentError, match="a copy of the model"):
            fuse(model, x)
        model.project[1].train()
        with pytest.raises(ArgumentError, match=r"model\.project\.1 is in training mode"):
            fuse(model, x)

    def test_it_is_a_module_like_any_other(self, device, compiler):
        model, x = prepared(Block(nn.SiLU()), device), images(device)
        with torch.inference_mode():
            fused = fuse(model, x.clone())
        torch.save(fused, file := io.BytesIO())
        loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
        for each in (loaded, copy.deepcopy(fused).eval(), torch.compile(fused, backend=compiler, fullgraph=True)):
            assert_same(each, model, x)
        x.requires_grad_()
        torch.testing.assert_close(*(torch.autograd.grad(each(x).sum(), x) for each in (fused, model)))
        torch.testing.assert_close(fused.to("cpu", torch.float32)(x.cpu().float()), model(x).cpu().float())

    def test_under_autocast_it_is_as_near_float32_as_the_model_is(self, device):
        model, x = prepared(Block(nn.ReLU()), device, torch.float32), images(device, dtype=torch.float32)
        fused, exact = fuse(model, x), model(x)
        with torch.autocast(device, torch.bfloat16), torch.no_grad():
            ours, theirs = fused(x), model(x)
        assert ours.dtype == theirs.dtype
        assert (ours - exact).norm() <= 1.5 * (theirs - exact).norm()

    def test_it_follows_enable(self, device):
        model, x = prepared(Block(nn.ReLU()), device), images(device)
        fused = fuse(model, x)
        with pycudnn.torch.enable(only=lambda problem: problem.groups > 1), counting() as counts:
            y = fused(x)
        assert counts == {"pycudnn": 1, "torch": 1}
        torch.testing.assert_close(y, model(x))
