"""The public functions on arrays in host memory."""

import ctypes
import gc
import re

import numpy as np
import pytest

import pycudnn
from pycudnn import conv, conv_backward, conv_backward_bias, conv_backward_data, conv_backward_filter
from pycudnn.problem import DIRECTIONS
from tests.support.calls import call_function
from tests.support.harness import oracle_for
from tests.support.problems import random_problem
from tests.support.tensors import as_float64, tensors_of


def ones(*shape, dtype=np.float32, channels_last=False):
    if channels_last:
        return np.moveaxis(np.ones((shape[0], *shape[2:], shape[1]), dtype), -1, 1)
    return np.ones(shape, dtype)


X, W, Y = ones(2, 4, 5, 5), ones(6, 4, 3, 3), ones(2, 6, 3, 3)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.seeds(16)
def test_numpy_arrays(dtype, seed):
    problem = random_problem(seed, False, DIRECTIONS, dtype=dtype)
    oracle = oracle_for(problem, seed)
    arrays = {name: oracle.values[name].astype(tensor.dtype) for name, tensor in oracle.tensors.items()}
    for name, result in call_function(problem, arrays, alpha=oracle.alpha, beta=oracle.beta).items():
        assert result is arrays[name]
        oracle.assert_right(name, result.astype(np.float64))


@pytest.mark.seeds(8)
def test_torch_tensors_in_bfloat16(seed):
    torch = pytest.importorskip("torch")
    oracle = oracle_for(
        random_problem(seed, False, DIRECTIONS, dtype="bfloat16", accumulate=False, dw_dtype=None, db_dtype=None), 0
    )
    inputs = {name: tensor.requires_grad_() for name, tensor in tensors_of(oracle, oracle.inputs, "cpu").items()}
    for name, result in call_function(oracle.problem, inputs).items():
        assert (result.dtype, result.requires_grad) == (torch.bfloat16, False)
        oracle.assert_right(name, as_float64(result))


def test_torch_tensors_without_plain_memory_are_refused():
    torch = pytest.importorskip("torch")
    x = torch.ones(1, 1, 4)
    for odd in (x.to_sparse(), x.to("meta"), torch.ones(1, 1, 4, dtype=torch.cfloat).conj().imag):
        with pytest.raises(pycudnn.Error, match=r"^x (must be a dense|is lazily negated)"):
            conv(odd, x)


def test_activations_decide_the_layout_and_dw_follows_w():
    x_last, w_last, y_last = (ones(*array.shape, channels_last=True) for array in (X, W, Y))
    assert conv(X, w_last).flags.c_contiguous
    assert conv(x_last, W).strides == y_last.strides
    assert conv_backward_data(y_last, W, X.shape).strides == x_last.strides
    assert conv_backward_filter(x_last, y_last, W.shape).flags.c_contiguous
    assert [each.strides for each in conv_backward(Y, x_last, W)[:2]] == [x_last.strides, W.strides]
    assert [each.strides for each in conv_backward(Y, X, w_last)[:2]] == [X.strides, w_last.strides]


def test_backward_gives_only_what_is_needed():
    dx, dw, db = conv_backward(Y, X, W, [False, False, True])
    assert (dx, dw, db.tolist()) == (None, None, [18] * 6)
    assert conv_backward(Y, X, W, (False, False, False)) == (None, None, None)
    assert conv_backward_bias(Y.astype("float16"), out=ones(6), beta=2).tolist() == [20] * 6


def test_an_empty_batch():
    y = conv(X[:0], W)
    dx, dw, db = conv_backward(y, X[:0], W)
    assert (y.shape, dx.shape, dw.shape) == ((0, 6, 3, 3), (0, 4, 5, 5), W.shape)
    assert not dw.any()
    assert not db.any()


@pytest.mark.parametrize("make", [list, np.array, lambda values: (ctypes.c_int * 2)(*values)])
def test_a_mutable_argument_is_read_at_every_call(make):
    stride = make([1, 1])
    assert conv(X, W, stride=stride).shape == (2, 6, 3, 3)
    stride[0] = 2
    assert conv(X, W, stride=stride).shape == (2, 6, 2, 3)


def test_out_may_interleave_with_an_input_but_not_overlap_it():
    both, w = ones(1, 1, 8), np.full((1, 1, 1), 3, np.float32)
    conv(both[..., ::2], w, out=both[..., 1::2])
    assert both.ravel().tolist() == [1, 3] * 4
    with pytest.raises(ValueError, match="out overlaps x"):
        conv(both[..., :4], w, out=both[..., 3:7])


def read_only(array):
    return np.broadcast_to(array, array.shape)


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda out: conv(X, W.astype("float64"), out=out), TypeError, "w.dtype='float64' must be 'float32'"),
        (lambda out: conv(X.astype("int32"), W, out=out), TypeError, "x.dtype='int32'"),
        (lambda out: conv(X.astype(">f4"), W, out=out), TypeError, "x.dtype='>f4'"),
        (lambda out: conv(X.astype("float16"), W.astype("float16"), out=out), TypeError, "out.dtype='float32'"),
        (lambda out: conv(X.tolist(), W, out=out), TypeError, "x is a list, not an array"),
        (lambda out: conv(np.ma.array(X), W, out=out), TypeError, "masked"),
        (lambda out: conv(X, None, out=out), TypeError, "w=None"),
        (lambda out: conv(None, W, out=out), TypeError, "x=None"),
        (lambda out: conv(X[0, 0], W, out=out), ValueError, "x.shape=(5, 5)"),
        (lambda out: conv(X, W, ones(5), out=out), ValueError, "bias.shape=(5,) must be (6,)"),
        (lambda out: conv(X, W, padding=1, out=out), ValueError, "out.shape=(2, 6, 3, 3) must be (2, 6, 5, 5)"),
        (lambda out: conv(X, W, stride=1.0, out=out), TypeError, "stride=1.0"),
        (lambda out: conv(X, W, stride=lambda: 1, out=out), TypeError, "stride=<function"),
        (lambda out: conv(X, W, alpha="2", out=out), TypeError, "alpha='2'"),
        (lambda out: conv(X, W, stream=-1, out=out), ValueError, "stream=-1"),
        (lambda out: conv(X, W, options={}, out=out), TypeError, "options={}"),
        (lambda out: conv(X, W, beta=1), ValueError, "beta needs an out"),
        (lambda out: conv(X, W, out=read_only(out)), ValueError, "out is read-only"),
        (
            lambda out: conv(X, W, out=np.lib.stride_tricks.as_strided(out, strides=(4,) * 4)),
            ValueError,
            "overlaps itself",
        ),
        (lambda out: conv(X, pycudnn.View(256, W.shape, "float32"), out=out), ValueError, "w is on device='cuda:0'"),
        (lambda out: conv(pycudnn.View(0, X.shape, "float32"), W), ValueError, "its address is 0"),
        (lambda out: conv(pycudnn.View(258, X.shape, "float32"), W), ValueError, "misaligned"),
        (lambda out: conv_backward_data(X, W, X.shape), ValueError, "dy.shape=(2, 4, 5, 5) must be (2, 6, 3, 3)"),
        (lambda out: conv_backward(Y, X, W, out=out), TypeError, "out must be a triple"),
        (lambda out: conv_backward(Y, X, W, (0, 1, 1), out=(out, None, None)), ValueError, "out[0] is given"),
        (lambda out: conv_backward(Y, X, W, (True, True)), ValueError, "need=(True, True)"),
    ],
)
def test_bad_arguments_are_named_before_anything_is_written(call, kind, message):
    conv(X, W, out=Y.copy())  # A cached call must not let a bad one through.
    out = np.zeros_like(Y)
    with pytest.raises(kind, match=re.escape(message)) as caught:
        call(out)
    assert isinstance(caught.value, pycudnn.Error)
    assert not out.any()


def test_a_pinned_algorithm_is_not_silently_replaced_by_the_reference():
    with pytest.raises(pycudnn.NotSupportedError, match="host memory"):
        conv(X, W, options=pycudnn.Options(algorithm="graph"))


class OnlyDlpack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_dlpack_in_and_out():
    x = np.arange(200, dtype=np.float32).reshape(X.shape)[:, ::-1]
    y = conv(OnlyDlpack(x), W)
    assert isinstance(y, pycudnn.Array)
    assert conv_backward_bias(y).shape == (6,)
    exported = np.from_dlpack(y)
    del y
    gc.collect()
    np.testing.assert_array_equal(exported, conv(x, OnlyDlpack(W)))
    with pytest.raises(ValueError, match="out is read-only"):
        conv(X, W, out=OnlyDlpack(read_only(Y)))
