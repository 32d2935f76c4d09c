"""Derivatives of every order, through the functions and under `enable()`."""

from functools import partial

import pytest

torch = pytest.importorskip("torch")

from torch.nn import functional

import pycudnn.torch
from tests.support.frontend import counting, only_pycudnn, randn

# function, x, w, output channels, keywords
LAYERS = {
    "dense": ("conv2d", (2, 3, 6, 5), (4, 3, 3, 2), 4, {"stride": (2, 1), "padding": 1}),
    "grouped": ("conv3d", (2, 4, 4, 5, 4), (6, 2, 2, 2, 2), 6, {"groups": 2, "dilation": (1, 2, 1)}),
    "depthwise": ("conv2d", (2, 4, 6, 6), (4, 1, 3, 3), 4, {"groups": 4, "padding": 1}),
    "transposed": ("conv_transpose1d", (2, 4, 5), (4, 3, 3), 6, {"groups": 2, "stride": 2, "output_padding": 1}),
}


def layer(name, module, device):
    function, x_shape, w_shape, channels, keywords = LAYERS[name]
    torch.manual_seed(0)
    return partial(getattr(module, function), **keywords), randn(device, x_shape, w_shape, (channels,))


@pytest.fixture(params=["functions", "enable"])
def route(request, device):
    """Returns the module whose convolutions run through pycudnn from then on."""

    def start():
        if request.param == "functions":
            return pycudnn.torch
        pycudnn.torch.enable()
        return functional

    return start


@pytest.mark.quick_when(name="depthwise")
@pytest.mark.parametrize("name", LAYERS)
def test_three_orders(device, route, name):
    conv, operands = layer(name, route(), device)

    def gradients(*operands):
        return torch.autograd.grad(conv(*operands).sin().mean(), operands, create_graph=True)

    # Some of cuDNN's gradients are summed in no fixed order.
    checking = {"fast_mode": True, "nondet_tol": 1e-12}
    with only_pycudnn():
        assert torch.autograd.gradcheck(conv, operands, **checking)
        assert torch.autograd.gradgradcheck(conv, operands, **checking)
        assert torch.autograd.gradgradcheck(gradients, operands, **checking)


def test_the_second_derivative_does_not_loop_over_groups(device, route):
    conv, operands = layer("depthwise", route(), device)
    gradients = torch.autograd.grad(conv(*operands), operands, *randn(device, (2, 4, 6, 6)), create_graph=True)
    with counting() as counts:
        sum(gradient.square().sum() for gradient in gradients).backward()
    assert counts == {"pycudnn": 3, "torch": 0}


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:There is a performance drop")
def test_forward_mode_and_batched_gradients(device, route):
    conv, operands = layer("dense", route(), device)
    checking = {"fast_mode": True, "nondet_tol": 1e-12, "check_batched_grad": True}
    assert torch.autograd.gradcheck(conv, operands, check_forward_ad=True, **checking)
    assert torch.autograd.gradgradcheck(conv, operands, check_fwd_over_rev=True, **checking)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("outer", [torch.func.jacrev, torch.func.jacfwd])
def test_a_hessian_by_torch_func(device, route, outer):
    def hessian(module):
        conv, (x, w, bias) = layer("transposed", module, device)
        return outer(torch.func.grad(lambda w: conv(x, w, bias).sin().sum()))(w)

    expected = hessian(functional)
    torch.testing.assert_close(hessian(route()), expected)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_compiled_second_derivative(device, route):
    def penalty_gradient(module):
        conv, operands = layer("depthwise", module, device)
        x, w, bias = (operand.detach() for operand in operands)
        inner = torch.func.grad(lambda x, w: conv(x, w, bias).sin().sum())
        return torch.func.grad(lambda w: inner(x, w).square().sum()), w

    function, w = penalty_gradient(functional)
    expected = function(w)
    function, w = penalty_gradient(route())
    torch.compiler.reset()
    torch.testing.assert_close(torch.compile(function, backend="aot_eager", fullgraph=True)(w), expected)
