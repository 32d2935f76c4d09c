"""What one logged cuDNN call computed, and with which algorithm."""

from typing import Any, NamedTuple

from pycudnn._families.cudnn import graph
from pycudnn._operands import MAX_ALIGNMENT
from pycudnn._strides import Shape, is_channels_last, is_packed, layouts_coincide, packed_strides
from pycudnn._workloads.cudnn_records import Node
from pycudnn._workloads.fields import layouts, problem_from_fields
from pycudnn.cudnn._abi import MathType
from pycudnn.cudnn._descriptors import DATA_TYPES, MATH_NAMES
from pycudnn.errors import ArgumentError
from pycudnn.problem import PASSES, Problem

BACKEND_CALL = "cudnnBackendExecute"
_FUSED_CALL = "cudnnConvolutionBiasActivationForward"
FIXED_CALLS = {
    "cudnnConvolutionForward": "forward",
    "cudnnConvolutionBackwardData": "backward_data",
    "cudnnConvolutionBackwardFilter": "backward_filter",
    _FUSED_CALL: "forward",
}
_OPERATIONS = {f"CUDNN_BACKEND_OPERATION_CONVOLUTION_{name.upper()}_DESCRIPTOR": name for name in PASSES}
_DTYPES = {member.name: name for name, member in DATA_TYPES.items()}
_FUSED = "a convolution fused with other operations is counted on its own, without its algorithm"

# cudnnBackendKnobType_t in order. The log names a knob, while a candidate's name numbers it.
KNOBS = (
    "SPLIT_K SWIZZLE TILE_SIZE USE_TEX EDGE KBLOCK LDGA LDGB CHUNK_K SPLIT_H WINO_TILE MULTIPLY SPLIT_K_BUF TILEK "
    "STAGES REDUCTION_MODE CTA_SPLIT_K_MODE SPLIT_K_SLC IDX_MODE SLICED SPLIT_RS SINGLEBUFFER LDGC SPECFILT "
    "KERNEL_CFG WORKSPACE TILE_CGA TILE_CGA_M TILE_CGA_N BLOCK_SIZE OCCUPANCY ARRAY_SIZE_PER_THREAD NUM_C_PER_BLOCK "
    "SPLIT_COLS TILE_ROWS TILE_COLS LOAD_SIZE CTA_COUNT STREAM_K SPLIT_P_SLC TILE_M TILE_N WARP_SPEC_CFG SWAP_AB "
    "INPUT_TMA_ENABLE OUTPUT_TMA_ENABLE FULL_PRECISION_MATH"
)
_KNOB_NUMBERS = {f"CUDNN_KNOB_TYPE_{name}": number for number, name in enumerate(KNOBS.split())}


class Call(NamedTuple):
    problems: tuple[Problem, ...] = ()
    algorithm: str | None = None
    notes: tuple[str, ...] = ()


class _Tensor(NamedTuple):
    shape: Shape
    strides: Shape
    dtype: str | None  # None for a virtual tensor, which is never stored.
    alignment: int


def fixed_call(function: str, record: Node) -> Call:
    convolution, is_fused = record.child("convDesc"), function == _FUSED_CALL
    problem, notes = _problem(
        record,
        FIXED_CALLS[function],
        padding=convolution.child("padA").integers(),
        groups=convolution.child("groupCount").integer(),
        accumulate=not record.child("alpha2" if is_fused else "beta").is_zero(),
        bias=is_fused,
    )
    if is_fused:
        return Call((problem,), None, (*notes, _FUSED))
    algorithm = record.child("algo").enum("CUDNN_CONVOLUTION_[A-Z_]{1,10}_ALGO_").lower()
    if (math := convolution.child("mathType").enum("CUDNN_")) not in MathType.__members__:
        return Call((problem,), None, (*notes, f"math type {math} is unknown, so the algorithm is not named"))
    return Call((problem,), f"fixed:{algorithm},{MATH_NAMES[MathType[math]]}", notes)


def backend_call(record: Node) -> Call:
    engine = record.child("executionPlan").child("engcfg").child("engine")
    operations = [node for node in engine.child("opGraph").children if "_OPERATION_" in node.type]
    if not operations:
        raise ArgumentError("its plan does not show the operations")
    found = [_operation(node) for node in operations if node.type in _OPERATIONS]
    if not found:
        return Call(notes=("a graph without a convolution is not counted",))
    problems = tuple(problem for problem, _ in found)
    notes = tuple(note for _, its_notes in found for note in its_notes)
    if len(operations) > 1:
        return Call(problems, None, (*notes, _FUSED))
    try:
        return Call(problems, _engine_name(engine), notes)
    except ArgumentError as error:
        return Call(problems, None, (*notes, f"the engine is not named: {error}"))


def _operation(operation: Node) -> tuple[Problem, tuple[str, ...]]:
    before, after = (operation.child("convDesc").child(key).integers() for key in ("lowerPadA", "upperPadA"))
    if len(before) != len(after):
        raise ArgumentError("lowerPadA and upperPadA differ in length")
    return _problem(
        operation,
        _OPERATIONS[operation.type],
        padding=tuple(zip(before, after, strict=True)),
        accumulate=not operation.child("beta").is_zero(),
    )


def _engine_name(engine: Node) -> str:
    choices = engine.child("knobDesc")
    if unknown := [choice.key for choice in choices.children if choice.key not in _KNOB_NUMBERS]:
        raise ArgumentError(f"knob {unknown[0]} is unknown")
    knobs = sorted((_KNOB_NUMBERS[choice.key], choices.child(choice.key).integer()) for choice in choices.children)
    if (index := engine.child("engine_id").integer()) < 0:
        raise ArgumentError(f"engine_id is {index}")
    return graph.engine_name(index, knobs)


def _problem(call: Node, direction: str, **known: Any) -> tuple[Problem, tuple[str, ...]]:
    """The part that both APIs log alike, and what is doubtful about it."""
    x, w, y = (_tensor(call.child(f"{name}Desc", f"d{name}Desc")) for name in "xwy")
    convolution = call.child("convDesc")
    is_last = any(is_channels_last(each.shape, each.strides) for each in (x, y))
    if layouts_coincide(x.shape) and layouts_coincide(y.shape):
        is_last = is_channels_last(w.shape, w.strides)
    problem = problem_from_fields(
        {
            "x_shape": x.shape,
            "w_shape": w.shape,
            "direction": direction,
            "stride": convolution.child("strideA").integers(),
            "dilation": convolution.child("dilationA").integers(),
            "groups": x.shape[1] // max(w.shape[1], 1),
            "alignment": min(x.alignment, w.alignment, y.alignment, MAX_ALIGNMENT),
            **_dtypes(x, w, y, direction),
            **layouts(is_last, is_last if layouts_coincide(w.shape) else is_channels_last(w.shape, w.strides)),
            **known,
        }
    )
    if problem.y_shape != y.shape:
        raise ArgumentError(f"its output is {y.shape}, but its other arguments make {problem.y_shape}")
    notes = []
    if not all(is_packed(each.shape, each.strides, is_last) for each in (x, y)):
        notes.append(f"a call's input and output are not both packed as {problem.layout}, but it is counted so")
    if convolution.child("mode").enum("CUDNN_") != "CROSS_CORRELATION":
        notes.append("a call flips its filter, but is counted as the cross-correlation of the same shapes")
    if convolution.child("computeType", "dataType").enum("CUDNN_DATA_") == "HALF":
        notes.append("a call sums in float16, but is counted as one that sums in float32")
    return problem, tuple(notes)


def _dtypes(x: _Tensor, w: _Tensor, y: _Tensor, direction: str) -> dict[str, str | None]:
    alike = (x, y) if direction == "backward_filter" and (x.dtype or y.dtype) else (x, w, y)
    dtypes = {each.dtype for each in alike if each.dtype}
    if len(dtypes) != 1:
        raise ArgumentError(f"tensors of mixed types are not supported: {', '.join(sorted(dtypes))}")
    return {"dtype": dtypes.pop(), "dw_dtype": w.dtype}


def _tensor(descriptor: Node) -> _Tensor:
    shape = descriptor.child("dimA").integers()
    if descriptor.type == "cudnnFilterDescriptor_t":
        if (form := descriptor.child("format").enum("CUDNN_TENSOR_")) not in ("NCHW", "NHWC"):
            raise ArgumentError(f"filter format {form} is not supported")
        strides = packed_strides(shape, form == "NHWC")
    else:
        strides = descriptor.child("strideA").integers()
    if len(shape) < 3 or len(strides) != len(shape):
        raise ArgumentError(f"{descriptor.key} has dimensions {shape} and strides {strides}")
    if (virtual := descriptor.get("isVirtual")) and virtual.value == "true":
        return _Tensor(shape, strides, None, MAX_ALIGNMENT)
    if (dtype := descriptor.child("dataType", "type").enum("CUDNN_DATA_")) not in _DTYPES:
        raise ArgumentError(f"type {dtype} is not supported")
    alignment = descriptor.get("alignmentInBytes")
    return _Tensor(shape, strides, _DTYPES[dtype], alignment.integer() if alignment else MAX_ALIGNMENT)
