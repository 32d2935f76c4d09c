"""The generated declarations against what a C++ compiler makes of the installed headers.

Those may be of another version. What both have must agree, and ours must have all that older headers do.
"""

import ctypes
import json
import re
import subprocess
from pathlib import Path

import pytest
from cuda.pathfinder import find_nvidia_header_directory

from pycudnn import cudnn
from pycudnn._gpu import cublas
from pycudnn.cudnn import _abi, raw
from pycudnn.cudnn._library import library
from pycudnn.cudnn._types import ctype

# All that cudnn.h needs of the CUDA toolkit, whose headers are not installed.
CUDA_HEADERS = {
    "cuda_runtime_api.h": "#include <stddef.h>\ntypedef struct S* cudaStream_t;\ntypedef struct G* cudaGraph_t;",
    "library_types.h": "#pragma once\nenum libraryPropertyType { MAJOR_VERSION, MINOR_VERSION, PATCH_LEVEL };",
}
PROBE = r"""
#include <cstddef>
#include <cstdio>
#include <type_traits>
#include <cudnn.h>

template <class T> void kind() {
    if constexpr (std::is_void_v<T>) printf("void");
    else if constexpr (std::is_array_v<T>) printf("%zu of ", std::extent_v<T>), kind<std::remove_extent_t<T>>();
    else if constexpr (std::is_pointer_v<T>) printf("pointer");
    else if constexpr (std::is_class_v<T>) printf("struct%zu", sizeof(T));
    else printf("%s%zu", std::is_floating_point_v<T> ? "float" : std::is_unsigned_v<T> ? "uint" : "int", sizeof(T));
}
template <class T> void show() { printf("\""), kind<T>(), printf("\","); }
template <class Result, class... Parameters> void show_all(Result (*)(Parameters...)) {
    show<Result>();
    (show<Parameters>(), ...);
}
template <class Result, class... Parameters> Result (*called(Result (*)(Parameters...)))(Parameters...);
#define FUNCTION(name) printf("\"%s\": [", #name), show_all((decltype(called(name)))nullptr), printf("null],");
#define KIND(type) printf("\"%s\": ", #type), show<type>();
#define NUMBER(value) printf("\"%s\": %.17g,", #value, double(value));
"""


def kind_of(ctype):
    if ctype is None:
        return "void"
    if issubclass(ctype, ctypes.Array):
        return f"{ctype._length_} of {kind_of(ctype._type_)}"
    if issubclass(ctype, ctypes.c_void_p | ctypes.c_char_p | ctypes._Pointer):
        return "pointer"
    code = getattr(ctype, "_type_", "struct")
    kind = {"struct": "struct", "f": "float", "d": "float"}.get(code, "uint" if code.isupper() else "int")
    return f"{kind}{ctypes.sizeof(ctype)}"


def signature_of(restype, argtypes):
    return [*map(kind_of, (restype, *argtypes)), None]


def declarations(names):
    """Yields the macro that probes a declaration, its C expression and what it should give."""
    for name in names:
        found = getattr(raw, name)
        if name in _abi.FUNCTIONS:
            bound = getattr(library(), name)
            yield "FUNCTION", name, signature_of(bound.restype, bound.argtypes)
        elif name in _abi.CALLBACKS:
            yield "FUNCTION", f"{name}()", signature_of(found._restype_, found._argtypes_)
        elif name in _abi.ENUMS:
            yield "KIND", name, kind_of(ctype(name))
        elif isinstance(found, type):
            yield "KIND", name, kind_of(found)
            for field, field_type in getattr(found, "_fields_", ()):
                yield "NUMBER", f"offsetof({name}, {field})", getattr(found, field).offset
                yield "KIND", f"decltype({name}::{field})", kind_of(field_type)
        # The number of members of an enum grows from one version to the next.
        elif cudnn.version() == _abi.VERSION or not re.search("_COUNTS?$", name):
            yield "NUMBER", name, found


@pytest.fixture(scope="module")
def compiler(tmp_path_factory):
    folder = tmp_path_factory.mktemp("headers")
    for name, text in CUDA_HEADERS.items():
        (folder / name).write_text(text)
    command = ["g++", "-std=c++17", "-w", f"-I{folder}", f"-I{find_nvidia_header_directory('cudnn')}", "-xc++", "-"]
    return lambda source, *flags: subprocess.check_output([*command, *flags], input=source, text=True)


@pytest.fixture(scope="module")
def names_in_headers(compiler):
    """Those of functions, types and enum members, and then the macros'."""
    code, macros = (compiler("#include <cudnn.h>", "-E", flag) for flag in ("-P", "-dM"))
    return {*re.findall(r"\b(?:cudnn\w+(?=\()|cudnn\w+_t\b|CUDNN_\w+)", code)}, {*re.findall(r"CUDNN_\w+", macros)}


def test_raw_has_everything_in_the_headers(names_in_headers):
    if cudnn.version() > _abi.VERSION:
        pytest.skip("cuDNN is newer than the declarations; run python -m tools.data.generate_bindings")
    # The headers never define this struct.
    assert names_in_headers[0] - {*dir(raw)} == {"cudnnRuntimeTag_t"}


def test_every_declaration_matches_the_headers_and_every_function_is_exported(compiler, names_in_headers, tmp_path):
    probes = list(declarations({*dir(raw)} & set.union(*names_in_headers)))
    assert len(probes) > 1000
    lines = "\n".join(f"{macro}({expression})" for macro, expression, _ in probes)
    compiler(f"{PROBE}int main() {{\n{lines}\n}}", "-o", tmp_path / "probe")
    probed = json.loads("{" + subprocess.check_output(tmp_path / "probe", text=True).removesuffix(",") + "}")
    assert {expression: declared for _, expression, declared in probes} == probed


def test_the_constants_of_cublaslt_match_its_headers():
    folder = Path(find_nvidia_header_directory("cublas"))
    text = "".join((folder / name).read_text() for name in ("cublas_api.h", "cublasLt.h"))
    found = {name: int(re.search(rf"\b{name} = (\d+),", text)[1]) for name in cublas.Constant.__members__}
    assert found == cublas.Constant.__members__
