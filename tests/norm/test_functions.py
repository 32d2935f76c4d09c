"""`pycudnn.batch_norm` and `group_norm` on NumPy arrays, and on views of the host that plays a GPU."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pycudnn
from pycudnn import ArgumentError, ArgumentTypeError


def test_a_batch_norm_of_known_values():
    x, running = np.array([[1.0, 10], [3, 10]]), (np.zeros(2), np.ones(2))
    y, mean, inv_std = pycudnn.batch_norm(x, np.array([2.0, 1]), np.array([0.0, 5]), *running, training=True, eps=3)
    assert_allclose([*y, mean, inv_std], [[-1, 5], [1, 5], [2, 10], [1 / 2, 3**-0.5]])
    assert_allclose(running, [[0.2, 1], [0.9 + 0.1 * 2, 0.9]])
    assert_allclose(pycudnn.batch_norm(x, None, None, mean, np.ones(2), eps=0, activation="relu").y, [[0, 0], [1, 0]])


@pytest.mark.parametrize("kind", ["batch", "fixed", "group"])
def test_the_gradients_are_those_of_finite_differences(kind):
    rng = np.random.default_rng(0)
    shapes = {"x": (3, 4, 5), "weight": 4, "bias": 4, "residual": (3, 4, 5)}
    given, dy = {name: rng.normal(size=shape) for name, shape in shapes.items()}, rng.normal(size=(3, 4, 5))
    layer = {"groups": 2} if kind == "group" else {"training": kind == "batch"}
    running = {"running_mean": np.full(4, 0.3), "running_var": np.full(4, 2.0)} if kind == "fixed" else {}
    name = "group_norm" if kind == "group" else "batch_norm"

    def forward(**changes):
        return getattr(pycudnn, name)(**given | changes, **layer, **running, activation="silu")

    _, mean, inv_std = forward()
    backward = getattr(pycudnn, f"{name}_backward")
    gradients = backward(dy, mean=mean, inv_std=inv_std, **given, **layer, activation="silu")
    for (name_of_input, value), gradient in zip(given.items(), gradients, strict=True):
        step = 1e-6 * rng.normal(size=value.shape)
        change = forward(**{name_of_input: value + step}).y - forward(**{name_of_input: value - step}).y
        assert (gradient * step).sum() == pytest.approx((change * dy).sum() / 2, rel=1e-6)


def test_results_follow_x_or_go_to_out():
    x = np.random.default_rng(0).normal(size=(2, 5, 3, 4)).astype(np.float16).transpose(0, 3, 1, 2)
    result = pycudnn.group_norm(x, 2, np.ones(4, np.float32))
    assert (result.y.strides, result.y.dtype, result.mean.shape, result.mean.dtype) == (
        x.strides,
        x.dtype,
        (2, 2),
        "f4",
    )
    out = pycudnn.NormResult(*map(np.zeros_like, result))
    assert pycudnn.group_norm(x, 2, out=out.y).y is out.y
    pycudnn.group_norm(x, 2, out=out, options=pycudnn.Options(algorithm="graph"))
    for pair in zip(out, result, strict=True):
        assert_array_equal(*pair)
    gradients = pycudnn.group_norm_backward(x, x, 2, result.mean, result.inv_std)
    assert [each is None for each in gradients] == [False, True, True, True]


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": np.ones(4)}, ArgumentError, r"x.shape=\(4,\) must have two axes"),
        ({"x": np.ones((1, 4))}, ArgumentError, "one value per channel"),
        ({"x": np.ones((2, 4), int)}, ArgumentTypeError, "x.dtype='int64'"),
        ({"x": np.broadcast_to(1.0, (2, 2**31))}, ArgumentError, "more channels than the limit"),
        ({"weight": np.ones(3)}, ArgumentError, r"weight.shape=\(3,\) must be \(4,\)"),
        ({"bias": np.ones(4, np.float32)}, ArgumentTypeError, "bias.dtype='float32' must be 'float64'"),
        ({"residual": np.ones((2, 1))}, ArgumentError, "residual.shape"),
        ({"running_var": None}, ArgumentError, "must both be given"),
        ({"running_var": np.broadcast_to(1.0, 4)}, ArgumentError, "running_var is read-only"),
        ({"out": np.ones((2, 5))}, ArgumentError, "out.shape"),
        ({"out": [None]}, ArgumentTypeError, "for each of y, mean, inv_std"),
        ({"eps": -1}, ArgumentError, "eps=-1.0"),
        ({"momentum": float("nan")}, ArgumentError, "momentum=nan"),
        ({"momentum": None}, ArgumentTypeError, "momentum=None"),
        ({"activation": "tanh"}, ArgumentError, "activation='tanh'"),
    ],
)
def test_a_wrong_argument_is_named_before_anything_is_written(changes, error, message):
    given = {"x": np.arange(8.0).reshape(2, 4), "running_mean": np.zeros(4), "running_var": np.ones(4)}
    with pytest.raises(error, match=message):
        pycudnn.batch_norm(**given | changes, training=True)
    assert_array_equal([given["running_mean"], given["running_var"]], [[0] * 4, [1] * 4])


def test_other_mistakes_are_named_too():
    x = np.ones((2, 4))
    with pytest.raises(ArgumentError, match="running_mean and running_var must be given"):
        pycudnn.batch_norm(x)
    with pytest.raises(ArgumentError, match="groups=3 must divide the 4 channels"):
        pycudnn.group_norm(x, 3)
    with pytest.raises(ArgumentError, match="out overlaps x"):
        pycudnn.group_norm(x, 2, out=x)
    with pytest.raises(ArgumentError, match=r"mean.shape=\(2, 4\)"):
        pycudnn.group_norm_backward(x, x, 2, x, x)
