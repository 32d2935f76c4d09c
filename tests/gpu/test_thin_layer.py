import pytest

from pycudnn import Problem, cudnn
from tests.support.oracle import Oracle
from tests.support.tensors import as_float64, tensors_of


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
