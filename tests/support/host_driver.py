"""Provides the few driver functions that `Plan.native` calls, for plans on the host device."""

import ctypes
from ctypes import POINTER, c_int, c_uint64
from functools import cache
from types import SimpleNamespace

from pycudnn._gpu.launch import native_plan
from tests.support.host_device import host_device

PLANS_CONTEXT, GREEN_CONTEXT, OTHER_DEVICES_CONTEXT = 16, 32, 48


class HostDriver:
    """Has one stack of contexts for all threads. From now on, native plans call it."""

    def __init__(self):
        self.stack, self.pushes = [], 0
        functions = {
            "cuCtxGetCurrent": (self._get_context, POINTER(c_uint64)),
            "cuCtxGetDevice": (self._get_device, POINTER(c_int)),
            "cuCtxPushCurrent_v2": (self._push, c_uint64),
            "cuCtxPopCurrent_v2": (self._pop, c_uint64),
            "cuStreamIsCapturing": (lambda stream, capturing: 0, c_uint64, c_uint64),
        }
        self._callbacks = {name: ctypes.CFUNCTYPE(c_int, *types)(call) for name, (call, *types) in functions.items()}
        host_device().context = SimpleNamespace(address=PLANS_CONTEXT)
        native_plan.driver = self

    def address(self, name):
        return ctypes.cast(self._callbacks[name], ctypes.c_void_p).value

    def _get_context(self, context):
        context[0] = self.stack[-1] if self.stack else 0
        return 0

    def _get_device(self, device):
        device[0] = self.stack[-1] == OTHER_DEVICES_CONTEXT
        return 0

    def _push(self, context):
        self.stack.append(context)
        self.pushes += 1
        return 0

    def _pop(self, _):
        self.stack.pop()
        return 0


@cache
def host_driver():
    return HostDriver()
