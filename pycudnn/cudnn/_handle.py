"""Wraps the cuDNN handle, and the fixed-function convolutions that run on it."""

import contextlib
import os
import sys
import threading
from collections.abc import Callable, Iterator
from ctypes import byref, c_double, c_float, c_int, c_size_t
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from pycudnn._core import checks
from pycudnn._cuda.context import current_context
from pycudnn.cudnn import raw
from pycudnn.cudnn._descriptors import MATH_NAMES, ConvolutionDescriptor, FilterDescriptor, TensorDescriptor, exact_math
from pycudnn.cudnn._library import library
from pycudnn.cudnn._resource import GpuResource, Resource
from pycudnn.cudnn._status import CudnnArgumentError, CudnnError, CudnnNotSupportedError
from pycudnn.errors import ArgumentError, ArgumentTypeError, UnavailableError


class _Pass(NamedTuple):
    name: str
    # Where the first input, the second input and the result stand in (x, w, y).
    order: tuple[int, int, int]
    # The C enum of its algorithms.
    enum: str
    # The algorithms that add with atomics.
    nondeterministic: tuple[int, ...]

    @property
    def algorithms(self) -> dict[int, str]:
        """Returns the names of its algorithms, by their numbers."""
        names = {each.value: each.name.partition("_ALGO_")[2].lower() for each in getattr(raw, self.enum)}
        return {index: name for index, name in names.items() if name != "count"}


_PASSES = {
    "forward": _Pass("Forward", (0, 1, 2), "cudnnConvolutionFwdAlgo_t", ()),
    "backward_data": _Pass("BackwardData", (1, 2, 0), "cudnnConvolutionBwdDataAlgo_t", (0,)),
    "backward_filter": _Pass("BackwardFilter", (0, 2, 1), "cudnnConvolutionBwdFilterAlgo_t", (0, 3)),
}
_PREFER_FASTEST = 1
_NOT_INITIALIZED = (1, 1001)


@dataclass(frozen=True)
class Algorithm:
    """Describes a fixed-function algorithm with the math type that it runs under. `time_us` is None if untimed."""

    direction: str
    index: int
    name: str
    math: str
    workspace_bytes: int
    deterministic: bool
    time_us: float | None = None


class FixedCall(NamedTuple):
    """Holds what a fixed-function convolution takes besides its addresses and scales."""

    function: str
    # Where the first input, the second input and the result stand in (x, w, y), and their descriptors.
    order: tuple[int, int, int]
    tensors: tuple[Resource, ...]
    convolution: ConvolutionDescriptor
    algorithm: Algorithm
    # The scales are passed as void*, so cuDNN would not notice a wrong width.
    is_double: bool


def fixed_call(
    algorithm: Algorithm,
    descriptors: tuple[TensorDescriptor, FilterDescriptor, TensorDescriptor],
    conv: ConvolutionDescriptor,
) -> FixedCall:
    pass_ = _PASSES[algorithm.direction]
    tensors = tuple(descriptors[position] for position in pass_.order)
    function, is_double = f"cudnnConvolution{pass_.name}", descriptors[0].dtype == "float64"
    return FixedCall(function, pass_.order, tensors, conv._with_math(algorithm.math), algorithm, is_double)


def _destroy_handle(process: int, address: int, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
    # A forked child inherits the Python object but not the CUDA context. At exit the driver may be gone already.
    if not is_finalizing() and os.getpid() == process:
        library().cudnnDestroy(address)


class Handle(GpuResource):
    """Owns a cuDNN handle on the current device. Threads may share one; their calls take turns."""

    def __init__(self) -> None:
        cudnn, context = library(), current_context()
        try:
            with context.pushed() if context else contextlib.nullcontext():
                super().__init__(cudnn.cudnnCreate, partial(_destroy_handle, os.getpid()))
        except CudnnError as error:
            if error.status not in _NOT_INITIALIZED:
                raise
            raise UnavailableError(f"cuDNN found no usable NVIDIA driver and GPU: {error}") from error
        # If the thread had no context, cuDNN has given it one.
        self._settle_in(context or current_context())
        self._lock = threading.Lock()

    def algorithms(
        self,
        direction: str,
        x: TensorDescriptor,
        w: FilterDescriptor,
        conv: ConvolutionDescriptor,
        y: TensorDescriptor,
        *,
        timed: bool = False,
    ) -> list[Algorithm]:
        """Returns the algorithms that support this pass, best first.

        The order is cuDNN's heuristic one. With `timed`, cuDNN measures each on memory of its own, on the
        default stream, and blocks until it has finished.
        """
        pass_ = self._checked_pass(direction, x, w, conv, y)
        first, second, result = ((x, w, y)[position] for position in pass_.order)
        math = conv._math or (exact_math() if x.dtype in ("float32", "float64") else _tensor_core_math())
        found: dict[tuple[int, str], Algorithm] = {}
        with self._lock:
            self._set_stream(0)  # The stream of the last run may have been destroyed since.
            for entry in self._ranking(pass_, (first, second, conv._with_math(math), result), timed):
                entry_math = _no_looser(MATH_NAMES[entry.mathType], math)
                workspace = c_size_t()
                query = getattr(library(), f"cudnnGetConvolution{pass_.name}WorkspaceSize")
                with contextlib.suppress(CudnnNotSupportedError, CudnnArgumentError):
                    query(self, first, second, conv._with_math(entry_math), result, entry.algo, byref(workspace))
                    algorithm = Algorithm(
                        direction,
                        entry.algo,
                        pass_.algorithms[entry.algo],
                        entry_math,
                        workspace.value,
                        entry.determinism == raw.CUDNN_DETERMINISTIC and entry.algo not in pass_.nondeterministic,
                        entry.time * 1000 if timed else None,
                    )
                    found.setdefault((entry.algo, entry_math), algorithm)
        return list(found.values())

    def run(
        self,
        direction: str,
        algorithm: Algorithm,
        x: TensorDescriptor,
        x_ptr: int,
        w: FilterDescriptor,
        w_ptr: int,
        conv: ConvolutionDescriptor,
        y: TensorDescriptor,
        y_ptr: int,
        *,
        workspace: Any,
        stream: Any,
        alpha: float = 1.0,
        beta: float = 0.0,
    ) -> None:
        """Enqueues result = alpha * pass + beta * result.

        The result is y for "forward", x for "backward_data" and w for "backward_filter". `workspace` is the
        address of `algorithm.workspace_bytes` bytes or more, an (address, size) pair, or None if none is
        needed. `stream` is an int or has `__cuda_stream__`.
        """
        self._checked_pass(direction, x, w, conv, y)
        if not isinstance(algorithm, Algorithm) or algorithm.direction != direction:
            raise ArgumentError(f"algorithm={algorithm!r} must be one of algorithms({direction!r}, ...)")
        named = {"x_ptr": x_ptr, "w_ptr": w_ptr, "y_ptr": y_ptr}
        pointers = tuple(checks.integer(name, value, 1, checks.ADDRESS_MAX) for name, value in named.items())
        scratch = checked_workspace(workspace, algorithm.workspace_bytes)
        queue = 0 if stream is None else checks.stream(stream)
        scales = checks.real("alpha", alpha), checks.real("beta", beta)
        call = fixed_call(algorithm, (x, w, y), conv)
        first, second, result = zip(call.tensors, (pointers[position] for position in call.order), strict=True)
        how = (call.convolution, algorithm.index, scratch, algorithm.workspace_bytes)
        alpha_at, beta_at = (byref(c_double(each) if call.is_double else c_float(each)) for each in scales)
        self._share_with_graph(queue)
        with self._lock:
            self._set_stream(queue)
            getattr(library(), call.function)(self, alpha_at, *first, *second, *how, beta_at, *result)

    def _set_stream(self, stream: int) -> None:
        # The last stream is not remembered, since a call through `raw` may have set another.
        library().cudnnSetStream(self, stream)

    def _ranking(self, pass_: _Pass, descriptors: tuple[Resource, ...], timed: bool) -> Iterator[Any]:
        # The structs of the three passes are alike.
        cudnn, performance = library(), raw.cudnnConvolutionFwdAlgoPerf_t
        if not timed and cudnn.version < (7,):
            best = c_int()
            choose = getattr(cudnn, f"cudnnGetConvolution{pass_.name}Algorithm")
            choose(self, *descriptors, _PREFER_FASTEST, 0, byref(best))
            for index in (best.value, *pass_.algorithms):
                yield performance(algo=index, determinism=raw.CUDNN_DETERMINISTIC)
            return
        name = f"cudnnFindConvolution{pass_.name}Algorithm" if timed else f"cudnnGetConvolution{pass_.name}Algorithm_v7"
        # Each algorithm may be listed with and without tensor cores.
        entries, count = (performance * (2 * len(pass_.algorithms)))(), c_int()
        getattr(cudnn, name)(self, *descriptors, len(entries), byref(count), entries)
        yield from (entry for entry in entries[: count.value] if entry.status == 0)

    def _checked_pass(self, direction: str, x: Any, w: Any, conv: Any, y: Any) -> _Pass:
        pass_ = _PASSES[checks.choice("direction", direction, _PASSES)]
        self._require_open("the handle")
        for name, value, kind in (
            ("x", x, TensorDescriptor),
            ("w", w, FilterDescriptor),
            ("conv", conv, ConvolutionDescriptor),
            ("y", y, TensorDescriptor),
        ):
            if not isinstance(value, kind):
                raise ArgumentTypeError(f"{name}={value!r} must be a {kind.__name__}")
            value._require_open(name)
        if not x.dtype == w.dtype == y.dtype:
            raise ArgumentTypeError(f"x={x!r}, w={w!r} and y={y!r} must have one dtype")
        if not _shapes_agree(x, w, conv, y):
            raise ArgumentError(f"x={x!r} and w={w!r} do not give y={y!r} under conv={conv!r}")
        if (result := (x, w, y)[pass_.order[2]]) is not w and not result._writable:
            raise ArgumentError(f"the result {result!r} overlaps itself")
        return pass_


def _shapes_agree(x: TensorDescriptor, w: FilterDescriptor, conv: ConvolutionDescriptor, y: TensorDescriptor) -> bool:
    """Returns whether x and w give y. cuDNN's own check lets through filters that the groups do not divide."""
    if not len(x.shape) == len(w.shape) == len(conv._padding) + 2:
        return False
    axes = zip(x.shape[2:], w.shape[2:], conv._padding, conv._stride, conv._dilation, strict=True)
    sizes = ((size + 2 * pad - dilation * (taps - 1) - 1) // stride + 1 for size, taps, pad, stride, dilation in axes)
    return (
        y.shape == (x.shape[0], w.shape[0], *sizes)
        and x.shape[1] == w.shape[1] * conv._groups
        and w.shape[0] % conv._groups == 0
    )


def _no_looser(proposed: str, asked: str) -> str:
    """Returns the math type that cuDNN proposes, unless that would round more than the one that was asked for."""
    return asked if asked == exact_math() or proposed == "tensor_op_allow_conversion" else proposed


def _tensor_core_math() -> str:
    return "tensor_op" if library().version >= (7,) else "default"


def checked_workspace(workspace: Any, needed: int) -> int:
    address, size = workspace if isinstance(workspace, tuple) and len(workspace) == 2 else (workspace, needed)
    address = 0 if address is None else checks.integer("workspace", address, 0, checks.ADDRESS_MAX)
    if needed and (not address or checks.integer("the size of workspace", size) < needed):
        raise ArgumentError(f"workspace={workspace!r} does not hold the {needed} bytes that the algorithm needs")
    return address
