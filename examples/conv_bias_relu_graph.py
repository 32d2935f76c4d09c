"""Convolution, bias and ReLU as one cuDNN graph, with the thin layer alone, on raw device pointers."""

import numpy as np
from cuda.bindings import driver

from pycudnn import NotSupportedError, cudnn, reference


def checked(returned):
    status, *values = returned
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(status.name)
    return values[0] if values else None


def allocated(nbytes):
    """The memory is freed with the process."""
    return int(checked(driver.cuMemAlloc(max(nbytes, 1))))


def channels_last(n, c, h, w, dtype="float16", virtual=False):
    return cudnn.Tensor((n, c, h, w), (h * w * c, 1, w * c, c), dtype, channels_last=True, virtual=virtual)


def first_plan(engines):
    for engine in engines:
        if not engine.notes & {"runtime_compilation", "reduced_precision_reduction"}:
            try:
                return engine, cudnn.Plan(engine)
            except NotSupportedError:
                continue
    raise SystemExit("cuDNN has no precompiled engine for this graph")


x, w, y = channels_last(8, 32, 28, 28), channels_last(64, 32, 3, 3), channels_last(8, 64, 28, 28)
bias = channels_last(1, 64, 1, 1)
# These only pass from one operation to the next, and need no memory.
convolved, biased = (channels_last(*y.shape, "float32", virtual=True) for _ in range(2))
graph = cudnn.Graph(
    [
        cudnn.Convolution("forward", x, w, convolved, padding=1),
        cudnn.Pointwise("add", [convolved, bias], biased),
        cudnn.Pointwise("relu", [biased], y),
    ]
)

checked(driver.cuInit(0))
checked(driver.cuCtxSetCurrent(checked(driver.cuDevicePrimaryCtxRetain(checked(driver.cuDeviceGet(0))))))
rng, values, pointers = np.random.default_rng(0), {}, {}
for tensor in graph.tensors:
    n, c, *image = tensor.shape
    memory = rng.uniform(-0.5, 0.5, (n, *image, c)).astype(tensor.dtype)
    values[tensor], pointers[tensor] = memory.transpose(0, 3, 1, 2), allocated(memory.nbytes)
    checked(driver.cuMemcpyHtoD(pointers[tensor], memory.ctypes.data, memory.nbytes))

with cudnn.Handle() as handle:
    engine, plan = first_plan(graph.engines(handle))
    with plan:
        plan.run(pointers, workspace=allocated(plan.workspace_bytes), stream=0)
        checked(driver.cuMemcpyDtoH(values[y].ctypes.data, pointers[y], values[y].nbytes))

expected = reference.conv(values[x], values[w], values[bias].ravel(), padding=1, activation="relu")
np.testing.assert_allclose(values[y], expected, rtol=2e-3, atol=2e-3)
print(f"convolution, bias and ReLU ran as {engine}")
