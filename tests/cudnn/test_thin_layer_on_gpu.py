import ctypes
from contextlib import suppress

import pytest

from pycudnn import NotSupportedError, Problem, cudnn
from pycudnn.cudnn import raw
from tests.support.graphs import fused_layer, tensor
from tests.support.oracle import Oracle
from tests.support.tensors import as_float64, tensors_of

pytestmark = pytest.mark.gpu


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


@pytest.mark.quick_when(residual=True)
@pytest.mark.parametrize("residual", [False, True])
@pytest.mark.parametrize("parameters", [{}, {"upper_clip": 6}], ids=["relu", "relu6"])
def test_a_fused_graph(torch, residual, parameters):
    graph, named = fused_layer("relu", residual, **parameters)
    for values in results_of_engines(torch, graph, named["y"]):
        of = {name: values[each] for name, each in named.items()}
        total = torch.nn.functional.conv2d(of["x"], of["w"], padding=1) + of["bias"] + of.get("residual", 0)
        assert torch.equal(of["y"], total.round().clamp(0, parameters.get("upper_clip")))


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
