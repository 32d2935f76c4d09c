"""Descriptors, errors, loading and calls, with the real cuDNN."""

import copy
import ctypes
import gc
import pickle
import re
import subprocess
from contextlib import closing, suppress

import numpy as np
import pytest

import pycudnn
from pycudnn import NotSupportedError, Problem, cudnn
from pycudnn.cudnn import ConvolutionDescriptor, FilterDescriptor, TensorDescriptor, raw
from pycudnn.cudnn._library import library
from tests.support.graphs import fused_layer, tensor
from tests.support.oracle import Oracle
from tests.support.tensors import as_float64, tensors_of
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


@pytest.mark.gpu
@pytest.mark.quick_when(dtype="float32", timed=False)
@pytest.mark.parametrize("timed", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("direction", ["forward", "backward_data", "backward_filter"])
def test_every_listed_algorithm_runs(torch, direction, dtype, timed):
    problem = Problem((4, 32, 9, 9), (16, 16, 1, 1), dtype=dtype, direction=direction, groups=2)
    oracle = Oracle(problem, alpha=0.5, beta=2.0)
    with cudnn.Handle() as handle, cudnn.ConvolutionDescriptor((0, 0), (1, 1), (1, 1), dtype, groups=2) as conv:
        x = cudnn.TensorDescriptor(problem.x_shape, (2592, 81, 9, 1), dtype)
        w = cudnn.FilterDescriptor(problem.w_shape, dtype)
        y = cudnn.TensorDescriptor(problem.y_shape, (1296, 81, 9, 1), dtype)
        algorithms = handle.algorithms(direction, x, w, conv, y, timed=timed)
        assert {(each.math, each.time_us is not None) for each in algorithms} == {("fma", timed)}
        for algorithm in algorithms:
            tensors = tensors_of(oracle, oracle.tensors)
            at = {name.removeprefix("d"): tensor.data_ptr() for name, tensor in tensors.items()}
            workspace = torch.empty(algorithm.workspace_bytes, dtype=torch.uint8, device="cuda")
            operands = (x, at["x"], w, at["w"], conv, y, at["y"])
            handle.run(direction, algorithm, *operands, workspace=workspace.data_ptr(), stream=0, alpha=0.5, beta=2.0)
            (output,) = oracle.outputs
            oracle.assert_right(output, as_float64(tensors[output]), f"fixed:{algorithm.name}")


def results_of_engines(torch, graph, result):
    """Small integers, which every precision holds. Yields the values of the tensors after each engine has run."""
    values = {each: torch.empty_strided(each.shape, each.strides, device="cuda").half() for each in graph.tensors}
    for each in values.values():
        each.random_(-1, 2)
    pointers, stream, plans = {each: value.data_ptr() for each, value in values.items()}, torch.cuda.Stream(), []
    with cudnn.Handle() as handle:
        for engine in graph.engines(handle):
            with suppress(NotSupportedError):
                if len(plans) < 4 and not engine.notes & {"runtime_compilation", "winograd", "fft"}:
                    plans.append(cudnn.Plan(engine))
        assert plans
        for plan in plans:
            values[result].fill_(torch.nan)
            workspace = torch.empty(plan.workspace_bytes, dtype=torch.uint8, device="cuda")
            torch.cuda.synchronize()
            plan.run(pointers, workspace=(workspace.data_ptr(), len(workspace)), stream=stream.cuda_stream)
            stream.synchronize()
            yield {each: value.double() for each, value in values.items()}


@pytest.mark.gpu
@pytest.mark.quick
@pytest.mark.parametrize("direction", ["forward", "backward_data", "backward_filter"])
def test_a_graph_of_one_convolution(torch, direction):
    x, w, y = tensor((4, 32, 9, 9)), tensor((64, 16, 3, 3)), tensor((4, 64, 5, 5))
    operation = cudnn.Convolution(direction, x, w, y, stride=2, padding=1)
    geometry = {"stride": 2, "padding": 1, "groups": 2}
    for of in results_of_engines(torch, cudnn.Graph([operation]), operation.result):
        expected = {
            "forward": torch.nn.functional.conv2d(of[x], of[w], **geometry),
            "backward_data": torch.nn.grad.conv2d_input(x.shape, of[w], of[y], **geometry),
            "backward_filter": torch.nn.grad.conv2d_weight(of[x], w.shape, of[y], **geometry),
        }
        assert torch.equal(of[operation.result], expected[direction].round())


@pytest.mark.gpu
@pytest.mark.quick_when(residual=True)
@pytest.mark.parametrize("residual", [False, True])
@pytest.mark.parametrize("parameters", [{}, {"upper_clip": 6}], ids=["relu", "relu6"])
def test_a_fused_graph(torch, residual, parameters):
    graph, named = fused_layer("relu", residual, **parameters)
    for values in results_of_engines(torch, graph, named["y"]):
        of = {name: values[each] for name, each in named.items()}
        total = torch.nn.functional.conv2d(of["x"], of["w"], padding=1) + of["bias"] + of.get("residual", 0)
        assert torch.equal(of["y"], total.round().clamp(0, parameters.get("upper_clip")))


@pytest.mark.gpu
@pytest.mark.quick
def test_a_raw_function_takes_our_handle_and_descriptors(torch):
    x, y, stream = torch.randn(4, 10, 3, 3, device="cuda"), torch.empty(4, 10, 3, 3, device="cuda"), torch.cuda.Stream()
    one, zero = ctypes.byref(ctypes.c_float(1)), ctypes.byref(ctypes.c_float(0))
    torch.cuda.synchronize()
    with cudnn.Handle() as handle, cudnn.TensorDescriptor(x.shape, x.stride(), "float32") as form:
        raw.cudnnSetStream(handle, stream.cuda_stream)
        how = raw.CUDNN_SOFTMAX_ACCURATE, raw.CUDNN_SOFTMAX_MODE_CHANNEL
        raw.cudnnSoftmaxForward(handle, *how, one, form, x.data_ptr(), zero, form, y.data_ptr())
        stream.synchronize()
    torch.testing.assert_close(y, x.double().softmax(1).float())


@pytest.mark.gpu
@pytest.mark.quick
def test_a_plan_runs_on_its_own_stream_after_a_raw_call_has_set_another(torch):
    x, w, y = tensor((4, 32, 9, 9)), tensor((32, 32, 1, 1)), tensor((4, 32, 9, 9))
    graph, other, current = (
        cudnn.Graph([cudnn.Convolution("forward", x, w, y)]),
        torch.cuda.Stream(),
        raw.cudaStream_t(),
    )
    memory = {each: torch.zeros(each.shape, device="cuda").half() for each in graph.tensors}
    with cudnn.Handle() as handle, cudnn.Plan(graph.engines(handle)[0]) as plan:
        workspace = torch.empty(plan.workspace_bytes, dtype=torch.uint8, device="cuda")
        raw.cudnnSetStream(handle, other.cuda_stream)
        plan.run({each: value.data_ptr() for each, value in memory.items()}, workspace=workspace.data_ptr(), stream=0)
        raw.cudnnGetStream(handle, ctypes.byref(current))
    assert current.value is None
