"""Descriptors, errors and loading, with the real cuDNN."""

import copy
import ctypes
import gc
import pickle
import re
import subprocess
from contextlib import closing

import numpy as np
import pytest

import pycudnn
from pycudnn import cudnn
from pycudnn.cudnn import ConvolutionDescriptor, FilterDescriptor, TensorDescriptor
from pycudnn.cudnn._library import library
from tests.support.workers import Worker


def test_the_version_is_that_of_the_wheel():
    assert cudnn.version() >= (9, 19, 0)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", np.float32, np.dtype("float64")])
def test_descriptors_are_read_back_from_cudnn(dtype):
    x = TensorDescriptor([1, 3, 4, 5, 6], [7, 1, 90, 18, 3], dtype, channels_last=True)
    w = FilterDescriptor((8, 1, 3, 3), dtype, channels_last=True)
    assert (x.shape, x.strides) == ((1, 3, 4, 5, 6), (360, 1, 90, 18, 3))
    assert (w.shape, w.channels_last) == ((8, 1, 3, 3), True)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: TensorDescriptor((2**32 + 5, 1, 1), (1, 1, 1), "float32"), "shape[0]=4294967301 must be at most"),
        (lambda: TensorDescriptor((2, 1, 1), (2**32 + 1, 1, 1), "float32"), "strides[0]=4294967297 must be at most"),
        (lambda: TensorDescriptor((2, 2, 2), (4, -2, 1), "float32"), "strides[1]=-2 must be at least 1"),
        (lambda: TensorDescriptor((2, 2, 2), (4, 1), "float32"), "one entry for each axis"),
        (lambda: TensorDescriptor((2, 0, 2), (4, 2, 1), "float32"), "shape[1]=0"),
        (lambda: TensorDescriptor((2, 2, 2.0), (4, 2, 1), "float32"), "shape[2]=2.0 must be an integer"),
        (lambda: FilterDescriptor((2, 2), "float32"), "3 to 8 axes"),
        (lambda: FilterDescriptor((2, 2, 2), "int8"), "dtype='int8'"),
        (lambda: ConvolutionDescriptor((2**32, 0), (1, 1), (1, 1), "float32"), "padding[0]=4294967296"),
        (lambda: ConvolutionDescriptor((0, 0), (0, 1), (1, 1), "float32"), "stride[0]=0"),
        (lambda: ConvolutionDescriptor((0, 0), (1, 1), (1,), "float32"), "dilation=(1,)"),
        (lambda: ConvolutionDescriptor((0, 0), (1, 1), (1, 1), "float32", groups=2**32 + 1), "groups=4294967297"),
        (lambda: ConvolutionDescriptor((0, 0), (1, 1), (1, 1), "float32", math="fast"), "math='fast'"),
    ],
)
def test_bad_values_are_refused_before_ctypes_narrows_them(make, message):
    with pytest.raises((pycudnn.ArgumentError, pycudnn.ArgumentTypeError), match=re.escape(message)):
        make()


def test_an_error_carries_the_call_the_status_and_the_reason():
    with pytest.raises(cudnn.CudnnError) as caught:
        ConvolutionDescriptor((0, 0), (1, 1), (1, 1), "bfloat16")
    error = pickle.loads(pickle.dumps(caught.value))
    assert isinstance(error, ValueError)
    assert (error.call, error.status // 1000) == ("cudnnSetConvolutionNdDescriptor", 2)
    assert "dataType" in error.reason
    assert all(part in str(error) for part in (error.call, "CUDNN_STATUS_BAD_PARAM", error.reason))


def test_what_cudnn_cannot_describe_is_not_supported():
    with pytest.raises(pycudnn.NotSupportedError, match="cudnnSetTensorNdDescriptor"):
        TensorDescriptor((4, 2, 1), (2**30, 1, 1), "float16")
    with pytest.raises(pycudnn.NotSupportedError, match=r"2\^31 elements"):
        FilterDescriptor((2**16, 2**16, 1), "float16")


def test_tf32_is_forbidden_unless_asked_for():
    def math_type(**keywords):
        value = ctypes.c_int(-1)
        with ConvolutionDescriptor((0, 0), (1, 1), (1, 1), "float32", **keywords) as conv:
            library()._shared_object.cudnnGetConvolutionMathType(ctypes.c_void_p(conv._address), ctypes.byref(value))
        return value.value

    assert (math_type(), math_type(math="default"), math_type(math=1)) == (3, 0, 1)


def test_a_descriptor_has_one_owner_and_is_destroyed_once(monkeypatch):
    destroyed, destroy = [], library().cudnnDestroyTensorDescriptor
    monkeypatch.setattr(library(), "cudnnDestroyTensorDescriptor", lambda address: destroyed.append(destroy(address)))
    with TensorDescriptor((1, 1, 1), (1, 1, 1), "float32") as closed, pytest.raises(TypeError, match="one owner"):
        copy.copy(closed)
    closed.close()
    assert len(destroyed) == 1
    TensorDescriptor((1, 1, 1), (1, 1, 1), "float32")
    with pytest.raises(pycudnn.NotSupportedError):
        TensorDescriptor((4, 2, 1), (2**30, 1, 1), "float32")
    gc.collect()
    assert len(destroyed) == 3


def _check_run():
    x_data, w_data, y_data = np.ones((1, 2, 1, 4), "f"), np.ones((2, 2, 1, 2), "f"), np.ones((1, 2, 1, 3), "f")
    x, y = (TensorDescriptor(a.shape, [s // 4 for s in a.strides], "float32") for a in (x_data, y_data))
    w, conv = FilterDescriptor(w_data.shape, "float32"), ConvolutionDescriptor((0, 0), (1, 1), (1, 1), "float32")
    handle, closed = cudnn.Handle(), FilterDescriptor(w_data.shape, "float32")
    closed.close()
    (algorithm,) = handle.algorithms("forward", x, w, conv, y)
    good = {"direction": "forward", "algorithm": algorithm, "x": x, "w": w, "conv": conv, "y": y, "stream": 0}
    good |= {"x_ptr": x_data.ctypes.data, "w_ptr": w_data.ctypes.data, "y_ptr": y_data.ctypes.data, "workspace": 256}
    for change, message in [
        ({"direction": "sideways"}, "direction='sideways'"),
        ({"direction": "backward_data"}, "must be one of algorithms('backward_data'"),
        ({"w": closed}, "w is a closed FilterDescriptor"),
        ({"w": x}, "must be a FilterDescriptor"),
        ({"y": x}, "do not give y="),
        ({"y": TensorDescriptor(y.shape, y.strides, "float16")}, "one dtype"),
        ({"y": TensorDescriptor(y.shape, (6, 1, 1, 1), "float32")}, "overlaps itself"),
        ({"x_ptr": 0}, "x_ptr=0"),
        ({"y_ptr": 2**64 + 8}, "y_ptr=18446744073709551624"),
        ({"workspace": None}, "64 bytes"),
        ({"workspace": (256, 8)}, "64 bytes"),
        ({"stream": "default"}, "stream='default'"),
    ]:
        with pytest.raises(pycudnn.Error, match=re.escape(message)):
            handle.run(**good | change)
    handle.run(**good, alpha=2, beta=3)
    return y_data


def test_run_checks_its_arguments_and_then_runs(sanitized):
    assert (sanitized(_check_run) == 2 * 4 + 3).all()


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, "PYCUDNN_LIBRARY=.* cannot be loaded"),
        ("", "is not cuDNN"),
        ("long cudnnGetVersion() { return 5110; }", "5.1.10"),
    ],
)
def test_a_library_that_cannot_be_used_is_named(tmp_path, source, message):
    path = tmp_path / "libcudnn.so"
    if source is not None:
        subprocess.run(["cc", "-shared", "-xc", "-", "-o", path], input=source.encode(), check=True)
    with closing(Worker(PYCUDNN_LIBRARY=str(path))) as worker, pytest.raises(pycudnn.UnavailableError, match=message):
        worker(cudnn.version)


def test_a_descriptor_reaches_a_function_without_argtypes_whole():
    descriptor, printed = TensorDescriptor((1, 2, 3), (6, 3, 1), "float32"), ctypes.create_string_buffer(32)
    descriptor.close()
    descriptor._as_parameter_.value = 0x7F12_3456_7890
    ctypes.CDLL(None).sprintf(printed, b"%p", descriptor)
    assert printed.value == b"0x7f1234567890"
