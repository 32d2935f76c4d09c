"""A plan on raw device pointers, captured into a CUDA graph. No array library touches the GPU."""

import numpy as np
from cuda.bindings import driver

import pycudnn


def checked(returned):
    status, *values = returned
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(status.name)
    return values[0] if values else None


def device_memory(shape):
    """float32, row-major. The memory is freed with the process."""
    return pycudnn.View(int(checked(driver.cuMemAlloc(4 * int(np.prod(shape))))), shape, "float32")


checked(driver.cuInit(0))
context = checked(driver.cuDevicePrimaryCtxRetain(checked(driver.cuDeviceGet(0))))
checked(driver.cuCtxSetCurrent(context))
stream = checked(driver.cuStreamCreate(0))

# The search and any compiling happen here, so the first call can already be captured.
problem = pycudnn.Problem((8, 32, 28, 28), (32, 1, 3, 3), dtype="float32", padding=1, groups=32)
plan = pycudnn.Plan(problem, device=0)
x, w, y = map(device_memory, (problem.x_shape, problem.w_shape, problem.y_shape))
workspace = int(checked(driver.cuMemAlloc(max(plan.workspace_bytes, 1))))

checked(driver.cuStreamBeginCapture(stream, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL))
plan(x, w, out=y, workspace=workspace, stream=int(stream))
graph = checked(driver.cuGraphInstantiate(checked(driver.cuStreamEndCapture(stream)), 0))

rng = np.random.default_rng(0)
for _ in range(3):
    images, weights, result = (rng.standard_normal(view.shape, np.float32) for view in (x, w, y))
    for view, values in ((x, images), (w, weights)):
        checked(driver.cuMemcpyHtoDAsync(view.ptr, values.ctypes.data, values.nbytes, stream))
    checked(driver.cuGraphLaunch(graph, stream))
    checked(driver.cuMemcpyDtoHAsync(result.ctypes.data, y.ptr, result.nbytes, stream))
    checked(driver.cuStreamSynchronize(stream))
    np.testing.assert_allclose(result, pycudnn.reference.conv(images, weights, padding=1, groups=32), atol=1e-4)
print(f"replayed {plan.algorithm} on three inputs")
