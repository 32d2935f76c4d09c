"""The steps of the backend API, unchecked: an operation graph, its engine configurations and execution plans."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import NamedTuple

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
# Of the two inputs and the result.
UIDS = (1, 2, 3)
_MOST_KNOBS = 32

# What plans are made for: the device of a handle, or one known only from `describe_device`.
Target = Handle | Descriptor


class GraphTensor(NamedTuple):
    shape: Shape
    strides: Shape
    dtype: str
    channels_last: bool
    alignment: int
    virtual: bool = False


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
    descriptors = (tensor_descriptor(tensor, uid) for uid, tensor in zip(UIDS, tensors, strict=True))
    return graph_of([convolution_operation(direction, descriptors, geometry, accumulator(tensors[0].dtype))], target)


def convolution_operation(
    direction: str, tensors: Iterable[Descriptor], geometry: Geometry, compute_dtype: str
) -> Descriptor:
    kind, stem, roles = _OPERATIONS[direction]
    scale_type = AttributeType.DOUBLE if compute_dtype == "float64" else AttributeType.FLOAT
    operation = Descriptor(kind)
    for role, tensor in zip(roles, tensors, strict=True):
        operation.set_object(Attribute[f"OPERATION_CONVOLUTION_{stem}_{role}"], tensor)
    operation.set_object(Attribute[f"OPERATION_CONVOLUTION_{stem}_CONV_DESC"], _convolution(geometry, compute_dtype))
    operation.set(Attribute[f"OPERATION_CONVOLUTION_{stem}_ALPHA"], scale_type, 1.0)
    operation.set(Attribute[f"OPERATION_CONVOLUTION_{stem}_BETA"], scale_type, 0.0)
    return operation


def graph_of(operations: Sequence[Descriptor], target: Target) -> Descriptor:
    graph = Descriptor(DescriptorType.OPERATIONGRAPH_DESCRIPTOR)
    graph.set_object(Attribute.OPERATIONGRAPH_OPS, *(operation.finalize() for operation in operations))
    if isinstance(target, Handle):
        graph.set_object(Attribute.OPERATIONGRAPH_HANDLE, target)
    with _alone_with(target):
        return graph.finalize()


def tensor_descriptor(tensor: GraphTensor, uid: int) -> Descriptor:
    descriptor = Descriptor(DescriptorType.TENSOR_DESCRIPTOR)
    strides = fix_size_one_dim_stride(tensor.shape, tensor.strides, tensor.channels_last)
    descriptor.set(Attribute.TENSOR_DATA_TYPE, AttributeType.DATA_TYPE, DATA_TYPES[tensor.dtype])
    descriptor.set_integers(Attribute.TENSOR_DIMENSIONS, *tensor.shape)
    descriptor.set_integers(Attribute.TENSOR_STRIDES, *strides)
    descriptor.set_integers(Attribute.TENSOR_UNIQUE_ID, uid)
    descriptor.set_integers(Attribute.TENSOR_BYTE_ALIGNMENT, tensor.alignment)
    if tensor.virtual:
        descriptor.set(Attribute.TENSOR_IS_VIRTUAL, AttributeType.BOOLEAN, True)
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
            with _alone_with(target):
                heuristic.finalize()
                configs = heuristic.get_objects(Attribute.ENGINEHEUR_RESULTS, DescriptorType.ENGINECFG_DESCRIPTOR)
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
    with _alone_with(target):
        config.set_object(Attribute.ENGINECFG_ENGINE, engine.finalize())
        if choices := [_knob_choice(*knob) for knob in knobs]:
            config.set_object(Attribute.ENGINECFG_KNOB_CHOICES, *choices)
        config.finalize()
    return _read_config(config, target)


def _knob_choice(kind: int, value: int) -> Descriptor:
    choice = Descriptor(DescriptorType.KNOB_CHOICE_DESCRIPTOR)
    choice.set(Attribute.KNOB_CHOICE_KNOB_TYPE, AttributeType.KNOB_TYPE, kind)
    choice.set_integers(Attribute.KNOB_CHOICE_KNOB_VALUE, value)
    return choice.finalize()


def _read_config(config: Descriptor, target: Target) -> EngineConfig:
    with _alone_with(target):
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


def knob_ranges(config: EngineConfig) -> dict[int, range]:
    with _alone_with(config.target):
        (engine,) = config.descriptor.get_objects(Attribute.ENGINECFG_ENGINE, DescriptorType.ENGINE_DESCRIPTOR, 1)
    ranges = {}
    for knob in engine.get_objects(Attribute.ENGINE_KNOB_INFO, DescriptorType.KNOB_INFO_DESCRIPTOR, _MOST_KNOBS):
        least, most = map(knob.get_one, (Attribute.KNOB_INFO_MINIMUM_VALUE, Attribute.KNOB_INFO_MAXIMUM_VALUE))
        kind, step = (
            knob.get_one(Attribute.KNOB_INFO_TYPE, AttributeType.KNOB_TYPE),
            knob.get_one(Attribute.KNOB_INFO_STRIDE),
        )
        ranges[kind] = range(least, most + 1, step)
    return ranges


class ExecutionPlan(Descriptor):
    """A built engine. Making one may compile for a second or more."""

    def __init__(self, config: EngineConfig) -> None:
        super().__init__(DescriptorType.EXECUTION_PLAN_DESCRIPTOR)
        self.engine = config.engine
        self.set_object(Attribute.EXECUTION_PLAN_ENGINE_CONFIG, config.descriptor)
        on_gpu = isinstance(config.target, Handle)
        self.set_object(
            Attribute.EXECUTION_PLAN_HANDLE if on_gpu else Attribute.EXECUTION_PLAN_DEVICEPROP, config.target
        )
        with _alone_with(config.target):
            self.workspace_bytes = self.finalize().get_one(Attribute.EXECUTION_PLAN_WORKSPACE_SIZE)


def _alone_with(target: Target) -> AbstractContextManager[object]:
    """cuDNN forbids using a handle from two threads at once, and planning uses the one that it was given."""
    return target._lock if isinstance(target, Handle) else nullcontext()
