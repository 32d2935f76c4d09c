"""Wraps the part of cuBLASLt that a pointwise convolution needs. Matrices are column-major, as it has them."""

import ctypes
from ctypes import Structure, byref, c_float, c_int, c_int64, c_size_t, c_uint32, c_uint64, c_void_p
from enum import IntEnum
from functools import cache, partial
from typing import Any, NamedTuple

from pycudnn.cudnn._resource import Resource
from pycudnn.errors import CudaError, Error, NotSupportedError, OutOfMemoryError, UnavailableError

WORKSPACE_ALIGNMENT = 256

_DATA_TYPES = {"float32": 0, "float16": 2, "bfloat16": 14}
_ERRORS: dict[int, type[Error]] = {3: OutOfMemoryError, 8: NotSupportedError, 15: NotSupportedError}
# NVIDIA recommends this much for Hopper.
_MOST_WORKSPACE_BYTES = 32 << 20


class Constant(IntEnum):
    """Lists cuBLASLt's constants under their names in the headers, which the tests compare them with."""

    CUBLAS_COMPUTE_32F = 68
    CUBLAS_COMPUTE_32F_FAST_TF32 = 77
    CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT = 5
    CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET = 6
    CUBLASLT_MATMUL_DESC_TRANSA = 3
    CUBLASLT_MATMUL_DESC_TRANSB = 4
    CUBLASLT_MATMUL_DESC_EPILOGUE = 7
    CUBLASLT_MATMUL_DESC_BIAS_POINTER = 8
    CUBLASLT_EPILOGUE_RELU = 2
    CUBLASLT_EPILOGUE_BIAS = 4
    CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE = 2
    CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES = 1
    CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK = 3
    CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES = 5
    CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES = 6
    CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES = 7
    CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES = 8


class Algorithm(Structure):
    """Mirrors cublasLtMatmulHeuristicResult_t. It begins with the algorithm itself, so it can be passed as one."""

    _fields_ = (
        ("algo", c_uint64 * 8),
        ("workspaceSize", c_size_t),
        ("state", c_int),
        ("wavesCount", c_float),
        ("reserved", c_int * 4),
    )


_FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "Create": (c_void_p,),
    "Destroy": (c_void_p,),
    "MatrixLayoutCreate": (c_void_p, c_int, c_uint64, c_uint64, c_int64),
    "MatmulDescCreate": (c_void_p, c_int, c_int),
    "MatmulPreferenceCreate": (c_void_p,),
    **{f"{kind}Destroy": (c_void_p,) for kind in ("MatrixLayout", "MatmulDesc", "MatmulPreference")},
    **{
        f"{kind}SetAttribute": (c_void_p, c_int, c_void_p, c_size_t)
        for kind in ("MatrixLayout", "MatmulDesc", "MatmulPreference")
    },
    "MatmulAlgoGetHeuristic": (*[c_void_p] * 7, c_int, c_void_p, c_void_p),
}


class Matrix(NamedTuple):
    """Describes a packed matrix, with its rows side by side. The next of a batch lies `step` elements further."""

    rows: int
    columns: int
    dtype: str
    transposed: bool = False
    step: int = 0


class Product:
    """Describes result = relu(left @ right + addend + bias), for each of a batch. The bias has one entry per row.

    `bias` and `relu` say whether it has those. A call may bring an addend, which lies like the result.
    """

    def __init__(
        self, left: Matrix, right: Matrix, result: Matrix, batch: int, *, bias: bool, relu: bool, tf32: bool
    ) -> None:
        self.layouts = tuple(_layout(matrix, batch) for matrix in (left, right, result))
        compute = Constant.CUBLAS_COMPUTE_32F_FAST_TF32 if tf32 else Constant.CUBLAS_COMPUTE_32F
        self.descriptor = _Object("MatmulDesc", compute, _DATA_TYPES["float32"])
        self.descriptor.set(Constant.CUBLASLT_MATMUL_DESC_TRANSA, c_int(left.transposed))
        self.descriptor.set(Constant.CUBLASLT_MATMUL_DESC_TRANSB, c_int(right.transposed))
        self.has_bias = bias
        if epilogue := bias * Constant.CUBLASLT_EPILOGUE_BIAS | relu * Constant.CUBLASLT_EPILOGUE_RELU:
            self.descriptor.set(Constant.CUBLASLT_MATMUL_DESC_EPILOGUE, c_uint32(epilogue))

    def algorithms(self, handle: Resource, alignment: int, may_split: bool, most: int) -> list[Algorithm]:
        """Returns cuBLASLt's untimed ranking. An algorithm that splits a sum keeps the parts in a float32 workspace."""
        preference = _Object("MatmulPreference")
        preference.set(Constant.CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, c_uint64(may_split * _MOST_WORKSPACE_BYTES))
        preference.set(
            Constant.CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
            c_uint32(Constant.CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE),
        )
        for matrix in "ABCD":
            preference.set(Constant[f"CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_{matrix}_BYTES"], c_uint32(alignment))
        if self.has_bias:
            # The ranking takes the bias's alignment from its address.
            self.descriptor.set(Constant.CUBLASLT_MATMUL_DESC_BIAS_POINTER, c_void_p(alignment))
        found, count = (Algorithm * most)(), c_int()
        layouts = (*self.layouts, self.layouts[-1])
        _function("MatmulAlgoGetHeuristic")(handle, self.descriptor, *layouts, preference, most, found, byref(count))
        return [each for each in found[: count.value] if not each.state]


class _Object(Resource):
    def __init__(self, kind: str, *arguments: int) -> None:
        super().__init__(lambda pointer: _function(f"{kind}Create")(pointer, *arguments), _function(f"{kind}Destroy"))
        self._set = _function(f"{kind}SetAttribute")

    def set(self, attribute: Constant, value: Any) -> None:
        self._set(self, attribute, byref(value), ctypes.sizeof(value))


def _layout(matrix: Matrix, batch: int) -> _Object:
    layout = _Object("MatrixLayout", _DATA_TYPES[matrix.dtype], matrix.rows, matrix.columns, matrix.rows)
    if batch > 1:
        layout.set(Constant.CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, c_int(batch))
        layout.set(Constant.CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, c_int64(matrix.step))
    return layout


def new_handle() -> Resource:
    """Makes a handle for the current device, which is never destroyed. Threads may use it at once."""
    return Resource(_function("Create"), int)


@cache
def version() -> tuple[int, int, int]:
    number = ctypes.CFUNCTYPE(c_size_t)(("cublasLtGetVersion", _library()))()
    return number // 10000, number // 100 % 100, number % 100


@cache
def _function(name: str) -> Any:
    """Returns the function cublasLt<name>, which raises on failure."""
    bound: Any = _library()[f"cublasLt{name}"]
    bound.argtypes = _FUNCTIONS[name]
    if "Destroy" not in name:  # A finaliser must run no Python code.
        bound.errcheck = partial(_check, name)
    return bound


@cache
def address(name: str) -> int:
    return ctypes.cast(_library()[f"cublasLt{name}"], c_void_p).value or 0


def failure(name: str, status: int) -> Error:
    status_name = ctypes.CFUNCTYPE(ctypes.c_char_p, c_int)(("cublasLtGetStatusName", _library()))(status)
    return _ERRORS.get(status, CudaError)(f"cublasLt{name} returned {status_name.decode()}")


def _check(name: str, status: int, *_: object) -> None:
    if status:
        raise failure(name, status)


@cache
def _library() -> ctypes.CDLL:
    """Returns the copy that is loaded already, such as torch's, or else that of the wheel which came with cuDNN's."""
    from cuda import pathfinder

    try:
        return ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib("cublasLt").abs_path)
    except (pathfinder.DynamicLibNotFoundError, OSError) as error:
        raise UnavailableError("cuBLASLt was not found. It comes with pycudnn's extras and with torch") from error
