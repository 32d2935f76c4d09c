"""The oracle itself: against the definition written as loops, against torch, and against its own adjoints."""

import numpy as np
import pytest

import pycudnn
from pycudnn import reference
from tests.support.oracle import evaluate
from tests.support.problems import random_problem


def operands(seed):
    problem = random_problem(seed, depthwise=seed % 3 == 0)
    rng = np.random.default_rng(seed)
    shapes = {"x": problem.x_shape, "w": problem.w_shape, "dy": problem.y_shape}
    return problem, {name: rng.standard_normal(shape) for name, shape in shapes.items()}


def test_a_case_worked_by_hand():
    x, w = [[[1, 2, 3, 4]]], [[[10, 1]]]
    assert reference.conv(x, w, [0.5], padding=((1, 0),), stride=2).tolist() == [[[1.5, 23.5]]]
    assert reference.conv_transpose(x, w, None, 1, stride=2).tolist() == [[[10, 1, 20, 2, 30, 3, 40, 4, 0]]]


@pytest.mark.seeds(40)
def test_forward_follows_the_definition(seed):
    problem, values = operands(seed)
    y = evaluate(problem, "y", values)
    x, w, rng = values["x"], values["w"], np.random.default_rng(seed)
    per_group = problem.x_shape[1] // problem.groups
    for n, k, *at in ([0] * y.ndim, np.subtract(y.shape, 1), *rng.integers(y.shape, size=(6, y.ndim))):
        group, member = divmod(k, y.shape[1] // problem.groups)
        total = 0.0
        for c, *tap in np.ndindex(per_group, *w.shape[2:]):
            shift = np.multiply(tap, problem.dilation) - [before for before, _ in problem.padding]
            source = (at - shift) / problem.stride if problem.transposed else np.multiply(at, problem.stride) + shift
            if all(s % 1 == 0 and 0 <= s < size for s, size in zip(source, x.shape[2:], strict=True)):
                weight = w[group * per_group + c, member, *tap] if problem.transposed else w[k, c, *tap]
                total += weight * x[n, group * per_group + c, *map(int, source)]
        assert y[n, k, *at] == pytest.approx(total, abs=1e-11)


@pytest.mark.seeds(60)
def test_the_gradients_are_the_adjoints_of_forward(seed):
    problem, values = operands(seed)
    y, dx, dw = (evaluate(problem, name, values) for name in ("y", "dx", "dw"))
    assert np.vdot(dx, values["x"]) == pytest.approx(np.vdot(y, values["dy"]), abs=1e-8)
    assert np.vdot(dw, values["w"]) == pytest.approx(np.vdot(y, values["dy"]), abs=1e-8)


@pytest.mark.parametrize("transposed", [False, True])
def test_it_agrees_with_torch(transposed):
    torch = pytest.importorskip("torch")
    x, w, bias = (torch.randn(shape, dtype=torch.float64) for shape in ((2, 6, 9, 8), (6, 3, 3, 2), (6,)))
    geometry = {"stride": (2, 1), "padding": (1, 2), "dilation": (1, 3), "groups": 2}
    if transposed:
        geometry["output_padding"] = (1, 2)
    expected = (torch.nn.functional.conv_transpose2d if transposed else torch.nn.functional.conv2d)(
        x, w, bias, **geometry
    )
    actual = (reference.conv_transpose if transposed else reference.conv)(
        x.numpy(), w.numpy(), bias.numpy(), **geometry
    )
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-12)


def test_complex_numbers_are_not_cut_to_real_ones():
    with pytest.raises(pycudnn.ArgumentTypeError, match="x is not an array of real numbers"):
        reference.conv(np.ones((1, 1, 2), complex), np.ones((1, 1, 1)))
