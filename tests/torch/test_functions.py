"""`pycudnn.torch`'s functions against those of torch."""

import re

import pytest

torch = pytest.importorskip("torch")

from torch.nn import functional

import pycudnn.torch
from tests.support.frontend import counting, only_pycudnn, randn


def _with_gradients(y, operands):
    # In place, as an activation often is; and the gradient of a sum has zero strides.
    return y.detach().clone(), *torch.autograd.grad(y.add_(1).sum(), operands)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    ("name", "shapes", "arguments"),
    [
        ("conv1d", [(2, 4, 9), (6, 2, 3), (6,)], (2, 1, 2, 2)),
        ("conv2d", [(3, 7, 6), (4, 3, 2, 3), (4,)], (1, "same", (3, 1))),
        ("conv2d", [(2, 3, 7, 6), (4, 3, 2, 3), (4,)], ([2], "valid")),
        ("conv3d", [(1, 2, 4, 5, 6), (3, 2, 2, 3, 4), (3,)], (1, "same")),
        ("conv_transpose1d", [(4, 5), (4, 3, 3), (6,)], (3, 1, 2, 2, 2)),
        ("conv_transpose2d", [(2, 4, 5, 4), (4, 3, 3, 2), (3,)], ((2, 1), (1, 0), (1, 0))),
        ("conv_transpose3d", [(2, 2, 3, 3, 3), (2, 3, 2, 2, 2), (3,)], (2,)),
    ],
)
def test_the_signatures_are_torchs(device, name, shapes, arguments):
    operands = randn(device, *shapes)
    expected = _with_gradients(getattr(functional, name)(*operands, *arguments), operands)
    with only_pycudnn():
        actual = _with_gradients(getattr(pycudnn.torch, name)(*operands, *arguments), operands)
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_gradients_of_a_tile_that_is_a_crop(device, rank):
    image, errors, w = randn(device, (2, 4, *[12] * rank), (2, 6, *[9] * rank), (6, 2, *[3] * rank))
    x, dy = image[(..., *[slice(3, 10)] * rank)], errors[(..., *[slice(1, 5)] * rank)]
    keywords = {"stride": 2, "padding": (1,) * rank, "groups": 2}
    for name, arguments in ((f"conv{rank}d_input", (x.shape, w, dy)), (f"conv{rank}d_weight", (x, w.shape, dy))):
        expected = getattr(torch.nn.grad, name)(*arguments, **keywords)
        with only_pycudnn():
            actual = getattr(pycudnn.torch.grad, name)(*arguments, **keywords)
            derivative = torch.autograd.grad(actual.square().sum(), errors)
        torch.testing.assert_close(actual, expected)
        torch.testing.assert_close(derivative, torch.autograd.grad(expected.square().sum(), errors))


@pytest.mark.parametrize("keywords", [{"stride": 1.0}, {"padding": (0, 0.0)}, {"groups": 1.0}])
def test_a_gradient_refuses_a_float_even_after_the_integer_that_it_equals(device, keywords):
    w, dy = randn(device, (4, 3, 3, 3), (2, 4, 4, 4))
    for padding in (0, (0, 0)):
        pycudnn.torch.grad.conv2d_input((2, 3, 6, 6), w, dy, padding=padding)
    with pytest.raises((RuntimeError, TypeError)) as expected:
        torch.nn.grad.conv2d_input((2, 3, 6, 6), w, dy, **keywords)
    with pytest.raises(expected.type):
        pycudnn.torch.grad.conv2d_input((2, 3, 6, 6), w, dy, **keywords)


@pytest.mark.parametrize(
    "changes",
    [
        {"stride": 0},
        {"stride": 1.5},
        {"stride": (1, 1, 1)},
        {"padding": -1},
        {"padding": "causal"},
        {"padding": "same", "stride": 2},
        {"dilation": 4},
        {"groups": 2},
        {"bias": torch.ones(5, dtype=torch.float64)},
        {"bias": torch.ones(4, dtype=torch.float32)},
        {"weight": torch.ones(4, 3, 3, 3, dtype=torch.float32)},
        {"weight": torch.ones(4, 3, 3, dtype=torch.float64)},
        {"input": torch.ones(6, 6, dtype=torch.float64)},
        {"input": None},
    ],
)
def test_errors_are_torchs(device, changes):
    x, w = randn(device, (2, 3, 6, 6), (4, 3, 3, 3))
    arguments = {"input": x, "weight": w, "bias": None, "stride": 1, "padding": 0, "dilation": 1, "groups": 1}
    arguments |= {name: each.to(device) if torch.is_tensor(each) else each for name, each in changes.items()}
    with pytest.raises((RuntimeError, TypeError)) as expected:
        functional.conv2d(*arguments.values())
    message = re.escape(str(expected.value))
    with pytest.raises(expected.type, match=message):
        pycudnn.torch.conv2d(**arguments)
    with pycudnn.torch.enable(), pytest.raises(expected.type, match=message):
        functional.conv2d(*arguments.values())


@pytest.mark.parametrize(("batch", "dtype"), [(2, torch.complex128), (0, torch.float64)])
def test_what_is_not_supported_goes_to_torch(device, batch, dtype):
    operands = randn(device, (batch, 3, 6, 6), (4, 3, 3, 3), dtype=dtype)
    expected = functional.conv2d(*operands)
    with counting() as counts:
        torch.testing.assert_close(pycudnn.torch.conv2d(*operands), expected)
    assert counts == {"pycudnn": 0, "torch": 1}
    with pycudnn.torch.enable(), counting() as counts:
        torch.testing.assert_close(functional.conv2d(*operands), expected)
    assert counts["torch"] > 0


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_nothing_is_recorded_without_grad_mode(device, mode):
    x, w = randn(device, (2, 3, 6, 6), (4, 3, 3, 3))
    with mode(), only_pycudnn():
        y = pycudnn.torch.conv2d(x, w)
    assert (y.requires_grad, y.is_inference()) == (False, mode is torch.inference_mode)
    torch.testing.assert_close(y, functional.conv2d(x, w))


def test_a_lazily_negated_operand(device):
    x, w = randn(device, (2, 3, 6, 6), (4, 3, 3, 3))
    with only_pycudnn():
        torch.testing.assert_close(pycudnn.torch.conv2d(x._neg_view(), w), -functional.conv2d(x, w))


@pytest.mark.quick
def test_autocast(device):
    x, w, bias = randn(device, (2, 8, 6, 6), (8, 8, 3, 3), (8,), dtype=torch.float32)
    with torch.autocast(device, torch.bfloat16), only_pycudnn():
        y = pycudnn.torch.conv2d(x, w, bias)
    assert torch.equal(y, pycudnn.torch.conv2d(x.bfloat16(), w.bfloat16(), bias.bfloat16()))
    assert torch.autograd.grad(y.sum(), w)[0].dtype == torch.float32


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_they_compile_without_a_break(device, compiler):
    operands = randn(device, (2, 3, 7, 6), (4, 3, 3, 3), (4,))
    expected = _with_gradients(functional.conv2d(*operands, padding="same"), operands)
    torch.compiler.reset()
    compiled = torch.compile(
        lambda *operands: pycudnn.torch.conv2d(*operands, padding="same"), backend=compiler, fullgraph=True
    )
    with only_pycudnn():
        torch.testing.assert_close(_with_gradients(compiled(*operands), operands), expected)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_model_holds_our_operators(device, strict):
    class Model(torch.nn.Conv2d):
        def forward(self, x):
            y = pycudnn.torch.conv_transpose2d(pycudnn.torch.conv2d(x, self.weight, self.bias), self.weight)
            return pycudnn.torch.grad.conv2d_weight(y, self.weight.shape, pycudnn.torch.conv2d(y, self.weight))

    x, other = (each.detach() for each in randn(device, (2, 3, 6, 6), (5, 3, 6, 6)))
    model = Model(3, 4, 3, device=device, dtype=x.dtype)
    exported = torch.export.export(model, (x,), dynamic_shapes=[{0: torch.export.Dim.AUTO}], strict=strict)
    targets = [str(node.target) for node in exported.graph.nodes if "conv" in str(node.target)]
    assert targets == ["pycudnn.convolution.default"] * 3 + ["pycudnn.convolution_backward.default"]
    with only_pycudnn():
        torch.testing.assert_close(exported.module()(other), model(other))
