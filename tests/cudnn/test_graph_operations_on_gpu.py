"""The values that cuDNN's engines give for the thin layer's operations, against float64."""

import pytest

from pycudnn import cudnn
from pycudnn._core import dtypes
from tests.support.graph_cases import CASES

pytestmark = pytest.mark.gpu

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
