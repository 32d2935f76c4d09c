"""A contiguous 16-bit model runs in channels-last once it is fused, and its caller sees nothing of that."""

import copy
from unittest import mock

import pytest

torch = pytest.importorskip("torch")

from torch import nn
from torch.nn import functional
from torch.testing import assert_close

from pycudnn.torch._fusion import backend, layer, layout
from tests.support.fusion import Block, Wired, fuse, images, listed, prepared
from tests.support.random_nets import RandomNet


@pytest.fixture
def always_channels_last():
    """The comparisons are in float64, which has no tensor cores and so would never be converted."""
    with (
        mock.patch.object(
            layout, "_share_transposed", lambda node: layout.is_convolution(node) and layout.is_image(node)
        ),
        mock.patch.object(layout, "COPY_COST", -1),
    ):
        yield


@pytest.fixture
def operands():
    """Has the weight and the input of each fused call."""
    seen, operator = [], layer.FUSED_CONVOLUTION

    def noting(number, w, bias, x, residual):
        seen.append((w, x))
        return operator(number, w, bias, x, residual)

    with mock.patch.object(layer, "FUSED_CONVOLUTION", noting):
        yield seen


def is_last(tensor):
    return tensor.is_contiguous(memory_format=torch.channels_last)


def assert_same_with_strides(fused, model, x):
    with torch.no_grad():
        assert_close(fused(x.clone()), model(x.clone()), rtol=1e-9, atol=1e-9, check_stride=True)


@pytest.mark.quick_when(device="cuda")
def test_a_16_bit_model_is_converted_at_its_ends(device, operands):
    stem = nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)
    head = nn.Conv2d(8, 8, 3), nn.ReLU(inplace=True), nn.Conv2d(8, 8, 3, bias=False)
    model = prepared(nn.Sequential(*stem, Block(nn.ReLU()), *head), device, torch.float16)
    exact = copy.deepcopy(model).double()
    with mock.patch.object(backend, "rewrite", wraps=backend.rewrite) as rewrite, torch.no_grad():
        fused = fuse(model, images(device, (2, 3, 16, 16), torch.float16))
        for x in (images(device, shape, torch.float16) for shape in ((2, 3, 16, 16), (3, 3, 15, 18))):
            operands.clear()
            ours, theirs, expected = fused(x), model(x), exact(x.double())
            assert ours.stride() == theirs.stride()
            assert (ours - expected).norm() <= 1e-2 * expected.norm()
            assert [is_last(w) and is_last(x) for w, x in operands] == [True] * 4
    assert rewrite.call_count == 1
    assert [str(each).partition(",")[0] for each in fused.skipped] == ["7: its result is returned"]
    assert_close(fused.state_dict(), model.state_dict(), rtol=0, atol=0, check_stride=True)


@pytest.mark.parametrize(
    ("wiring", "dtype"),
    [
        (lambda s, x: s.m(s.a(x)), torch.float16),
        (lambda s, x: s.a(s.b(s.a(s.b(x)))), torch.float32),
        (lambda s, x: s.a(s.b(s.a(s.b(x.mul_(2))))), torch.float16),
    ],
    ids=["too short", "32 bits", "writes"],
)
def test_other_models_stay_contiguous(device, operands, wiring, dtype):
    fuse(prepared(Wired(wiring), device, dtype), images(device, dtype=dtype))
    assert {w.is_contiguous() and x.is_contiguous() for w, x in operands} == {True}


def test_what_leaves_a_converted_region_lies_as_it_did(device, always_channels_last, operands):
    def wiring(s, x):
        y = s.m(s.a(x)).relu()
        pooled = functional.adaptive_avg_pool2d(y, 1)
        z = s.n(s.b(y)) + y.view(len(y), -1).flip(1).view(y.shape)
        return y, y[:, 1:], z.as_strided((5,), (3,)), pooled, functional.interpolate(pooled, 3, mode="bicubic")

    model, x = prepared(Wired(wiring), device), images(device)
    fused = fuse(model, x)
    assert_same_with_strides(fused, model, x)
    assert listed(fused) == ["a: conv + batch norm + relu", "b: conv + batch norm + residual"]
    assert all(is_last(w) for w, _ in operands)
    y, view, *_ = fused(x)
    assert y.untyped_storage() is view.untyped_storage()


@pytest.mark.seeds(3)
def test_a_random_network(device, always_channels_last, seed):
    model = RandomNet(seed).to(device, torch.float64).eval()
    x = images(device, (2, *model.input_shape[1:]))
    assert_same_with_strides(fuse(model, x), model, x)
