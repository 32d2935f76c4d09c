"""The generated declarations against what a C++ compiler makes of the installed headers."""

import ctypes
import json
import re
import subprocess
from enum import IntEnum
from pathlib import Path

import pytest
from cuda.pathfinder import find_nvidia_header_directory

from pycudnn._gpu import cublas
from pycudnn.cudnn import _abi
from pycudnn.cudnn._library import library

# All that cudnn.h needs of the CUDA toolkit, whose headers are not installed.
CUDA_HEADERS = {
    "cuda_runtime_api.h": "#include <stddef.h>\ntypedef struct S* cudaStream_t;\ntypedef struct G* cudaGraph_t;",
    "library_types.h": "#pragma once\nenum libraryPropertyType { MAJOR_VERSION };",
}
PROBE = r"""
#include <cstddef>
#include <cstdio>
#include <type_traits>
#include <cudnn.h>

template <class T> void show() {
    if constexpr (std::is_void_v<T>) printf("\"void\",");
    else printf("\"%s%zu\",", std::is_pointer_v<T> ? "pointer" : std::is_same_v<T, float> ? "float" : "int", sizeof(T));
}
template <class Result, class... Parameters> void show_all(Result (*)(Parameters...)) {
    show<Result>();
    (show<Parameters>(), ...);
}
#define FUNCTION(name) printf("\"%s\": [", #name), show_all((decltype(&name))nullptr), printf("null],");
#define NUMBER(value) printf("\"%s\": %ld,", #value, long(value));
"""
STRUCTS = [f"cudnnConvolution{name}AlgoPerf_t" for name in ("Fwd", "BwdData", "BwdFilter")]


def declared_numbers():
    enums = [each for each in vars(_abi).values() if isinstance(each, type) and IntEnum in each.__bases__]
    numbers = {}
    for enum in enums:
        c_type, prefix = enum.__doc__.removesuffix("*").split(": ")
        numbers |= {prefix + name: member.value for name, member in enum.__members__.items()}
        numbers[f"sizeof({c_type})"] = ctypes.sizeof(ctypes.c_int)
    for struct in STRUCTS:
        numbers[f"sizeof({struct})"] = ctypes.sizeof(_abi.AlgoPerf)
        for field, _ in _abi.AlgoPerf._fields_:
            numbers[f"offsetof({struct}, {field})"] = getattr(_abi.AlgoPerf, field).offset
            numbers[f"sizeof({struct}::{field})"] = getattr(_abi.AlgoPerf, field).size
    return numbers


def kind_of(ctype):
    if ctype is None:
        return "void"
    return {"P": "pointer", "z": "pointer", "f": "float"}.get(ctype._type_, "int") + str(ctypes.sizeof(ctype))


@pytest.fixture(scope="module")
def probed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("probe")
    for name, text in CUDA_HEADERS.items():
        (folder / name).write_text(text)
    lines = [f"FUNCTION({name})" for name in _abi.FUNCTIONS] + [f"NUMBER({name})" for name in declared_numbers()]
    source = PROBE + "int main() {\n" + "\n".join(lines) + "\n}"
    includes = [f"-I{folder}", f"-I{find_nvidia_header_directory('cudnn')}"]
    subprocess.run(
        ["g++", "-std=c++17", "-w", *includes, "-xc++", "-", "-o", folder / "probe"], input=source.encode(), check=True
    )
    return json.loads("{" + subprocess.check_output(folder / "probe", text=True).removesuffix(",") + "}")


def test_enums_and_structs_match_the_headers(probed):
    declared = declared_numbers()
    assert len(declared) > 150
    assert declared == {name: probed[name] for name in declared}


@pytest.mark.parametrize("name", _abi.FUNCTIONS)
def test_a_function_matches_the_headers_and_is_exported(probed, name):
    result, parameters = _abi.FUNCTIONS[name]
    assert [*map(kind_of, (result, *parameters.values())), None] == probed[name]
    assert callable(getattr(library(), name))


def test_the_constants_of_cublaslt_match_its_headers():
    folder = Path(find_nvidia_header_directory("cublas"))
    text = "".join((folder / name).read_text() for name in ("cublas_api.h", "cublasLt.h"))
    found = {name: int(re.search(rf"\b{name} = (\d+),", text)[1]) for name in cublas.Constant.__members__}
    assert found == cublas.Constant.__members__
