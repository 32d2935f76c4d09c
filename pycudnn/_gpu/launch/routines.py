"""A routine is what a launch calls: a kernel of ours, or one of three library functions.

A routine owns what it calls, and encodes it as 64-bit words, between which the launch's arguments go. replay.c has a
struct and a function for each kind; `call` does that function's work in Python.
"""

import ctypes
import struct
from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Sequence
from ctypes import byref, c_double, c_float, c_int, c_uint64, c_void_p
from dataclasses import dataclass, field
from functools import cache
from typing import Any, ClassVar, Self

from pycudnn._core.slices import Slice
from pycudnn._core.strides import round_up
from pycudnn._cuda import driver
from pycudnn._gpu import cublas
from pycudnn._gpu.device import Kernel, LaunchShape
from pycudnn.cudnn import Algorithm, ConvolutionDescriptor, FilterDescriptor, Plan, TensorDescriptor, raw
from pycudnn.cudnn._handle import FixedCall, fixed_call
from pycudnn.cudnn._library import library
from pycudnn.cudnn._resource import Resource, address_of
from pycudnn.errors import Error

Words = Sequence[int]
# Takes, for each argument of a launch, the slice that it is or None. Raises NotSupportedError if it cannot read those.
ForSlices = Callable[[Sequence[Slice | None]], "Routine"]

# CUlaunchConfig: grid, block and shared bytes, then the stream, the attributes and their count.
_LAUNCH_CONFIG = struct.Struct("7I2PI0q")
# A CUlaunchAttribute that sets PROGRAMMATIC_STREAM_SERIALIZATION.
_EARLY_START = (c_uint64 * 9)(6, 1)


class Routine(ABC):
    # Its number in replay.c.
    kind: ClassVar[int]
    uses_cudnn: ClassVar[bool] = False
    # This gives a variant that reads inputs with gaps in place, and computes the same bits.
    for_slices: ForSlices | None = None

    @abstractmethod
    def words(self) -> tuple[Words, Words]:
        """Returns the words that come before the launch's arguments, and those that come after."""

    @staticmethod
    @abstractmethod
    def call(words: Words, cudnn: int, stream: int) -> int:
        """Returns the library's status."""

    @abstractmethod
    def failure(self, status: int) -> Error: ...


def as_words(constants: bytes) -> "array[int]":
    return array("Q", constants.ljust(round_up(len(constants), 8), b"\0"))


@dataclass(frozen=True, eq=False)
class KernelCall(Routine):
    """Takes the leading fields of the kernel's `Arguments`, which are pointers and doubles. `constants` follow them."""

    kind = 0
    kernel: Kernel
    shape: LaunchShape
    constants: bytes
    for_slices: ForSlices | None = field(default=None, kw_only=True)

    def words(self) -> tuple[Words, Words]:
        attribute = ctypes.addressof(_EARLY_START) if self.kernel.starts_early else 0
        return (self.kernel.launcher, self.kernel.function, attribute, *self.shape), as_words(self.constants)

    @staticmethod
    def call(words: Words, cudnn: int, stream: int) -> int:
        launch, function, attribute, blocks, threads, shared_bytes, *fields = words
        config = _LAUNCH_CONFIG.pack(blocks, 1, 1, threads, 1, 1, shared_bytes, stream, attribute, attribute != 0)
        parameter = ctypes.c_char_p(struct.pack(f"{len(fields)}Q", *fields))
        return call_address(launch, config, function, byref(parameter), 0)

    def failure(self, status: int) -> Error:
        return driver.failure("cuLaunchKernelEx", status)

    def __str__(self) -> str:
        return f"{self.kernel.name}<<<{', '.join(map(str, self.shape))}>>>"


@dataclass(frozen=True, eq=False)
class SequenceKernelCall(KernelCall):
    """Launches a 1-D kernel. With other constants, the launch is right for another batch and other lengths."""

    # None for sizes that need another kernel.
    constants_for: Callable[[int, int, int], bytes | None]
    # Takes the two lengths, and never falls as they grow. Each word of the constants is linear in the batch and the
    # lengths while this stays the same, and y's length changes by multiples of `period`.
    piece_for: Callable[[int, int], Sequence[int]]
    period: int = 1


@dataclass(frozen=True, eq=False)
class GraphCall(Routine):
    """Takes the plan's tensors, which cuDNN knows as 1, 2 and so on, and then the workspace."""

    kind = 1
    uses_cudnn = True
    plan: Plan

    def words(self) -> tuple[Words, Words]:
        names = ("CreateDescriptor", "SetAttribute", "Finalize", "Execute", "DestroyDescriptor")
        functions = (library().address(f"cudnnBackend{name}") for name in names)
        return (*functions, address_of(self.plan), len(self.plan.tensors)), ()

    @staticmethod
    def call(words: Words, cudnn: int, stream: int) -> int:
        create, set_attribute, finalize, execute, destroy, plan, count, *tensors, workspace = words
        if status := call_address(create, raw.CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR, byref(pack := c_void_p())):
            return status
        for attribute, kind, values in (
            (raw.CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, raw.CUDNN_TYPE_INT64, range(1, count + 1)),
            (raw.CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, raw.CUDNN_TYPE_VOID_PTR, tensors),
            (raw.CUDNN_ATTR_VARIANT_PACK_WORKSPACE, raw.CUDNN_TYPE_VOID_PTR, (workspace,)),
        ):
            packed = struct.pack(f"{len(values)}Q", *values)
            status = status or call_address(set_attribute, pack, attribute, kind, len(values), packed)
        status = status or call_address(finalize, pack) or call_address(execute, cudnn, plan, pack)
        call_address(destroy, pack)
        return status

    def failure(self, status: int) -> Error:
        return library().error("cudnnBackendExecute", status)

    def __str__(self) -> str:
        return f"cudnnBackendExecute<engine {self.plan.engine.index}>"


@dataclass(frozen=True, eq=False)
class FixedFunctionCall(Routine):
    """Takes the two inputs, the result, the workspace, alpha and beta."""

    kind = 2
    uses_cudnn = True
    described: FixedCall

    @classmethod
    def of(
        cls,
        algorithm: Algorithm,
        descriptors: tuple[TensorDescriptor, FilterDescriptor, TensorDescriptor],
        convolution: ConvolutionDescriptor,
    ) -> Self:
        """Returns the call of an algorithm. `descriptors` are those of x, w and y."""
        return cls(fixed_call(algorithm, descriptors, convolution))

    def words(self) -> tuple[Words, Words]:
        function, _, tensors, convolution, algorithm, is_double = self.described
        descriptors = map(address_of, (*tensors, convolution))
        return (library().address(function), *descriptors, algorithm.index, algorithm.workspace_bytes, is_double), ()

    @staticmethod
    def call(words: Words, cudnn: int, stream: int) -> int:
        convolve, first_form, second_form, result_form, convolution, algorithm, nbytes, is_double = words[:8]
        first, second, result, workspace = words[8:12]
        scales = struct.unpack("2d", struct.pack("2Q", *words[12:]))
        alpha, beta = (byref(c_double(each) if is_double else c_float(each)) for each in scales)
        inputs, how = (first_form, first, second_form, second), (convolution, algorithm, workspace, nbytes)
        return call_address(convolve, cudnn, alpha, *inputs, *how, beta, result_form, result)

    def failure(self, status: int) -> Error:
        return library().error(self.described.function, status)

    def __str__(self) -> str:
        return f"{self.described.function}<{self.described.algorithm.name}>"


@dataclass(frozen=True, eq=False)
class MatmulCall(Routine):
    """Takes the two factors, the result, the bias or 0, an addend or 0, and the workspace, which it aligns."""

    kind = 3
    handle: Resource
    product: cublas.Product
    algorithm: cublas.Algorithm

    @property
    def workspace_bytes(self) -> int:
        needed: int = self.algorithm.workspaceSize
        return needed and needed + cublas.WORKSPACE_ALIGNMENT

    def words(self) -> tuple[Words, Words]:
        functions = map(cublas.address, ("Matmul", "MatmulDescSetAttribute"))
        objects = map(address_of, (self.handle, self.product.descriptor, *self.product.layouts))
        return (*functions, *objects, ctypes.addressof(self.algorithm), self.algorithm.workspaceSize), ()

    @staticmethod
    def call(words: Words, cudnn: int, stream: int) -> int:
        multiply, set_attribute, handle, product, left_form, right_form, result_form, algorithm, nbytes = words[:9]
        left, right, result, bias, addend, workspace = words[9:]
        attribute = cublas.Constant.CUBLASLT_MATMUL_DESC_BIAS_POINTER
        if status := bias and call_address(set_attribute, product, attribute, byref(c_void_p(bias)), 8):
            return status
        factors, target = (left, left_form, right, right_form), (result, result_form)
        how = (algorithm, nbytes and round_up(workspace, cublas.WORKSPACE_ALIGNMENT), nbytes, stream)
        one, beta = byref(c_float(1)), byref(c_float(addend != 0))
        return call_address(
            multiply, handle, product, one, *factors, beta, addend or result, result_form, *target, *how
        )

    def failure(self, status: int) -> Error:
        return cublas.failure("Matmul", status)

    def __str__(self) -> str:
        return "cublasLtMatmul"


def call_address(address: int, *arguments: Any) -> int:
    """Calls a C function whose parameters are all pointers or integers, and returns its status."""
    status: int = _function(address, len(arguments))(*arguments)
    return status


@cache
def _function(address: int, parameters: int) -> Any:
    return ctypes.CFUNCTYPE(c_int, *[c_void_p] * parameters)(address)
