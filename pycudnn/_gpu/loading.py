"""Loads a kernel onto a GPU."""

from functools import partial

from pycudnn._cuda import driver
from pycudnn._cuda.context import Context
from pycudnn._gpu import verdicts
from pycudnn._gpu.device import Kernel, Limits
from pycudnn._gpu.nvrtc import compile_kernel
from pycudnn._gpu.source import Source


def load_kernel(source: Source, limits: Limits, context: Context) -> Kernel:
    """Loads a kernel into the context, which must be current. It also serves that context's green contexts."""
    cubin, registers, local_bytes = compile_kernel(source, limits.arch)
    module = driver.call("cuModuleLoadData", cubin)
    function = driver.call("cuModuleGetFunction", module, source.name.encode())
    launcher = driver.address("cuLaunchKernelEx")
    kernel = Kernel(source.name, registers, local_bytes, int(function), launcher, driver.can_start_early(limits.arch))
    kernel.verdict_key = verdicts.key_of(cubin, limits)
    context.release_with(kernel, partial(driver.call, "cuModuleUnload", module))
    dynamic_shared = driver.bindings().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    driver.call("cuFuncSetAttribute", function, dynamic_shared, limits.shared_bytes_per_block)
    return kernel
