"""Finds torch's C and C++ functions for the override in C."""

import ctypes
from pathlib import Path
from typing import Any

import torch

from pycudnn.errors import UnavailableError

# The C++ functions that override.c needs beside torch's stable C ABI, as the linker names them.
GLOBAL_CONTEXT = "_ZN2at13globalContextEv"
FLAG_READERS = (
    "_ZNK2at7Context16userEnabledCuDNNEv",
    "_ZNK2at7Context14benchmarkCuDNNEv",
    "_ZNK2at7Context18deterministicCuDNNEv",
    "_ZNK2at7Context23deterministicAlgorithmsEv",
)
FLOAT32_PRECISION = "_ZNK2at7Context16float32PrecisionENS_14Float32BackendENS_9Float32OpE"
# That function returns an index into this tuple.
PRECISIONS = ("none", "ieee", "tf32", "bf16")
VERSIONING = (
    "_ZN5torch8autograd4impl15version_counterERKN2at6TensorE",
    "_ZN5torch8autograd4impl12bump_versionERKN2at6TensorE",
)
DIM_FROM_PYTHON = "_ZNK3c1010TensorImpl10dim_customEv"
OPERATOR_DELETE = "_ZdlPv"
CATCHING = ("__cxa_begin_catch", "__cxa_end_catch")
EMPTY_STRIDED = {
    "cpu": "_ZN2at6detail17empty_strided_cpuEN3c108ArrayRefIlEES3_NS1_10ScalarTypeEb",
    "cuda": "_ZN2at6detail18empty_strided_cudaEN3c108ArrayRefIlEES3_NS1_10ScalarTypeESt8optionalINS1_6DeviceEE",
}
# The parameters of torch's own kernels, which end their names.
_KERNEL_PARAMETERS = {
    "convolution": "RKNS_6TensorES3_RKSt8optionalIS1_EN3c108ArrayRefIlEESA_SA_bSA_l",
    "convolution_backward": "RKNS_6TensorES3_S3_N3c1016OptionalArrayRefIlEENS4_8ArrayRefIlEES8_S8_bS8_lSt5arrayIbLm3EE",
    "native_batch_norm": "RKNS_6TensorERKSt8optionalIS1_ES7_S7_S7_bdd",
    "native_batch_norm_backward": "RKNS_6TensorES3_RKSt8optionalIS1_ES7_S7_S7_S7_bdSt5arrayIbLm3EE",
    "cudnn_batch_norm": "RKNS_6TensorES3_RKSt8optionalIS1_ES7_S7_bdd",
    "cudnn_batch_norm_backward": "RKNS_6TensorES3_S3_RKSt8optionalIS1_ES7_S7_S7_dS3_",
    "native_group_norm": "RKNS_6TensorERKSt8optionalIS1_ES7_lllld",
    "native_group_norm_backward": "RKNS_6TensorES3_S3_S3_RKSt8optionalIS1_EllllSt5arrayIbLm3EE",
}


def c_function(name: str) -> Any:
    """Finds a C function as torch's own code does, so that a preloaded allocator, for one, comes first."""
    for library in (ctypes.CDLL(None), ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch.so"))):
        if hasattr(library, name):
            return library[name]
    raise UnavailableError(f"torch {torch.__version__} has no C function {name}")


def c_address(name: str) -> int | None:
    return ctypes.cast(c_function(name), ctypes.c_void_p).value


def kernel_address(operator: str, device_type: str) -> int | None:
    """Returns the address of torch's own kernel for a type of device, or else of its kernel for all of them."""
    ending = f"{len(operator)}{operator}E{_KERNEL_PARAMETERS.get(operator)}"
    try:
        return c_address(f"_ZN2at{len(device_type)}{device_type}{ending}")
    except UnavailableError:
        return c_address(f"_ZN2at25compositeexplicitautograd{ending}")
