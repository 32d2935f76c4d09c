"""Writes pycudnn/cudnn/_abi.py, the ctypes declarations, from NVIDIA's headers.

    python tools/generate_bindings.py [--include DIR] [--check]

Only what is listed below is declared. The C preprocessor and pycparser do the reading.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pycparser
from cuda.pathfinder import find_nvidia_header_directory
from pycparser import c_ast

TARGET = Path(__file__).resolve().parents[1] / "pycudnn" / "cudnn" / "_abi.py"

PASS = "(Forward|BackwardData|BackwardFilter)"
FUNCTIONS = re.compile(
    "cudnn(GetVersion|GetCudartVersion|GetErrorString|GetLastErrorString|Create|Destroy|SetStream"
    "|(Create|Destroy)(Tensor|Filter|Convolution)Descriptor"
    "|(Set|Get)(Tensor|Filter)NdDescriptor|SetConvolution(NdDescriptor|GroupCount|MathType)"
    f"|Convolution{PASS}|FindConvolution{PASS}Algorithm|GetConvolution{PASS}(Algorithm_v7|WorkspaceSize)"
    "|Backend(CreateDescriptor|DestroyDescriptor|SetAttribute|GetAttribute|Finalize|Execute))"
)

# C type: (Python name, the prefix to drop, the members to keep)
ENUMS = {
    "cudnnDataType_t": ("DataType", "CUDNN_DATA_", "FLOAT|DOUBLE|HALF|BFLOAT16"),
    "cudnnTensorFormat_t": ("TensorFormat", "CUDNN_TENSOR_", "NCHW|NHWC"),
    "cudnnConvolutionMode_t": ("ConvolutionMode", "CUDNN_", "CROSS_CORRELATION"),
    "cudnnMathType_t": ("MathType", "CUDNN_", ".*"),
    "cudnnDeterminism_t": ("Determinism", "CUDNN_", ".*"),
    "cudnnConvolutionFwdAlgo_t": ("ForwardAlgo", "CUDNN_CONVOLUTION_FWD_", "ALGO_(?!COUNT).*"),
    "cudnnConvolutionBwdDataAlgo_t": ("BackwardDataAlgo", "CUDNN_CONVOLUTION_BWD_DATA_", "ALGO_(?!COUNT).*"),
    "cudnnConvolutionBwdFilterAlgo_t": ("BackwardFilterAlgo", "CUDNN_CONVOLUTION_BWD_FILTER_", "ALGO_(?!COUNT).*"),
    "cudnnBackendDescriptorType_t": (
        "DescriptorType",
        "CUDNN_BACKEND_",
        "(CONVOLUTION|ENGINE|ENGINECFG|ENGINEHEUR|EXECUTION_PLAN|KNOB_CHOICE|KNOB_INFO|OPERATION_CONVOLUTION_.*"
        "|POINTWISE|OPERATION_POINTWISE|OPERATIONGRAPH|VARIANT_PACK|TENSOR|DEVICEPROP)_DESCRIPTOR",
    ),
    "cudnnBackendAttributeName_t": (
        "Attribute",
        "CUDNN_ATTR_",
        "CONVOLUTION_.*|OPERATION_CONVOLUTION_.*|KNOB_CHOICE_.*|KNOB_INFO_.*|DEVICEPROP_JSON_REPRESENTATION"
        "|POINTWISE_(MODE|MATH_PREC|NAN_PROPAGATION|(RELU|ELU|SOFTPLUS|SWISH)_.*)"
        "|OPERATION_POINTWISE_(PW_DESCRIPTOR|(X|B|Y|DX|DY)DESC)"
        "|TENSOR_(BYTE_ALIGNMENT|DATA_TYPE|DIMENSIONS|STRIDES|UNIQUE_ID|IS_VIRTUAL)|OPERATIONGRAPH_(HANDLE|OPS)"
        "|ENGINEHEUR_(MODE|OPERATION_GRAPH|RESULTS|DEVICEPROP)|ENGINECFG_(ENGINE|KNOB_CHOICES)"
        "|ENGINE_(OPERATION_GRAPH|GLOBAL_INDEX|KNOB_INFO|NUMERICAL_NOTE|BEHAVIOR_NOTE|DEVICEPROP)"
        "|EXECUTION_PLAN_(HANDLE|ENGINE_CONFIG|WORKSPACE_SIZE|DEVICEPROP)"
        "|VARIANT_PACK_(UNIQUE_IDS|DATA_POINTERS|WORKSPACE)",
    ),
    "cudnnBackendAttributeType_t": (
        "AttributeType",
        "CUDNN_TYPE_",
        "HANDLE|DATA_TYPE|INT64|FLOAT|DOUBLE|VOID_PTR|CONVOLUTION_MODE|HEUR_MODE|KNOB_TYPE"
        "|NUMERICAL_NOTE|BACKEND_DESCRIPTOR|BEHAVIOR_NOTE|CHAR|BOOLEAN|POINTWISE_MODE|NAN_PROPOGATION",
    ),
    "cudnnNanPropagation_t": ("NanPropagation", "CUDNN_", "PROPAGATE_NAN"),
    "cudnnBackendHeurMode_t": ("HeuristicMode", "CUDNN_HEUR_", "MODE_(INSTANT|FALLBACK)"),
    "cudnnBackendNumericalNote_t": (
        "NumericalNote",
        "CUDNN_NUMERICAL_NOTE_",
        "TENSOR_CORE|DOWN_CONVERT_INPUTS|REDUCED_PRECISION_REDUCTION|FFT|NONDETERMINISTIC|WINOGRAD.*|STRICT_NAN_PROP",
    ),
    "cudnnPointwiseMode_t": (
        "PointwiseMode",
        "CUDNN_POINTWISE_",
        "ADD|ADD_SQUARE|DIV|MAX|MIN|MOD|MUL|POW|SUB|ABS|CEIL|COS|ERF|EXP|FLOOR|IDENTITY|LOG|NEG|RECIPROCAL|RSQRT|SIN"
        "|SQRT|TAN|(RELU|TANH|SIGMOID|ELU|GELU|GELU_APPROX_TANH|SOFTPLUS|SWISH)_(FWD|BWD)",
    ),
    "cudnnBackendBehaviorNote_t": ("BehaviorNote", "CUDNN_BEHAVIOR_NOTE_", "RUNTIME_COMPILATION|CUBLASLT_DEPENDENCY"),
}

# The three passes have one struct each, all alike; this one stands for them.
PERF_STRUCT = "cudnnConvolutionFwdAlgoPerf_t"

SCALARS = {
    "void": "None",
    "int": "c_int",
    "float": "c_float",
    "size_t": "c_size_t",
    "int64_t": "c_int64",
    "cudnnStatus_t": "Status",
}

# Stand-ins for the headers that cudnn.h includes, which pycparser need not read.
FOREIGN_HEADERS = {
    "cuda_runtime_api.h": """#pragma once
        #include <stddef.h>
        typedef struct CUstream_st *cudaStream_t;
        typedef struct CUgraph_st *cudaGraph_t;""",
    "stddef.h": "#pragma once\ntypedef unsigned long size_t;",
    "library_types.h": "#pragma once\ntypedef enum { MAJOR_VERSION } libraryPropertyType;",
    "stdint.h": """#pragma once
        typedef int int32_t; typedef long int64_t;
        typedef unsigned char uint8_t; typedef unsigned uint32_t; typedef unsigned long uint64_t;""",
}

PREAMBLE = '''"""cuDNN's C interface. Generated by tools/generate_bindings.py: edit that, not this."""

from ctypes import Structure, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from enum import IntEnum
from typing import Any


class Status(c_int):
    """Marks the functions whose result is checked."""
'''


def parse(include: Path) -> Any:
    with tempfile.TemporaryDirectory() as stubs:
        for name, text in FOREIGN_HEADERS.items():
            Path(stubs, name).write_text(text)
        command = ["cc", "-E", "-P", "-nostdinc", "-D__attribute__(x)=", "-I", stubs, str(include / "cudnn.h")]
        source = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return pycparser.CParser().parse(source)


class Header:
    def __init__(self, tree: Any) -> None:
        self.typedefs = {node.name: node.type for node in tree.ext if isinstance(node, c_ast.Typedef)}
        self.functions = {
            node.name: node.type
            for node in tree.ext
            if isinstance(node, c_ast.Decl) and isinstance(node.type, c_ast.FuncDecl)
        }

    def ctype(self, node: Any) -> str:
        """All pointers are `c_void_p`, which takes addresses, arrays and `byref` alike."""
        if isinstance(node, c_ast.PtrDecl | c_ast.ArrayDecl):
            return "c_void_p"
        if isinstance(node.type, c_ast.Enum):
            return "c_int"
        name = " ".join(node.type.names)
        return SCALARS.get(name) or self.ctype(self.typedefs[name])

    def enum_lines(self, c_name: str, name: str, prefix: str, members: str) -> Iterator[str]:
        yield f'\n\nclass {name}(IntEnum):\n    """{c_name}: {prefix}*"""\n'
        value, values = -1, dict[str, int]()
        for member in self.typedefs[c_name].type.values.enumerators:
            if member.value is None:
                value += 1
            elif isinstance(member.value, c_ast.ID):
                value = values[member.value.name]
            else:
                value = int(member.value.value, 0)
            values[member.name] = value
            if re.fullmatch(members, short := member.name.removeprefix(prefix)):
                yield f"    {short} = {value}"

    def struct_lines(self) -> Iterator[str]:
        yield f'\n\nclass AlgoPerf(Structure):\n    """{PERF_STRUCT}, and its twins for the gradients."""\n'
        yield "    _fields_ = ("
        for member in self.typedefs[PERF_STRUCT].type.decls:
            if isinstance(member.type, c_ast.ArrayDecl):
                ctype = f"{self.ctype(member.type.type)} * {member.type.dim.value}"
            else:
                ctype = self.ctype(member.type).replace("Status", "c_int")
            yield f'        ("{member.name}", {ctype}),'
        yield "    )"

    def function_lines(self) -> Iterator[str]:
        yield "\n\n# name: (result, {parameter: type})\nFUNCTIONS: dict[str, tuple[Any, dict[str, Any]]] = {"
        for name in sorted(filter(FUNCTIONS.fullmatch, self.functions)):
            function = self.functions[name]
            result = self.ctype(function.type).replace("c_void_p", "c_char_p")
            yield f'    "{name}": ({result}, {{'
            for parameter in function.args.params:
                if (ctype := self.ctype(parameter.type)) != "None":
                    yield f'        "{parameter.name}": {ctype.replace("Status", "c_int")},'
            yield "    }),"
        yield "}  # fmt: skip"


def generate(include: Path) -> str:
    header = Header(parse(include))
    lines = [PREAMBLE.rstrip("\n")]
    for c_name, rule in ENUMS.items():
        lines += header.enum_lines(c_name, *rule)
    return "\n".join([*lines, *header.struct_lines(), *header.function_lines(), ""])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--include", type=Path, help="the folder of cudnn.h (default: the installed wheel's)")
    parser.add_argument("--check", action="store_true", help="fail if the file is out of date; write nothing")
    arguments = parser.parse_args()
    include = arguments.include or find_nvidia_header_directory("cudnn")
    if include is None or not Path(include, "cudnn.h").is_file():
        parser.error(f"no cudnn.h in {include}; install a cuDNN wheel or pass --include")
    text = generate(Path(include))
    if not arguments.check:
        TARGET.write_text(text)
    elif TARGET.read_text() != text:
        sys.exit(f"{TARGET} differs from what the headers in {include} give")


if __name__ == "__main__":
    main()
