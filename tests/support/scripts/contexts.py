"""Convolves raw memory in short-lived contexts and in the primary one, and reports which calls were wrong."""

import json
import sys
from contextlib import contextmanager, nullcontext

import numpy as np

import pycudnn
from pycudnn import Options, View, reference
from pycudnn._cuda import driver, streams
from pycudnn._cuda.context import primary_context
from pycudnn._gpu.timer import _sleep

# By family: the shapes of x and w, and the groups.
LAYERS = {
    "graph": ((2, 96, 14, 14), (96, 24, 3, 3), 4),
    "fixed": ((2, 96, 14, 14), (96, 24, 3, 3), 4),
    "matmul": ((2, 64, 8, 8), (64, 64, 1, 1), 1),
    "depthwise": ((2, 32, 14, 14), (32, 1, 3, 3), 32),
}
cuda, rng = driver.bindings(), np.random.default_rng(0)


@contextmanager
def green():
    whole = driver.call("cuDeviceGetDevResource", 0, cuda.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM)
    description = driver.call(
        "cuDevResourceGenerateDesc", driver.call("cuDevSmResourceSplitByCount", 1, whole, 0, 16), 1
    )
    context = driver.call("cuGreenCtxCreate", description, 0, cuda.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM)
    driver.call("cuCtxPushCurrent", driver.call("cuCtxFromGreenCtx", context))
    yield
    driver.call("cuCtxPopCurrent")
    driver.call("cuGreenCtxDestroy", context)


@contextmanager
def regular():
    # CUDA 13 added a first parameter.
    parameters = (None,) if cuda.CUDA_VERSION >= 13000 else ()
    context = driver.call("cuCtxCreate", *parameters, 0, 0)
    yield
    driver.call("cuCtxDestroy", context)


def gradient_is_right(family, stream, calling):
    """dy arrives late on the stream."""
    x_shape, w_shape, groups = LAYERS[family]
    x, dy = (rng.integers(-1, 2, x_shape).astype(np.float32) for _ in range(2))
    dw, geometry = np.zeros(w_shape, np.float32), {"padding": w_shape[-1] // 2, "groups": groups}
    x_at, dy_at, late_at, dw_at = addresses = [int(driver.call("cuMemAlloc", each.nbytes)) for each in (x, dy, dy, dw)]
    for address, values in zip(addresses, (x, dy, 0 * dy, dw), strict=True):
        driver.call("cuMemcpyHtoDAsync", address, values.ctypes.data, values.nbytes, stream)
        driver.call("cuStreamSynchronize", stream)
    _sleep(stream, 20_000)
    driver.call("cuMemcpyDtoDAsync", late_at, dy_at, dy.nbytes, stream)
    views = View(x_at, x_shape, "float32"), View(late_at, x_shape, "float32")
    with calling():
        keywords = {"out": View(dw_at, w_shape, "float32"), "stream": stream, "options": Options(algorithm=family)}
        pycudnn.conv_backward_filter(*views, w_shape, **geometry, **keywords)
    driver.call("cuMemcpyDtoHAsync", dw.ctypes.data, dw_at, dw.nbytes, stream)
    driver.call("cuStreamSynchronize", stream)
    for address in addresses:
        driver.call("cuMemFree", address)
    return np.allclose(dw, reference.conv_backward_filter(x, dy, w_shape, **geometry), rtol=0, atol=0.01)


driver.call("cuCtxSetCurrent", primary_context(0).address)
short_lived = {"green": green, "regular": regular}[sys.argv[1]]
calls, wrong = 0, []
for turn, context in enumerate((short_lived, short_lived, nullcontext, short_lived)):
    with context():
        own = streams.new_stream()
        for stream, calling in ((0, nullcontext), (own, nullcontext), (own, primary_context(0).pushed)):
            for family in LAYERS:
                calls += 1
                if not gradient_is_right(family, stream, calling):
                    wrong.append([turn, family, stream])
        driver.call("cuStreamDestroy", own)
pycudnn.clear_caches()
print(json.dumps({"calls": calls, "wrong": wrong}))
