"""This module finds the problem and the algorithm of one logged cuDNN call."""

from typing import Any, NamedTuple

from pycudnn._conv.families.cudnn import graph
from pycudnn._conv.families.cudnn.knobs import KNOBS
from pycudnn._core.operands import MAX_ALIGNMENT
from pycudnn._core.strides import packed_strides
from pycudnn._workloads.cudnn_arguments import Node
from pycudnn._workloads.tensors import FLIPPED, FUSED, HALF_SUMS, Tensor, problem_of
from pycudnn.cudnn._descriptors import DATA_TYPES, MATH_TYPES
from pycudnn.errors import ArgumentError
from pycudnn.problem import PASSES, Problem

BACKEND_CALL = "cudnnBackendExecute"
_FUSED_CALL = "cudnnConvolutionBiasActivationForward"
_PASS_NAMES = dict(zip(PASSES, ("Forward", "BackwardData", "BackwardFilter"), strict=True))
_FIXED_CALLS = {f"cudnnConvolution{name}": each for each, name in _PASS_NAMES.items()} | {_FUSED_CALL: "forward"}
_SEARCHES = {
    f"cudnn{verb}Convolution{name}Algorithm{suffix}": direction
    for direction, name in _PASS_NAMES.items()
    for verb, suffix in (("Find", ""), ("Find", "Ex"), ("Get", ""), ("Get", "_v7"))
}
FUNCTIONS = {BACKEND_CALL, *_FIXED_CALLS, *_SEARCHES}
_OPERATIONS = {f"CUDNN_BACKEND_OPERATION_CONVOLUTION_{name.upper()}_DESCRIPTOR": name for name in PASSES}
_DTYPES = {member.name.removeprefix("CUDNN_DATA_"): name for name, member in DATA_TYPES.items()}
_MATH_NAMES = {member.name.removeprefix("CUDNN_"): name for name, member in MATH_TYPES.items()}
# Searches log their arguments under the names of cuDNN's first releases, in which the result is gradDesc.
_X, _W, _Y = (
    ("xDesc", "dxDesc", "srcDesc"),
    ("wDesc", "dwDesc", "filterDesc"),
    ("yDesc", "dyDesc", "destDesc", "diffDesc"),
)
_KEYS = {
    "forward": (_X, _W, _Y),
    "backward_data": ((*_X, "gradDesc"), _W, _Y),
    "backward_filter": (_X, (*_W, "gradDesc"), _Y),
}

_KNOB_NUMBERS = {f"CUDNN_KNOB_TYPE_{name}": number for number, name in enumerate(KNOBS)}


class Call(NamedTuple):
    problems: tuple[Problem, ...] = ()
    algorithm: str | None = None
    warnings: tuple[str, ...] = ()
    is_search: bool = False


def function_of(record: Node) -> str:
    """Infers the function from its arguments, for a record whose header is missing."""
    keys = {child.key for child in record.children}
    if "executionPlan" in keys:
        return BACKEND_CALL
    if "alpha2" in keys:
        return _FUSED_CALL
    gradient = "BackwardFilter" if keys & {"xDesc", "srcDesc"} else "BackwardData"
    name = "Forward" if keys & {"yDesc", "destDesc"} else gradient
    is_search = keys & {"requestedAlgoCount", "preference"}
    return f"cudnnFindConvolution{name}Algorithm" if is_search else f"cudnnConvolution{name}"


def call_of(function: str, record: Node) -> Call:
    if function == BACKEND_CALL:
        return _backend_call(record)
    convolution = record.child("convDesc")
    geometry = {"padding": convolution.child("padA").integers(), "groups": convolution.child("groupCount").integer()}
    if function in _SEARCHES:
        problem, warnings = _problem(record, _SEARCHES[function], **geometry)
        return Call((problem,), None, warnings, is_search=True)
    is_fused = function == _FUSED_CALL
    accumulate = not record.child("alpha2" if is_fused else "beta").is_zero()
    problem, warnings = _problem(record, _FIXED_CALLS[function], **geometry, accumulate=accumulate, bias=is_fused)
    if is_fused:
        return Call((problem,), None, (*warnings, FUSED))
    algorithm = record.child("algo").enum("CUDNN_CONVOLUTION_[A-Z_]{1,10}_ALGO_").lower()
    if (math := convolution.child("mathType").enum("CUDNN_")) not in _MATH_NAMES:
        return Call((problem,), None, (*warnings, f"math type {math} is unknown, so the algorithm is not named"))
    return Call((problem,), f"fixed:{algorithm},{_MATH_NAMES[math]}", warnings)


def _backend_call(record: Node) -> Call:
    engine = record.child("executionPlan").child("engcfg").child("engine")
    operations = [node for node in engine.child("opGraph").children if "_OPERATION_" in node.type]
    if not operations:
        raise ArgumentError("its plan does not show the operations")
    found = [_operation(node) for node in operations if node.type in _OPERATIONS]
    if not found:
        return Call(warnings=("a graph without a convolution is not counted",))
    problems = tuple(problem for problem, _ in found)
    warnings = tuple(warning for _, its_warnings in found for warning in its_warnings)
    if len(operations) > 1:
        return Call(problems, None, (*warnings, FUSED))
    if engine.children[-1].key == "knobDesc" and not record.get("variantPack"):
        return Call(problems, None, (*warnings, "the engine is not named: the record ends among its knobs"))
    try:
        return Call(problems, _engine_name(engine), warnings)
    except ArgumentError as error:
        return Call(problems, None, (*warnings, f"the engine is not named: {error}"))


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
    """Returns the problem and its warnings, from the arguments that both of cuDNN's APIs log alike."""
    x, w, y = (_tensor(call.child(*keys)) for keys in _KEYS[direction])
    convolution = call.child("convDesc")
    stride, dilation = (convolution.child(key).integers() for key in ("strideA", "dilationA"))
    problem, warnings = problem_of(x, w, y, direction, stride=stride, dilation=dilation, **known)
    if convolution.child("mode").enum("CUDNN_") != "CROSS_CORRELATION":
        warnings += (FLIPPED,)
    if convolution.child("computeType", "dataType").enum("CUDNN_DATA_") == "HALF":
        warnings += (HALF_SUMS,)
    return problem, warnings


def _tensor(descriptor: Node) -> Tensor:
    shape = descriptor.child("dimA").integers()
    if descriptor.type == "cudnnFilterDescriptor_t":
        if (form := descriptor.child("format").enum("CUDNN_TENSOR_")) not in ("NCHW", "NHWC"):
            raise ArgumentError(f"filter format {form} is not supported")
        strides = packed_strides(shape, form == "NHWC")
    else:
        strides = descriptor.child("strideA").integers()
    if (virtual := descriptor.get("isVirtual")) and virtual.value == "true":
        return Tensor(shape, strides, None)
    if (dtype := descriptor.child("dataType", "type").enum("CUDNN_DATA_")) not in _DTYPES:
        raise ArgumentError(f"type {dtype} is not supported")
    alignment = descriptor.get("alignmentInBytes")
    return Tensor(shape, strides, _DTYPES[dtype], alignment.integer() if alignment else MAX_ALIGNMENT)
