"""One convolution through the backend API: its operation graph, engine configurations and execution plans."""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from ctypes import byref, c_int64, c_void_p
from dataclasses import dataclass
from typing import Any, NamedTuple

from pycudnn._dtypes import accumulator
from pycudnn._strides import Shape, fix_size_one_dim_stride
from pycudnn.cudnn._abi import Attribute, AttributeType, BehaviorNote, ConvolutionMode, DescriptorType, HeuristicMode
from pycudnn.cudnn._backend import Descriptor
from pycudnn.cudnn._descriptors import DATA_TYPES
from pycudnn.cudnn._handle import Handle
from pycudnn.cudnn._library import library
from pycudnn.cudnn._status import CudnnArgumentError, CudnnNotSupportedError
from pycudnn.errors import NotSupportedError

# direction: (the operation, the stem of its attributes, its two inputs and its result)
_OPERATIONS = {
    "forward": (DescriptorType.OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR, "FORWARD", ("X", "W", "Y")),
    "backward_data": (DescriptorType.OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR, "BWD_DATA", ("DY", "W", "DX")),
    "backward_filter": (
        DescriptorType.OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR,
        "BWD_FILTER",
        ("X", "DY", "DW"),
    ),
}
_UIDS = (c_int64 * 3)(1, 2, 3)
_MOST_KNOBS = 32
# Enough for the layers of one shape in a deep network.
_MOST_PACKS = 64

# What plans are made for: the device of a handle, or one known only from `describe_device`.
Target = Handle | Descriptor

# Takes the addresses of the two inputs, the result and the workspace, and a stream.
Execute = Callable[[tuple[int, int, int, int], int], None]


class GraphTensor(NamedTuple):
    shape: Shape
    strides: Shape
    dtype: str
    channels_last: bool
    alignment: int


class Geometry(NamedTuple):
    before: Shape
    after: Shape
    stride: Shape
    dilation: Shape


@dataclass(frozen=True)
class EngineConfig:
    engine: int
    # (type, value) as raw numbers: heuristics also return types that the headers deprecate.
    knobs: tuple[tuple[int, int], ...]
    numerical_notes: frozenset[int]
    compiles_at_run_time: bool
    uses_cublas: bool
    descriptor: Descriptor
    target: Target


def describe_device(json: str) -> Descriptor:
    """A device that cuDNN can plan for without a GPU."""
    if library().version < (9, 11):
        raise NotSupportedError(f"planning without a GPU needs cuDNN 9.11; this is {library()}")
    device = Descriptor(DescriptorType.DEVICEPROP_DESCRIPTOR)
    device.set(Attribute.DEVICEPROP_JSON_REPRESENTATION, AttributeType.CHAR, *json.encode(), 0)
    return device.finalize()


def operation_graph(direction: str, tensors: Sequence[GraphTensor], geometry: Geometry, target: Target) -> Descriptor:
    """`tensors` are the two inputs and the result. Groups follow from their channel counts."""
    kind, stem, roles = _OPERATIONS[direction]
    compute_dtype = accumulator(tensors[0].dtype)
    scale_type = AttributeType.DOUBLE if compute_dtype == "float64" else AttributeType.FLOAT
    operation = Descriptor(kind)
    for role, uid, tensor in zip(roles, _UIDS, tensors, strict=True):
        operation.set_object(Attribute[f"OPERATION_CONVOLUTION_{stem}_{role}"], tensor_descriptor(tensor, uid))
    operation.set_object(Attribute[f"OPERATION_CONVOLUTION_{stem}_CONV_DESC"], _convolution(geometry, compute_dtype))
    operation.set(Attribute[f"OPERATION_CONVOLUTION_{stem}_ALPHA"], scale_type, 1.0)
    operation.set(Attribute[f"OPERATION_CONVOLUTION_{stem}_BETA"], scale_type, 0.0)

    graph = Descriptor(DescriptorType.OPERATIONGRAPH_DESCRIPTOR)
    graph.set_object(Attribute.OPERATIONGRAPH_OPS, operation.finalize())
    if isinstance(target, Handle):
        graph.set_object(Attribute.OPERATIONGRAPH_HANDLE, target)
    return graph.finalize()


def tensor_descriptor(tensor: GraphTensor, uid: int) -> Descriptor:
    descriptor = Descriptor(DescriptorType.TENSOR_DESCRIPTOR)
    strides = fix_size_one_dim_stride(tensor.shape, tensor.strides, tensor.channels_last)
    descriptor.set(Attribute.TENSOR_DATA_TYPE, AttributeType.DATA_TYPE, DATA_TYPES[tensor.dtype])
    descriptor.set_integers(Attribute.TENSOR_DIMENSIONS, *tensor.shape)
    descriptor.set_integers(Attribute.TENSOR_STRIDES, *strides)
    descriptor.set_integers(Attribute.TENSOR_UNIQUE_ID, uid)
    descriptor.set_integers(Attribute.TENSOR_BYTE_ALIGNMENT, tensor.alignment)
    return descriptor.finalize()


def _convolution(geometry: Geometry, compute_dtype: str) -> Descriptor:
    descriptor = Descriptor(DescriptorType.CONVOLUTION_DESCRIPTOR)
    descriptor.set(Attribute.CONVOLUTION_COMP_TYPE, AttributeType.DATA_TYPE, DATA_TYPES[compute_dtype])
    descriptor.set(Attribute.CONVOLUTION_CONV_MODE, AttributeType.CONVOLUTION_MODE, ConvolutionMode.CROSS_CORRELATION)
    descriptor.set_integers(Attribute.CONVOLUTION_SPATIAL_DIMS, len(geometry.stride))
    descriptor.set_integers(Attribute.CONVOLUTION_PRE_PADDINGS, *geometry.before)
    descriptor.set_integers(Attribute.CONVOLUTION_POST_PADDINGS, *geometry.after)
    descriptor.set_integers(Attribute.CONVOLUTION_FILTER_STRIDES, *geometry.stride)
    descriptor.set_integers(Attribute.CONVOLUTION_DILATIONS, *geometry.dilation)
    return descriptor.finalize()


def engine_configs(graph: Descriptor, target: Target) -> Iterator[EngineConfig]:
    """cuDNN's ranking, then its fallbacks: the ranking can be empty, as for float64. Some come twice."""
    for mode in (HeuristicMode.MODE_INSTANT, HeuristicMode.MODE_FALLBACK):
        heuristic = Descriptor(DescriptorType.ENGINEHEUR_DESCRIPTOR)
        heuristic.set_object(Attribute.ENGINEHEUR_OPERATION_GRAPH, graph)
        heuristic.set(Attribute.ENGINEHEUR_MODE, AttributeType.HEUR_MODE, mode)
        if not isinstance(target, Handle):
            heuristic.set_object(Attribute.ENGINEHEUR_DEVICEPROP, target)
        try:
            configs = heuristic.finalize().get_objects(
                Attribute.ENGINEHEUR_RESULTS, DescriptorType.ENGINECFG_DESCRIPTOR
            )
        except (CudnnNotSupportedError, CudnnArgumentError):
            if mode is HeuristicMode.MODE_FALLBACK:
                raise
            continue
        yield from (_read_config(config, target) for config in configs)


def engine_config(graph: Descriptor, index: int, knobs: Sequence[tuple[int, int]], target: Target) -> EngineConfig:
    """One that the heuristics need not list."""
    engine = Descriptor(DescriptorType.ENGINE_DESCRIPTOR)
    engine.set_object(Attribute.ENGINE_OPERATION_GRAPH, graph)
    engine.set_integers(Attribute.ENGINE_GLOBAL_INDEX, index)
    if not isinstance(target, Handle):
        engine.set_object(Attribute.ENGINE_DEVICEPROP, target)
    config = Descriptor(DescriptorType.ENGINECFG_DESCRIPTOR)
    config.set_object(Attribute.ENGINECFG_ENGINE, engine.finalize())
    if choices := [_knob_choice(*knob) for knob in knobs]:
        config.set_object(Attribute.ENGINECFG_KNOB_CHOICES, *choices)
    return _read_config(config.finalize(), target)


def _knob_choice(kind: int, value: int) -> Descriptor:
    choice = Descriptor(DescriptorType.KNOB_CHOICE_DESCRIPTOR)
    choice.set(Attribute.KNOB_CHOICE_KNOB_TYPE, AttributeType.KNOB_TYPE, kind)
    choice.set_integers(Attribute.KNOB_CHOICE_KNOB_VALUE, value)
    return choice.finalize()


def _read_config(config: Descriptor, target: Target) -> EngineConfig:
    (engine,) = config.get_objects(Attribute.ENGINECFG_ENGINE, DescriptorType.ENGINE_DESCRIPTOR, 1)
    choices = config.get_objects(Attribute.ENGINECFG_KNOB_CHOICES, DescriptorType.KNOB_CHOICE_DESCRIPTOR, _MOST_KNOBS)
    knobs = (
        (
            choice.get_one(Attribute.KNOB_CHOICE_KNOB_TYPE, AttributeType.KNOB_TYPE),
            choice.get_one(Attribute.KNOB_CHOICE_KNOB_VALUE),
        )
        for choice in choices
    )
    behaviour = engine.get(Attribute.ENGINE_BEHAVIOR_NOTE, AttributeType.BEHAVIOR_NOTE)
    return EngineConfig(
        engine=engine.get_one(Attribute.ENGINE_GLOBAL_INDEX),
        knobs=tuple(sorted(knobs)),
        numerical_notes=frozenset(engine.get(Attribute.ENGINE_NUMERICAL_NOTE, AttributeType.NUMERICAL_NOTE)),
        compiles_at_run_time=BehaviorNote.RUNTIME_COMPILATION in behaviour,
        uses_cublas=BehaviorNote.CUBLASLT_DEPENDENCY in behaviour,
        descriptor=config,
        target=target,
    )


class ExecutionPlan:
    """A built engine. Making one may compile for a second or more."""

    def __init__(self, config: EngineConfig) -> None:
        self._plan = Descriptor(DescriptorType.EXECUTION_PLAN_DESCRIPTOR)
        self._plan.set_object(Attribute.EXECUTION_PLAN_ENGINE_CONFIG, config.descriptor)
        on_gpu = isinstance(config.target, Handle)
        self._plan.set_object(
            Attribute.EXECUTION_PLAN_HANDLE if on_gpu else Attribute.EXECUTION_PLAN_DEVICEPROP, config.target
        )
        self.workspace_bytes = self._plan.finalize().get_one(Attribute.EXECUTION_PLAN_WORKSPACE_SIZE)

    def executor(self, handle: Handle) -> Execute:
        """The handle's lock also guards the plan, which cuDNN does not promise to be thread-safe."""
        packs, execute = _VariantPacks(), library().unchecked("cudnnBackendExecute")
        execute.argtypes = None  # These are converted already.
        handle_address, plan_address = c_void_p(handle._address), c_void_p(self._plan._address)

        def run(pointers: tuple[int, int, int, int], stream: int, _alive: Descriptor = self._plan) -> None:
            with handle._lock:
                if stream != handle._stream:
                    handle._set_stream(stream)
                if status := execute(handle_address, plan_address, packs[pointers]):
                    raise library().error("cudnnBackendExecute", status)

        return run


class _VariantPacks(dict[tuple[int, ...], c_void_p]):
    """A plan's latest packs, by their pointers. A pack cannot be changed, but a training step repeats its addresses.

    Other pointers mean a new pack, on the hot path. That is why these are not `Descriptor`s: ctypes is called
    directly, with arguments converted in advance.
    """

    def __init__(self) -> None:
        self._create, self._set, self._finalize, self._destroy = (
            library().unchecked(f"cudnnBackend{name}")
            for name in ("CreateDescriptor", "SetAttribute", "Finalize", "DestroyDescriptor")
        )
        self._pointers: Any = (c_void_p * 4)()
        workspace = byref(self._pointers, 3 * ctypes.sizeof(c_void_p))
        self._set.argtypes = None
        self._kind = int(DescriptorType.VARIANT_PACK_DESCRIPTOR)
        self._attributes = [
            (int(attribute), int(kind), c_int64(count), values)
            for attribute, kind, count, values in (
                (Attribute.VARIANT_PACK_UNIQUE_IDS, AttributeType.INT64, 3, _UIDS),
                (Attribute.VARIANT_PACK_DATA_POINTERS, AttributeType.VOID_PTR, 3, self._pointers),
                (Attribute.VARIANT_PACK_WORKSPACE, AttributeType.VOID_PTR, 1, workspace),
            )
        ]

    def __missing__(self, pointers: tuple[int, ...]) -> c_void_p:
        if len(self) == _MOST_PACKS:
            self._destroy(self.pop(next(iter(self))))
        self._pointers[:] = pointers
        pack, (uids, data, workspace) = c_void_p(), self._attributes
        if status := (
            self._create(self._kind, byref(pack))
            or self._set(pack, *uids)
            or self._set(pack, *data)
            or self._set(pack, *workspace)
            or self._finalize(pack)
        ):
            error = library().error("building a variant pack", status)
            if pack:
                self._destroy(pack)
            raise error
        self[pointers] = pack
        return pack

    def __del__(self) -> None:
        for pack in self.values():
            self._destroy(pack)
