"""The checks of the thin layer's operations, and their descriptors in the real cuDNN.

Most of their engines need a driver even to be listed, so their values are tested on a GPU.
"""

import re
from unittest import mock

import numpy as np
import pytest

import pycudnn
from pycudnn import cudnn
from pycudnn._core import dtypes
from pycudnn._gpu.device import described_h100
from pycudnn.cudnn import Graph, Matmul, Normalization, Reduction, Resample, Statistics, Tensor
from pycudnn.cudnn._backend import Descriptor
from tests.support.graph_cases import CASES, CHANNELS, EPS, IMAGES, MOMENTUM
from tests.support.graphs import tensor

X, Y = tensor(IMAGES), tensor(IMAGES)
POOLED, INDEX = (tensor((4, 32, 5, 6), dtype) for dtype in ("float16", "int8"))
PLANAR = {"x": tensor(IMAGES, channels_last=False), "y": tensor(POOLED.shape, channels_last=False)}
NORM = {"x": X, "y": Y} | {name: tensor(CHANNELS, "float32") for name in ("weight", "bias", "mean", "inv_std")}
MATRIX = tensor((2, 4, 8))


@pytest.mark.parametrize("name", CASES)
def test_cudnn_accepts_the_graph(name):
    for graph in CASES[name]()[0]:
        assert graph._described(described_h100().planning_target()).descriptor._address


@pytest.mark.parametrize(
    "name", ["max_backward_contiguous", "average_forward_contiguous", "statistics", "convolution_int8_to_int8"]
)
def test_a_precompiled_engine_makes_a_plan(name):
    (graph,), _ = CASES[name]()
    engines = graph.engines(described_h100().planning_target())
    assert (
        cudnn.Plan(next(each for each in engines if "runtime_compilation" not in each.notes)).tensors == graph.tensors
    )


def test_no_precompiled_engine_is_offered_for_a_convolution_to_int32():
    (graph,), _ = CASES["convolution_int8_to_int32"]()
    target = described_h100().planning_target()
    assert all("runtime_compilation" in each.notes for each in graph.engines(target))
    with pytest.raises(pycudnn.NotSupportedError, match="engine 0 is precompiled"):
        graph.engine(target, 0)


def test_eps_and_momentum_need_no_address_and_are_numbered_after_the_tensors():
    (graph,), _ = CASES["batch_norm_running"]()
    with mock.patch.object(Descriptor, "set", autospec=True, side_effect=Descriptor.set) as spy:
        scalars = graph._described(described_h100().planning_target()).scalars
    by_value = [call.args[0] for call in spy.mock_calls if call.args[1] == cudnn.raw.CUDNN_ATTR_TENSOR_IS_BY_VALUE]
    assert len(graph.tensors) == 10
    assert [each.get_one(cudnn.raw.CUDNN_ATTR_TENSOR_UNIQUE_ID) for each in by_value] == [11, 12]
    assert [each.value.value for each in scalars] == [EPS, MOMENTUM]


@pytest.mark.parametrize(
    ("dtype", "member"),
    [(np.int8, "INT8"), (np.dtype("int32"), "INT32"), ("bool", "BOOLEAN"), ("torch.float8_e4m3fn", "FP8_E4M3"),
     ("float8_e5m2", "FP8_E5M2")],
)  # fmt: skip
def test_a_dtype_is_read_back_from_cudnn(dtype, member):
    raw, descriptor = cudnn.raw, tensor(IMAGES, dtype)._describe(1)
    found = descriptor.get_one(raw.CUDNN_ATTR_TENSOR_DATA_TYPE, raw.CUDNN_TYPE_DATA_TYPE)
    assert raw.cudnnDataType_t(found).name == f"CUDNN_DATA_{member}"


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: tensor(IMAGES, np.bool_), "cuDNN's 'bool' has a bit"),
        (lambda: Tensor((2, 2, 2), (4, 2, 1), "int32", alignment=2), "alignment=2"),
        (lambda: Normalization("forward", "group", **NORM), "mode='group'"),
        (lambda: Normalization("forward", "batch", **NORM | {"mean": None}), "needs mean"),
        (lambda: Normalization("forward", "batch", **NORM, scale=X), "takes no scale"),
        (lambda: Normalization("forward", "rms", **NORM), "takes no mean"),
        (lambda: Normalization("forward", "batch", **NORM, running_mean=tensor(CHANNELS)), "or none"),
        (lambda: Normalization("forward", "batch", **NORM | {"bias": X}), "bias.shape=(4, 32, 10, 12) must be (1, 32"),
        (lambda: Normalization("forward", "instance", **NORM), "mean.shape=(1, 32, 1, 1) must be (4, 32, 1, 1)"),
        (lambda: Normalization("forward", "layer", **NORM), "must be (4, 1, 10, 12)"),
        (lambda: Normalization("forward", "layer", **NORM | {"weight": MATRIX}), "weight.shape=(2, 4, 8)"),
        (lambda: Normalization("forward", "batch", **NORM, eps=-1), "eps=-1.0"),
        (lambda: Normalization("inference", "batch", **NORM), "no batch norm for inference"),
        (lambda: Graph([Normalization("forward", "batch", **NORM | {"mean": NORM["inv_std"]})]), "use a new Tensor"),
        (lambda: Resample("forward", "max", x=X, y=Y, window=2), "must be (4, 32, 5, 6)"),
        (lambda: Resample("forward", "max", x=X, y=POOLED, window=(2, 2, 2)), "window=(2, 2, 2)"),
        (lambda: Resample("forward", "max", x=X, y=POOLED, window=11), "with window=11"),
        (lambda: Resample("forward", "max", x=X, y=POOLED, window=2, padding=2), "less than window=2"),
        (lambda: Resample("forward", "max", x=X, y=5, window=2), "y=5 must be a cudnn.Tensor"),
        (lambda: Resample("forward", "average", x=X, y=POOLED, index=INDEX, window=2), "takes an index"),
        (lambda: Resample("forward", "max", **PLANAR, index=INDEX, window=2), "takes an index"),
        (lambda: Resample("forward", "max", x=X, y=POOLED, index=INDEX, window=12, padding=1), "the 128 places"),
        (lambda: Resample("backward", "max", dx=Y, dy=POOLED, x=X, y=POOLED, window=2), "needs index"),
        (lambda: Resample("backward", "max", dx=PLANAR["x"], dy=PLANAR["y"], window=2), "needs x and y"),
        (lambda: Resample("backward", "average", dx=PLANAR["x"], dy=PLANAR["y"], window=2), "needs x and y"),
        (lambda: Resample("forward", "average", **PLANAR, window=3, stride=2, padding="same"), "uneven padding"),
        (lambda: Reduction("median", X, Y), "mode='median'"),
        (lambda: Reduction("add", X, POOLED), "1 on the reduced axes"),
        (lambda: Statistics(X, NORM["mean"], POOLED), "square_sum.shape"),
        (lambda: Matmul(MATRIX, MATRIX, MATRIX), "do not give"),
        (lambda: Matmul(MATRIX, tensor((3, 8, 8)), MATRIX), "do not give"),
    ],
)
def test_a_mistake_is_named(make, message):
    with pytest.raises(pycudnn.Error, match=re.escape(message)):
        make()


ENGINES_TRIED = 2
ROUNDING = dtypes.ROUNDING | {"float8_e4m3fn": 2.0**-4}
# Of the largest value of a result, for the arithmetic in float32 that comes before its rounding.
SLACK = 2.0**-18
QUICK = (
    *("batch_norm_running", "batch_norm_backward", "max_backward", "average_forward_contiguous", "reduce_add"),
    *("matmul_int8", "matmul_float8_e4m3fn", "convolution_int8_to_int32", "statistics", "select_and"),
)


def plans_of(graph, handle):
    """Returns plans of the first few engines that differ by more than their knobs, or fails with cuDNN's reasons."""
    plans, reasons = {}, {}
    engines = graph.engines(handle)
    # If none is listed, asking for each by its number makes cuDNN say why.
    for engine in engines or range(16):
        try:
            engine = engine if engines else graph.engine(handle, engine)
            if len(plans) < ENGINES_TRIED and engine.index not in plans:
                plans[engine.index] = cudnn.Plan(engine)
        except cudnn.CudnnError as error:
            reasons[str(error)] = engine
    assert plans, "\n".join([f"no plan for {graph}", *(f"{engine}: {why}" for why, engine in reasons.items())])
    return list(plans.values())


def allocated(torch, tensor):
    """Every byte is 0xFF, which is a NaN of each floating type."""
    dtype = torch.uint8 if tensor.dtype == "bool" else getattr(torch, tensor.dtype)
    array = torch.empty_strided(tensor.shape, tensor.strides, dtype=dtype, device="cuda")
    array.untyped_storage().fill_(0xFF)
    return array


def values_of(torch, tensor, array):
    if tensor.dtype != "bool":
        return array.cpu().double()
    packed = array.cpu().as_strided((array.numel() // 8, 1), (1, 1))
    return (packed >> torch.arange(8) & 1).as_strided(tensor.shape, tensor.strides).double()


def random_values(torch, tensor):
    """Every dtype holds these exactly."""
    return torch.randint(-8, 9, tensor.shape).double() / (1 if tensor.dtype == "int8" else 4)


@pytest.mark.gpu
@pytest.mark.quick_when(name=QUICK)
@pytest.mark.parametrize("name", CASES)
def test_an_operation_gives_the_values_of_its_definition(torch, name):
    graphs, reference = CASES[name]()
    written = {result for graph in graphs for operation in graph._operations for result in operation.results}
    arrays = {each: allocated(torch, each) for graph in graphs for each in graph.tensors}
    expected = {each: random_values(torch, each) for each in arrays if each not in written}
    reference(torch, expected)
    for each in arrays.keys() - written:
        arrays[each].copy_(expected[each].to(arrays[each].dtype))

    wrong = []
    with cudnn.Handle() as handle:
        for graph in graphs:
            results = [result for each in graph._operations for result in each.results if not result.virtual]
            for plan in plans_of(graph, handle):
                arrays |= {each: allocated(torch, each) for each in results}
                workspace = torch.full((plan.workspace_bytes,), 0xFF, dtype=torch.uint8, device="cuda")
                pointers = {each: arrays[each].data_ptr() for each in graph.tensors}
                plan.run(pointers, workspace=workspace.data_ptr(), stream=0)
                # The index of a pooling is in a format of cuDNN's own. The gradient checks it.
                for each in filter(expected.__contains__, results):
                    found, right = values_of(torch, each, arrays[each]), expected[each]
                    bound = ROUNDING.get(each.dtype, 0) * right.abs() + SLACK * right.abs().max()
                    if (is_off := ~((found - right).abs() <= bound)).any():
                        wrong.append(
                            f"{plan.engine}: {is_off.sum()} of {right.numel()} in result {results.index(each)} of "
                            f"{graph} are wrong, such as {found[is_off][:4].tolist()} for {right[is_off][:4].tolist()}"
                        )
    assert not wrong, "\n".join(wrong)
