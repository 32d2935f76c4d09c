"""Calls through `pycudnn.cudnn.raw`, with the real cuDNN."""

import ctypes
import inspect
import re
import subprocess
import sys
from contextlib import closing
from ctypes import byref, c_double, c_int, c_int64, c_size_t

import numpy as np
import pytest

import pycudnn
from pycudnn import cudnn
from pycudnn.cudnn import raw
from tests.support.workers import Worker, build_cudnn6


@pytest.fixture
def x():
    with cudnn.TensorDescriptor((2, 3, 8, 8), (192, 64, 8, 1), "float32") as descriptor:
        yield descriptor


def test_a_descriptor_of_ours_goes_with_one_that_was_made_by_hand(x):
    pooling, sizes, size = raw.cudnnPoolingDescriptor_t(), (c_int * 4)(), c_size_t()
    raw.cudnnCreatePoolingDescriptor(byref(pooling))
    raw.cudnnSetPooling2dDescriptor(pooling, raw.CUDNN_POOLING_MAX, True, 2, c_int(4), 0, 0, np.int64(2), 4)
    raw.cudnnGetPoolingNdForwardOutputDim(pooling, x, 4, sizes)
    raw.cudnnDestroyPoolingDescriptor(pooling.value)
    raw.cudnnGetTensorSizeInBytes(x, ctypes.pointer(size))
    assert (list(sizes), size.value) == ([2, 3, 4, 2], 1536)


def test_a_real_number_and_an_enum_come_back_as_they_were_given():
    activation, mode, ceiling = raw.cudnnActivationDescriptor_t(), c_int(), c_double()
    raw.cudnnCreateActivationDescriptor(byref(activation))
    raw.cudnnSetActivationDescriptor(activation, raw.CUDNN_ACTIVATION_CLIPPED_RELU, raw.CUDNN_PROPAGATE_NAN, 6.1)
    raw.cudnnGetActivationDescriptor(activation, byref(mode), byref(c_int()), byref(ceiling))
    raw.cudnnDestroyActivationDescriptor(activation)
    assert raw.cudnnActivationMode_t(mode.value) is raw.CUDNN_ACTIVATION_CLIPPED_RELU
    assert ceiling.value == 6.1


def test_results_that_are_no_status_are_returned():
    parts = {each: c_int() for each in raw.libraryPropertyType}
    for each, part in parts.items():
        raw.cudnnGetProperty(each, byref(part))
    major, minor, patch = (part.value for part in parts.values())
    assert raw.cudnnGetVersion() == 10000 * major + 100 * minor + patch
    assert raw.cudnnGetErrorString(raw.CUDNN_STATUS_BAD_PARAM) == b"CUDNN_STATUS_BAD_PARAM"


def test_a_status_becomes_an_error_with_cudnns_reason(x):
    with pytest.raises(cudnn.CudnnError, match="cudnnSetTensor4dDescriptor returned CUDNN_STATUS_BAD_PARAM") as caught:
        raw.cudnnSetTensor4dDescriptor(x, raw.CUDNN_TENSOR_NCHW, raw.CUDNN_DATA_FLOAT, -1, 1, 1, 1)
    assert caught.value.status == raw.CUDNN_STATUS_BAD_PARAM
    assert caught.value.reason


def _log_of_a_call():
    log = []
    callback = raw.cudnnCallback_t(lambda _, __, debug, message: log.append((debug.contents.cudnn_version, message)))
    raw.cudnnSetCallback(raw.CUDNN_SEV_INFO_EN, None, callback)
    cudnn.FilterDescriptor((1, 1, 1), "float32")
    raw.cudnnSetCallback(0, None, None)
    return log[:]


def test_a_python_function_can_be_cudnns_callback():
    with closing(Worker()) as worker:
        log = worker(_log_of_a_call)
    assert {version for version, _ in log} == {raw.cudnnGetVersion()}
    assert any(b"cudnnSetFilterNdDescriptor" in message for _, message in log)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: raw.cudnnGetTensorSizeInBytes(x), "size_t* size) takes 2 arguments, not 1"),
        (lambda x: raw.cudnnGetTensorSizeInBytes(x, byref(c_size_t()), 0), "takes 2 arguments, not 3"),
        (lambda x: raw.cudnnGetTensorSizeInBytes(x, c_size_t()), "size=c_ulong(0) must be an address"),
        (lambda x: raw.cudnnGetTensorSizeInBytes(x, byref(c_int())), "size has the type size_t*, so it must point to"),
        (lambda x: raw.cudnnGetTensorSizeInBytes(x, byref(c_double())), "not c_double"),
        (lambda x: raw.cudnnGetTensorSizeInBytes("x", None), "tensorDesc='x' must be an address"),
        (lambda x: raw.cudnnGetTensorSizeInBytes(np.ones(1, int), None), "must be an address"),
        (lambda x: raw.cudnnGetTensorSizeInBytes(2**64, None), "must be at most"),
        (lambda x: raw.cudnnSetTensorNdDescriptorEx(x, 0, 0, 4, (c_int64 * 4)()), "dimA has the type int*"),
        (lambda x: raw.cudnnSetTensor4dDescriptor(x, 0, 0, 2**32 + 5, 1, 1, 1), "Descriptor: n=4294967301 must be"),
        (lambda x: raw.cudnnSetTensor4dDescriptor(x, 0, 0, 2.0, 1, 1, 1), "n=2.0 must be an integer"),
        (lambda x: raw.cudnnSetCallback(-1, None, None), "mask=-1 must be at least 0"),
        (lambda x: raw.cudnnDestroyTensorDescriptor(x), "call its close()"),
        (lambda x: (x.close(), raw.cudnnGetTensorSizeInBytes(x, None)), "tensorDesc is a closed TensorDescriptor"),
    ],
)
def test_what_ctypes_would_let_through_is_refused(x, call, message):
    with pytest.raises((pycudnn.ArgumentError, pycudnn.ArgumentTypeError), match=re.escape(message)):
        call(x)


def _call_a_new_function():
    function = raw.cudnnBackendFinalize
    with pytest.raises(pycudnn.NotSupportedError) as caught:
        function(None)
    return str(caught.value)


def test_a_function_that_the_loaded_cudnn_lacks_says_so_when_it_is_called(tmp_path):
    with closing(Worker(PYCUDNN_LIBRARY=build_cudnn6(tmp_path, on_host=True))) as worker:
        assert re.fullmatch(r"cuDNN 6\.\d+\.\d+ has no cudnnBackendFinalize", worker(_call_a_new_function))


def test_a_function_shows_its_c_declaration():
    function = raw.cudnnGetTensorSizeInBytes
    assert str(inspect.signature(function)) == "(tensorDesc, size, /)"
    assert (
        function.__doc__ == "cudnnStatus_t cudnnGetTensorSizeInBytes(cudnnTensorDescriptor_t tensorDesc, size_t* size)"
    )
    with pytest.raises(AttributeError, match="have no cudnnConvolve"):
        raw.cudnnConvolve  # noqa: B018


def test_importing_makes_few_of_the_names_and_loads_no_library():
    program = """
import pycudnn
assert len(vars(pycudnn.cudnn.raw)) < 100
from pycudnn.cudnn.raw import *
assert callable(cudnnRNNForward) and "libcudnn" not in open("/proc/self/maps").read()
"""
    subprocess.run([sys.executable, "-c", program], check=True)
