"""A `NativePlan` offers a program as a C function and its context, which plan.c reads."""

import ctypes
import weakref
from contextlib import ExitStack
from ctypes import c_int, c_uint64, c_void_p

from pycudnn._core.operands import MAX_ALIGNMENT, Access, Operands
from pycudnn._cuda import driver
from pycudnn._gpu import native
from pycudnn._gpu.gpu import Gpu
from pycudnn._gpu.launch.program import Program
from pycudnn._gpu.launch.replay import Replay, is_plain
from pycudnn.cudnn._resource import address_of
from pycudnn.errors import ArgumentError

# These are the fields of plan.h's Driver.
_DRIVER = ("cuCtxGetCurrent", "cuCtxGetDevice", "cuCtxPushCurrent_v2", "cuCtxPopCurrent_v2", "cuStreamIsCapturing")
_RUN = ctypes.CFUNCTYPE(c_int, c_void_p, c_void_p, c_void_p, c_void_p)


class NativePlan:
    """C code can run a native plan: `int run(void *context, void **operands, void *workspace, void *stream)`.

    It enqueues the plan with an alpha of 1 and a beta of 0, and returns 0 on success. It needs neither Python nor the
    GIL, and any thread may call it. Keep this object or its plan alive until the GPU has run every call, and for as
    long as a CUDA graph holds one.

    Attributes:
        function: the address of the C function.
        run: the same function for ctypes and Numba.
        context: the address that is its first argument.
        operands: the names of the operands, in the order in which it takes their addresses.
    """

    def __init__(self, program: Program, operands: Operands, alignment: int, gpu: Gpu) -> None:
        self.function: int = ctypes.cast(native.require().pycudnn_run_plan, c_void_p).value or 0
        self.run = _RUN(self.function)
        self.operands = tuple(operands)
        plain = is_plain(operands, dict.fromkeys(operands, alignment), 1.0, 0.0)
        self._replay = replay = Replay(program, self.operands, gpu, plain)
        used = [each.access is not Access.NONE and each.size > 0 for each in operands.values()]
        self._alignments = (*(alignment * each for each in used), MAX_ALIGNMENT * bool(program.workspace_bytes))
        handles = (replay.cudnn, self._handle_for_captures(gpu) if replay.cudnn else 0)
        where = (*map(driver.address, _DRIVER), gpu.context.address, gpu.index)
        words = (*where, ctypes.addressof(replay.code), *handles, len(operands), *self._alignments)
        self._words = (c_uint64 * len(words))(*words)
        self.context: int = ctypes.addressof(self._words)

    def _handle_for_captures(self, gpu: Gpu) -> int:
        """Returns a cuDNN handle that only captures use, since some engines draw their handle's streams into one."""
        loan = ExitStack()
        weakref.finalize(self, loan.close)
        return address_of(loan.enter_context(gpu.handles.spare()))

    def check(self, status: int) -> None:
        """Raises the error that a status of `run` stands for, unless it is 0."""
        if status < 0:
            name, alignment = (*self.operands, "workspace")[-1 - status], self._alignments[-1 - status]
            raise ArgumentError(f"the address of {name} is null, or not a multiple of {alignment}")
        number, code = divmod(status, 1 << 16)
        if number:
            raise self._replay.launches[number - 1].routine.failure(code)
        if code:
            raise driver.failure("a query of the stream or its context", code)
