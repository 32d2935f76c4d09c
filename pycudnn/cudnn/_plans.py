"""A `Plan` is an engine that is built and ready to run."""

import ctypes
from collections.abc import Mapping
from typing import Any

from pycudnn._core import checks
from pycudnn.cudnn import raw
from pycudnn.cudnn._backend import Descriptor
from pycudnn.cudnn._engines import Engine
from pycudnn.cudnn._handle import Handle, checked_workspace
from pycudnn.cudnn._library import library
from pycudnn.cudnn._target import alone_with
from pycudnn.cudnn._tensor import Tensor
from pycudnn.errors import ArgumentError, ArgumentTypeError


class Plan(Descriptor):
    """Builds an engine for the handle that it came from. Threads may share a plan; their calls take turns.

    Making one raises NotSupportedError if the engine turns out not to apply, and takes a second or more if the engine
    has the note "runtime_compilation".
    """

    def __init__(self, engine: Engine) -> None:
        if not isinstance(engine, Engine):
            raise ArgumentTypeError(f"engine={engine!r} must be a cudnn.Engine")
        graph, self._target, self.tensors, self._scalars = engine._graph
        self._target._require_open("the engine's handle")
        super().__init__(raw.CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR)
        self.engine = engine
        self.set_object(raw.CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, engine._config)
        on_gpu = isinstance(self._target, Handle)
        self.set_object(
            raw.CUDNN_ATTR_EXECUTION_PLAN_HANDLE if on_gpu else raw.CUDNN_ATTR_EXECUTION_PLAN_DEVICEPROP, self._target
        )
        with alone_with(self._target):
            # cuDNN shares the plan's code among these, and unloads it with the last of them.
            for each in (self, engine._config, engine._engine, graph):
                each._settle_in(self._target._context, engine if each is self else each._kept, self._target._share)
            self.workspace_bytes = self.finalize().get_one(raw.CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE)

    def run(self, pointers: Mapping[Tensor, int], *, workspace: Any, stream: Any) -> None:
        """Enqueues the graph. `pointers` has the address of each of its `tensors`.

        `workspace` is the address of `workspace_bytes` bytes or more, an (address, size) pair, or None if none is
        needed. `stream` is an int or has `__cuda_stream__`.
        """
        handle = self._target
        assert isinstance(handle, Handle)
        self._require_open("the plan")
        handle._require_open("the plan's handle")
        queue = 0 if stream is None else checks.stream(stream)
        addresses = [*self._addresses(pointers), *(ctypes.addressof(each.value) for each in self._scalars)]
        pack = Descriptor(raw.CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR)
        pack.set_integers(raw.CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, *range(1, len(addresses) + 1))
        pack.set(raw.CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, raw.CUDNN_TYPE_VOID_PTR, *addresses)
        scratch = checked_workspace(workspace, self.workspace_bytes)
        pack.set(raw.CUDNN_ATTR_VARIANT_PACK_WORKSPACE, raw.CUDNN_TYPE_VOID_PTR, scratch)
        self._share_with_graph(queue)
        with pack.finalize(), handle._lock:
            handle._set_stream(queue)
            library().cudnnBackendExecute(handle, self, pack)

    def _addresses(self, pointers: Any) -> list[int]:
        if not isinstance(pointers, Mapping):
            raise ArgumentTypeError(f"pointers={pointers!r} must map each Tensor to its address")
        if strangers := [tensor for tensor in pointers if tensor not in self.tensors]:
            raise ArgumentError(f"pointers has {strangers[0]!r}, which is virtual or not in the graph")
        addresses = []
        for tensor in self.tensors:
            if tensor not in pointers:
                raise ArgumentError(f"pointers lacks {tensor!r}")
            address = checks.integer("an address in pointers", pointers[tensor], 1, checks.ADDRESS_MAX)
            if address % tensor.alignment:
                raise ArgumentError(f"the address {address:#x} is not aligned as {tensor!r} promises")
            addresses.append(address)
        return addresses
