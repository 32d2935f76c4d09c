"""What `fuse` fuses and what it leaves alone, against the model that it was given."""

import copy

import pytest

torch = pytest.importorskip("torch")

from torch import nn
from torch.nn import functional

import pycudnn.torch
from tests.support.frontend import counting, only_pycudnn
from tests.support.fusion import Block, Wired, assert_same, fuse, images, listed, prepared

ACTIVATIONS = {
    "relu": nn.ReLU(inplace=True),
    "relu6": nn.ReLU6(),
    "silu": nn.SiLU(),
    "gelu": nn.GELU(),
    "gelu_tanh": nn.GELU("tanh"),
    "hardswish": nn.Hardswish(),
    "leaky_relu": nn.LeakyReLU(0.2, inplace=True),
}


@pytest.mark.quick_when(name=("relu", "leaky_relu"), device="cuda")
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_a_block_becomes_two_calls_for_any_size(device, name):
    model = prepared(Block(ACTIVATIONS[name]), device)
    fused = fuse(model, images(device))
    assert fused.fusions == (("depthwise", True, False, name), ("project.0", True, True, name))
    exact = copy.deepcopy(model).cpu()  # On CUDA, torch's hardswish takes a sixth in float32.
    assert_same(fused, lambda x: exact(x.cpu()).to(device), x := 4 * images(device, (3, 8, 5, 7)))
    profile = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU])
    with profile, only_pycudnn(), torch.no_grad():
        fused(x)
    assert not {"aten::add", "aten::add_", "aten::batch_norm"} & {each.name for each in profile.events()}


def test_the_result_has_the_layout_that_the_model_gives(device):
    model, x = prepared(Block(nn.ReLU()), device), images(device).contiguous(memory_format=torch.channels_last)
    fused = fuse(model, x)
    assert_same(fused, model, x)
    with torch.no_grad():
        assert fused(x).stride() == model(x).stride()


@pytest.mark.parametrize(
    ("conv", "norm"),
    [
        (nn.Conv1d(4, 6, 3, stride=2, padding=2, dilation=2, groups=2), nn.BatchNorm1d(6, eps=0.1)),
        (nn.Conv2d(4, 6, (1, 3), padding=1, padding_mode="reflect"), nn.BatchNorm2d(6, affine=False)),
        (nn.Conv2d(4, 6, (2, 3), padding="same"), nn.BatchNorm2d(6)),
        (nn.Conv3d(4, 6, 2, padding="valid", bias=False), nn.SyncBatchNorm(6)),
        (nn.ConvTranspose1d(4, 4, 3), nn.BatchNorm1d(4)),
        (nn.ConvTranspose2d(4, 6, 3, 2, 1, output_padding=1, groups=2), nn.BatchNorm2d(6)),
        (nn.utils.parametrizations.weight_norm(nn.Conv2d(4, 6, 3)), nn.BatchNorm2d(6)),
    ],
    ids=lambda each: type(each).__name__,
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_the_norm_is_folded_into_any_convolution(device, conv, norm):
    model = prepared(nn.Sequential(conv, norm), device)
    x = images(device, (2, 4, *[5] * len(conv.stride)))
    fused = fuse(model, x)
    assert (listed(fused), fused.skipped) == (["0: conv + batch norm"], ())
    assert_same(fused, model, x)


def _downsampled(s, x):
    y = s.m(s.a(x))
    y += s.n(s.b(x))
    return y.relu()


def _added_into_the_input(s, x):
    view = x[:, :1]
    x += s.m(s.a(x))
    return x.relu(), view


def _added_into_a_result_with_another_name(s, x):
    total = other_name = x.sin()
    view = total[:, :1]
    total += s.m(s.a(x))
    return other_name, view


def _added_into_a_new_result(s, x):
    total = x.sin()
    total += s.m(s.a(x))
    return total


def _input_changed_before_the_sum(s, x):
    y = s.m(s.a(x))
    x.flatten(2).mul_(2)
    return y + x


def _activated_as_a_statement(s, x):
    y = s.m(s.a(x))
    y.relu_()
    return y * 2


def _weight_that_changes(s, x):
    s.a.weight.data.mul_(0.5)
    return s.m(s.a(x)), s.n(s.b(x))


def _statistics_that_change(s, x):
    y = s.m(s.a(x))
    functional.batch_norm(x, s.m.running_mean, s.m.running_var, training=True)
    return y


def _frozen_norm(s, x):
    """This is the arithmetic of torchvision's and DETR's."""
    weight, bias, mean, variance = (each.reshape(1, -1, 1, 1) for each in (*s.m.parameters(), *list(s.m.buffers())[:2]))
    scale = weight * (variance + 1e-5).rsqrt()
    return (s.a(x) * scale.to(x.dtype) + (bias - mean * scale)).relu()


def _norm_by_its_definition(s, x):
    y = s.a(x)
    y -= s.m.running_mean.view(1, y.shape[1], 1, 1)
    y /= (s.m.running_var + 0.1).sqrt_()[:, None, None]
    return s.gain.type_as(y).expand_as(y) * y


def _sum_with_an_upsampled_level(s, x):
    y = s.m(functional.conv2d(x, s.a.weight, stride=2))
    return y + functional.interpolate(x, size=y.shape[-2:])


def _autocast_before_the_sum(s, x):
    y = s.a(x)
    with torch.autocast(x.device.type, torch.bfloat16):
        return y + x


def _unbatched(s, x):
    return functional.batch_norm(s.a(x[0]), s.m.running_mean[:6], s.m.running_var[:6])


NORM, ALL = "a: conv + batch norm", "a: conv + batch norm + residual + relu"
WIRINGS = {
    "downsampled": (_downsampled, [NORM, "b: conv + batch norm + residual + relu"]),
    "functions": (lambda s, x: torch.add(x, s.a(x)).clamp(0, 6), ["a: conv + residual + relu6"]),
    "aten": (lambda s, x: torch.ops.aten.relu.default(torch.ops.aten.add(s.m(s.a(x)), x)), [ALL]),
    "residual computed later": (lambda s, x: (s.m(s.a(x)) + x.sin()).relu(), [ALL]),
    "sum after the activation": (lambda s, x: x + functional.silu(s.m(s.a(x))), [f"{NORM} + silu"]),
    "used twice": (lambda s, x: s.m(s.a(x)) * s.n(s.a(x)), [NORM] * 2),
    "added into the input": (_added_into_the_input, [NORM]),
    "added into a view's base": (_added_into_a_result_with_another_name, [NORM]),
    "added into a new result": (_added_into_a_new_result, [f"{NORM} + residual"]),
    "input changed": (_input_changed_before_the_sum, [NORM]),
    "statement": (_activated_as_a_statement, [f"{NORM} + relu"]),
    "weight changed": (_weight_that_changes, ["b: conv + batch norm"]),
    "frozen norm": (_frozen_norm, [f"{NORM} + relu"]),
    "norm by its definition": (_norm_by_its_definition, [NORM]),
    "numbers": (lambda s, x: (1 - torch.sub(-s.a(x), s.gain, alpha=3) * 0.2 + x).relu(), [ALL]),
    "addcmul": (lambda s, x: s.n(torch.addcmul(s.gain, s.m(s.a(x)), s.gain.log(), value=2)), [NORM]),
    "halves of one tensor": (lambda s, x: s.a(x) * (pair := s.gain.repeat(2, 1, 1).chunk(2))[0] + pair[1], [NORM]),
    "weight from the input": (lambda s, x: functional.conv2d(x, s.a.weight * x.mean()).relu(), ["a: conv + relu"]),
}
LEFT_ALONE = {
    "returned": (lambda s, x: {"y": s.m(y := s.a(x)), "before the norm": y}, "is returned"),
    "two readers": (lambda s, x: s.m(y := s.a(x)) * s.n(y), "used in 2 places"),
    "doubled": (lambda s, x: (y := s.a(x)) + y, "added to it"),
    "alpha": (lambda s, x: torch.add(s.a(x), x, alpha=2), "the add that follows it cannot be fused"),
    "broadcast": (lambda s, x: x.mean(0, keepdim=True) + s.a(x), "another shape or layout"),
    "layout": (lambda s, x: x.transpose(2, 3) + s.a(x), "another shape or layout"),
    "autocast": (_autocast_before_the_sum, "added to it"),
    "hardtanh": (lambda s, x: functional.hardtanh(s.a(x), 0.0, 1.0), "the hardtanh that follows"),
    "reciprocal": (lambda s, x: s.gain / s.a(x), "the div that follows it cannot"),
    "floor": (lambda s, x: s.a(x).div(s.gain, rounding_mode="floor"), "the div that follows it cannot"),
    "scale by column": (lambda s, x: s.a(x) * s.gain.flatten()[:6], "the mul that follows it cannot"),
    "scale from the input": (lambda s, x: s.a(x) * x.mean(), "depend on the input"),
    "batch statistics": (lambda s, x: functional.batch_norm(s.a(x), None, None, training=True), "of the batch"),
    "statistics changed": (_statistics_that_change, "change"),
    "stride": (lambda s, x: functional.conv2d(x, s.a.weight, stride=x.shape[2] // 2).relu(), "its stride"),
    "unbatched": (_unbatched, "no batch axis"),
}


@pytest.mark.quick_when(name=("downsampled", "frozen norm"), device="cuda")
@pytest.mark.parametrize("name", WIRINGS)
def test_what_keeps_its_meaning_is_fused(device, name):
    wiring, fusions = WIRINGS[name]
    model, x = prepared(Wired(wiring), device), images(device)
    fused = fuse(model, x)
    assert listed(fused) == fusions
    assert_same(fused, model, x)


@pytest.mark.parametrize("name", LEFT_ALONE)
def test_a_convolution_that_is_left_alone_has_a_reason(device, name):
    wiring, reason = LEFT_ALONE[name]
    model, x = prepared(Wired(wiring), device), images(device)
    with pytest.warns(UserWarning, match=f"nothing to fuse in this Wired.* a: .*{reason}"):
        fused = pycudnn.torch.fuse(model, x)
    assert [each.layer for each in fused.skipped] == ["a", "b"]
    assert "did not run" in fused.skipped[1].reason
    assert_same(fused, model, x)


def test_a_residual_may_take_its_size_from_the_convolution(device):
    """Whether it is fused depends on the version of torch, which may work the size out from that of x."""
    model, x = prepared(Wired(_sum_with_an_upsampled_level), device), images(device)
    fused = fuse(model, x)
    assert fused.fusions[0].batch_norm
    assert_same(fused, model, images(device, (3, 8, 9, 7)))


def test_a_random_scale_is_drawn_anew_at_every_call(device):
    model, x = prepared(Wired(lambda s, x: s.a(x) * torch.rand_like(s.gain)), device), images(device)
    fused, results = fuse(model, x), []
    for each in (fused, model):
        torch.manual_seed(1)
        with torch.no_grad():
            results.append([each(x), each(x)])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(("groups", "bias", "is_ours"), [(1, True, True), (8, False, True), (1, False, False)])
def test_a_convolution_alone_is_taken_over_where_that_gains(device, groups, bias, is_ours):
    model, x = prepared(nn.Conv2d(8, 8, 3, groups=groups, bias=bias), device), images(device)
    fused = fuse(model, x)
    with counting() as counts:
        assert_same(fused, model, x)
    assert (listed(fused), counts) == ([], {"pycudnn": 2 * is_ours, "torch": 0})


def test_a_residual_may_later_broadcast(device):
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
def test_a_norm_stays_if_float16_cannot_hold_the_folded_weights(device, weight, variance, gains, is_fused):
    model = nn.Sequential(nn.Conv2d(8, 2, 1, bias=False), nn.BatchNorm2d(2)).to(device).eval()
    model[0].weight.data.fill_(weight)
    model[1].running_var.fill_(variance)
    model[1].weight.data.copy_(torch.tensor(gains))
    x = torch.full((2, 8, 2, 2), 1e-3 / (weight or 1), device=device)
    fused = fuse(model, x)
    assert len(fused.fusions) == 1
    assert torch.allclose(fused.half()(x.half()), model.half()(x.half()), rtol=2e-3, atol=1e-5)
    assert ["cannot hold" in each.reason for each in fused.skipped] == [True] * (not is_fused)


class _Branch(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


def test_layers_on_either_side_of_a_graph_break_are_fused(device):
    def stage():
        return nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.SiLU()

    model, x = prepared(nn.Sequential(*stage(), nn.Sequential(_Branch(), *stage())), device), images(device)
    fused = fuse(model, x)
    assert listed(fused) == [f"{name}: conv + batch norm + silu" for name in ("0", "3.1")]
    assert_same(fused, model, x)


def test_blocks_that_share_a_trace_each_have_their_own_weights(device):
    class Loop(nn.ModuleList):
        def forward(self, x):
            for block in self:
                x = block(x) if x.isfinite().all() else x
            return x

    model, x = prepared(Loop(Block(nn.ReLU()) for _ in range(3)), device), images(device)
    fused = fuse(model, x)
    assert [each.layer for each in fused.fusions] == [
        f"{n}.{name}" for n in "012" for name in ("depthwise", "project.0")
    ]
    assert_same(fused, model, x)


@pytest.mark.quick_when(device="cuda")
def test_norms_that_cannot_be_folded_and_doublings_are_fused_too(device):
    before = nn.BatchNorm2d(8), nn.ReLU(), nn.Upsample(scale_factor=2), nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8)
    model = prepared(nn.Sequential(*before, nn.GroupNorm(2, 8), nn.SiLU()), device)
    fused = fuse(model, images(device))
    assert fused.fusions == (("3", True, False, None),)
    assert_same(fused, model, x := images(device, (3, 8, 5, 7)))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile, torch.no_grad():
        fused(x)
    names = [each.name for each in profile.events()]
    assert not {"aten::batch_norm", "aten::group_norm", "aten::silu", "aten::upsample_nearest2d", "aten::flip"} & {
        *names
    }
