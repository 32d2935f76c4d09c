"""Stride rules, and that the caller's strides never change."""

import ctypes
import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import pycudnn
from pycudnn import cudnn
from pycudnn._core.strides import is_channels_last, overlaps_itself
from pycudnn.cudnn import raw


@pytest.mark.parametrize(
    ("shape", "strides", "channels_last", "fixed"),
    [
        ((8, 1, 3, 3), (9, 77, 3, 1), False, (9, 9, 3, 1)),
        ((8, 1, 3, 3), (9, 9, 3, 1), True, (9, 1, 3, 1)),
        ((8, 4, 1, 1), (4, 1, 4, 4), False, (4, 1, 1, 1)),
        ((8, 4, 1, 1), (4, 1, 1, 1), True, (4, 1, 4, 4)),
        ((1, 2, 1, 3, 1), (0, 1, -5, 2, 2**40), True, (6, 1, 6, 2, 2)),
        # The new stride follows from the sizes, not from the strides of a slice.
        ((1, 4, 5), (3, 100, 2), False, (20, 100, 2)),
    ],
)
def test_size_one_axes_get_their_packed_stride(shape, strides, channels_last, fixed):
    assert cudnn.fix_size_one_dim_stride(shape, strides, channels_last) == fixed


@pytest.mark.parametrize("container", [list, np.array, lambda values: (ctypes.c_int64 * 4)(*values)])
def test_the_callers_strides_are_only_read(container):
    shape, strides = container([64, 64, 1, 1]), container([64, 1, 1, 1])
    assert cudnn.fix_size_one_dim_stride(shape, strides, True) == (64, 1, 64, 64)
    assert cudnn.TensorDescriptor(shape, strides, "float32", channels_last=True).strides == (64, 1, 64, 64)
    backend = cudnn.Tensor(shape, strides, "float32", channels_last=True)._describe(1)
    assert backend.get(raw.CUDNN_ATTR_TENSOR_STRIDES) == [64, 1, 64, 64]
    assert list(strides) == [64, 1, 1, 1]


def test_a_pointwise_weight_keeps_its_strides_and_never_decides_the_layout():
    rng = np.random.default_rng(0)
    w, x = rng.standard_normal((64, 64, 1, 1)), rng.standard_normal((2, 10, 10, 64)).transpose(0, 3, 1, 2)
    strides = w.strides
    channels_last, contiguous = pycudnn.conv(x, w), pycudnn.conv(np.ascontiguousarray(x), w)
    assert channels_last.strides == x.strides
    assert contiguous.flags.c_contiguous
    assert w.strides == strides
    np.testing.assert_allclose(channels_last, contiguous, rtol=0, atol=1e-12)


@pytest.mark.parametrize(
    ("shape", "strides", "expected"),
    [
        ((2, 3, 4, 5), (60, 1, 15, 3), True),
        ((2, 3, 4, 5), (200, -2, 50, 8), True),
        ((2, 3, 4, 5), (0, 1, 0, 0), True),
        ((1, 3, 1, 5), (1, 2, 1, 6), True),
        ((2, 3, 4, 5), (60, 20, 5, 1), False),
        ((2, 1, 4, 5), (20, 1, 5, 1), False),
        ((2, 3, 1, 1), (3, 1, 3, 3), False),
        ((2, 3, 4, 5), (0, 0, 0, 0), False),
        ((2, 3, 4), (8, 1, 1), False),
        ((2, 3, 4), (1, 2, 6), False),
    ],
)
def test_the_layout_rule(shape, strides, expected):
    assert is_channels_last(shape, strides) == expected


@given(st.lists(st.tuples(st.integers(1, 4), st.integers(-7, 7)), min_size=1, max_size=4))
def test_self_overlap_is_found_exactly(axes):
    shape, strides = zip(*axes, strict=True)
    offsets = [np.dot(index, strides) for index in itertools.product(*map(range, shape))]
    assert overlaps_itself(shape, strides) == (len(set(offsets)) < len(offsets))
