"""Makes random calls of `conv_general_dilated`, and compares ours with lax's.

Operands hold -1, 0 and 1. Every sum is then a small whole number, which any dtype and any order of adding gets right.
"""

from functools import partial
from typing import NamedTuple

import jax
import numpy as np
from jax import lax
from jax.interpreters import mlir

import pycudnn.jax
from pycudnn.jax._handler import TARGET

NHWC = ("NHWC", "HWIO", "NHWC")
# These programs take far longer to compile than to run.
_QUICKLY = {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}
_lower_for_the_cpu = mlir._platform_specific_lowerings["cpu"][lax.conv_general_dilated_p].rule


def _padding_first(lhs, rhs, *, padding, lhs_dilation, **params):
    edges = [(0, 0, 0)] * lhs.ndim
    for axis, pair, step in zip(params["dimension_numbers"].lhs_spec[2:], padding, lhs_dilation, strict=True):
        edges[axis] = (*pair, step - 1)
    plain = {"padding": ((0, 0),) * len(padding), "lhs_dilation": (1,) * len(padding)}
    return lax.conv_general_dilated_p.bind(lax.pad(lhs, np.zeros((), lhs.dtype), edges), rhs, **plain, **params)


@partial(mlir.register_lowering, lax.conv_general_dilated_p, platform="cpu")
def _lower_with_right_crops(context, *operands, **params):
    """With some negative paddings, XLA's convolution for the CPU reads other rows, or past the end of the array."""
    crops = any(min(pair) < 0 for pair in params["padding"])
    return (mlir.lower_fun(_padding_first, False) if crops else _lower_for_the_cpu)(context, *operands, **params)


class Case(NamedTuple):
    lhs_shape: tuple
    rhs_shape: tuple
    keywords: dict
    dtype: str = "float32"

    def of(self, convolve):
        return partial(convolve, **self.keywords)

    def operands(self):
        """Returns x, w and dy, and then a tangent for x and one for w."""
        x, w, tx, tw = whole_numbers(*[self.lhs_shape, self.rhs_shape] * 2, dtype=self.dtype)
        y = jax.eval_shape(self.of(lax.conv_general_dilated), x, w)
        return x, w, *whole_numbers(y.shape, dtype=y.dtype), tx, tw


def whole_numbers(*shapes, dtype="float32"):
    rng = np.random.default_rng(len(shapes))
    return [rng.integers(-1, 2, shape).astype(jax.numpy.dtype(dtype)) for shape in shapes]


def layer(x_shape, w_shape, stride=1, padding="SAME", dtype="float32", **keywords):
    """Returns a case in NHWC and HWIO, whose groups follow from the shapes."""
    fixed = {"dimension_numbers": NHWC, "feature_group_count": x_shape[3] // w_shape[2]}
    return Case(x_shape, w_shape, {"window_strides": (stride, stride), "padding": padding, **fixed, **keywords}, dtype)


def random_case(seed, dtypes=("float32",)):
    rng = np.random.default_rng(seed)

    def pick(*values):
        return values[rng.integers(len(values))]

    rank, groups = pick(1, 2, 2, 3), pick(1, 2, 4, 8)
    depth, multiplier = pick((1, 1), (1, 1), (1, 2), (2, 1), (3, 2), (4, 4), (8, 8))
    by_batch = rng.random() < 0.25

    def per_axis(*values):
        return tuple(pick(*values) for _ in range(rank))

    lhs_dilation = per_axis(1, 2, 3) if rng.random() < 0.3 else None
    strides = per_axis(1) if lhs_dilation and rng.random() < 0.8 else per_axis(1, 1, 2, 3)
    pairs = per_axis((0, 0), (1, 1), (1, 1), (2, 0), (0, 1), (1, 2), (2, 2), (4, 1), (-1, 1), (1, -1))
    lhs = (2 * groups, depth) if by_batch else (pick(1, 2, 3), groups * depth)
    shapes = (*lhs, *per_axis(6, 7, 9)), (groups * multiplier, depth, *per_axis(1, 2, 3, 3))

    size = rank + 2
    first, last, hwio = tuple(range(size)), (0, size - 1, *range(1, size - 1)), (size - 1, rank, *range(rank))
    shuffled = [tuple(rng.permutation(size).tolist()) for _ in range(3)]
    specs = pick((first, first, first), (last, hwio, last), (last, hwio, last), shuffled)
    keywords = {
        "window_strides": strides,
        "padding": pairs if lhs_dilation else pick("SAME", "SAME_LOWER", "VALID", pairs, pairs),
        "lhs_dilation": lhs_dilation,
        "rhs_dilation": pick(None, None, per_axis(1, 2)),
        "dimension_numbers": lax.ConvDimensionNumbers(*specs),
        "batch_group_count" if by_batch else "feature_group_count": groups,
        "precision": pick(None, "highest", lax.Precision.DEFAULT),
    }
    laid_out = (tuple(shape[axis] for axis in np.argsort(spec)) for shape, spec in zip(shapes, specs, strict=False))
    return Case(*laid_out, keywords, pick(*dtypes))


def three_passes(conv, x, w, dy, *_):
    y, backward = jax.vjp(conv, x, w)
    return y, *backward(dy)


def two_orders(conv, x, w, dy, tx, tw):
    """Returns the value, its tangent and gradients, and the gradients of those."""
    gradients, backward = jax.vjp(lambda *each: three_passes(conv, *each)[1:], x, w, dy)
    return *jax.jvp(conv, (x, w), (tx, tw)), *gradients, *backward((tx, tw))


def assert_like_lax(function, *operands):
    """`function` takes a convolution and the operands. Returns how many calls of our handler its program has."""
    lowered = jax.jit(partial(function, pycudnn.jax.conv_general_dilated)).lower(*operands)
    actual = lowered.compile(_QUICKLY if jax.default_backend() == "cpu" else None)(*operands)
    with jax.default_device(jax.devices("cpu")[0]):
        expected = jax.jit(partial(function, lax.conv_general_dilated), compiler_options=_QUICKLY)(*operands)
    assert_same(actual, expected)
    return lowered.as_text().count(f"@{TARGET}(")


def assert_same(actual, expected):
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        # On a GPU, XLA may choose an FFT for a pass that is left to it. A wrong term is off by at least 1.
        np.testing.assert_allclose(np.asarray(ours, np.float64), np.asarray(theirs, np.float64), rtol=0, atol=0.01)


def check_case(case, derivatives=three_passes):
    return assert_like_lax(lambda convolve, *each: derivatives(case.of(convolve), *each), *case.operands())


def cpu_mesh(kind):
    """`kind` names the type of its one axis."""
    return jax.sharding.Mesh(jax.devices("cpu")[:2], ["batch"], axis_types=(jax.sharding.AxisType[kind],))
