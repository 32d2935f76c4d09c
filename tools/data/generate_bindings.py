"""Writes pycudnn/cudnn/_abi.py, the declarations of everything in cudnn.h.

    python -m tools.data.generate_bindings [--include DIR] [--check]

The C preprocessor and pycparser do the reading. The builds for CUDA 12 and 13 have the same headers.
"""

import argparse
import operator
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

TARGET = Path(__file__).resolve().parents[2] / "pycudnn" / "cudnn" / "_abi.py"

# What cudnn.h needs of the headers that it includes.
FOREIGN_HEADERS = {
    "cuda_runtime_api.h": """#include <stddef.h>
        typedef struct CUstream_st *cudaStream_t;
        typedef struct CUgraph_st *cudaGraph_t;""",
    "stddef.h": "typedef unsigned long size_t;",
    "library_types.h": "typedef enum { MAJOR_VERSION, MINOR_VERSION, PATCH_LEVEL } libraryPropertyType;",
    "stdint.h": "typedef int int32_t; typedef long int64_t; typedef unsigned uint32_t;",
}
# A macro with a value and no parameters.
MACRO = re.compile(r"#define (CUDNN_\w+) (\S.*)")
# These describe the headers, and not the library that gets loaded.
VERSION_MACRO = re.compile(r"CUDNN_(\w+_)?(MAJOR|MINOR|PATCH|PATCHLEVEL|VERSION)(_NUMBER)?|CUDNN_HAS_\w+")
OPERATORS: dict[str, Any] = {"-": operator.neg, "<<": operator.lshift}

DOCSTRING = '"""cuDNN\'s C interface as data. tools/data/generate_bindings.py writes this file."""'


def preprocessed(include: Path, *flags: str) -> str:
    with tempfile.TemporaryDirectory() as stubs:
        for name, text in FOREIGN_HEADERS.items():
            Path(stubs, name).write_text(f"#pragma once\n{text}")
        command = ["cc", "-E", "-P", "-nostdinc", *flags, "-I", stubs, str(include / "cudnn.h")]
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def spelled(node: Any) -> str:
    """Returns a type as C writes it, without `const`. An array of no size is a pointer."""
    match node:
        case c_ast.ArrayDecl(dim=c_ast.Constant(value=size)):
            return f"{spelled(node.type)}[{size}]"
        case c_ast.PtrDecl() | c_ast.ArrayDecl():
            return f"{spelled(node.type)}*"
    return " ".join(node.type.names)


def members(declarations: list[Any]) -> dict[str, str]:
    return {each.name: spelled(each.type) for each in declarations if each.name}


def signature(function: Any) -> tuple[str, dict[str, str]]:
    return spelled(function.type), members(function.args.params)


class Header:
    """The declarations of cudnn.h, in tables that have their C names as keys."""

    def __init__(self, include: Path) -> None:
        macros = dict(MACRO.findall(preprocessed(include, "-dM")))
        self.version = tuple(int(macros[f"CUDNN_{part}"]) for part in ("MAJOR", "MINOR", "PATCHLEVEL"))
        # As initialised variables, they are parsed with the rest.
        constants = [f"int {name} = {macros[name]};" for name in sorted(macros) if not VERSION_MACRO.fullmatch(name)]
        names = ("CONSTANTS", "ENUMS", "OPAQUE", "STRUCTS", "CALLBACKS", "FUNCTIONS")
        self.tables: dict[str, dict[str, Any]] = {name: {} for name in names}
        self._enumerators: dict[str, Any] = {}
        for node in pycparser.CParser().parse("\n".join([preprocessed(include), *constants])).ext:
            if entry := self._entry(node):
                self.tables[entry[0]][node.name] = entry[1]

    def _entry(self, node: Any) -> tuple[str, Any] | None:
        match node:
            case c_ast.Decl(type=c_ast.FuncDecl() as function):
                return "FUNCTIONS", signature(function)
            case c_ast.Decl(init=c_ast.Node() as expression):
                return "CONSTANTS", self._value(expression)
            case c_ast.Typedef(type=c_ast.PtrDecl(type=c_ast.FuncDecl() as function)):
                return "CALLBACKS", signature(function)
            case c_ast.Typedef(type=c_ast.PtrDecl()):
                return "OPAQUE", "void*"
            case c_ast.Typedef(type=c_ast.TypeDecl(type=c_ast.Enum(values=values))):
                return "ENUMS", dict(self._numbered(values.enumerators))
            case c_ast.Typedef(type=c_ast.TypeDecl(type=c_ast.Struct(decls=None))):
                return "OPAQUE", "void"
            case c_ast.Typedef(type=c_ast.TypeDecl(type=c_ast.Struct(decls=declarations))):
                return "STRUCTS", members(declarations)
        return None

    def _numbered(self, enumerators: list[Any]) -> Iterator[tuple[str, int]]:
        value = -1
        for each in enumerators:
            self._enumerators[each.name] = value = value + 1 if each.value is None else self._value(each.value)
            yield each.name, value

    def _value(self, node: Any) -> Any:
        match node:
            case c_ast.ID():
                return self._enumerators[node.name]
            case c_ast.Constant():
                return float(node.value) if node.type == "double" else int(node.value.rstrip("U"), 0)
        return OPERATORS[node.op](*map(self._value, node))

    def lines(self) -> Iterator[str]:
        yield f"{DOCSTRING}\n\nfrom typing import Any\n\nVERSION = {self.version}"
        for title, table in self.tables.items():
            yield f"\n{title}: dict[str, Any] = {{"
            for name, entry in table.items():
                yield f"    {name!r}: {literal(entry)},".replace("'", '"')
            yield "}  # fmt: skip"


def literal(entry: Any) -> str:
    """Returns Python source with a line for each member or parameter."""
    if isinstance(entry, tuple):
        return f"({', '.join(map(literal, entry))})"
    if isinstance(entry, dict) and entry:
        return "{\n" + "".join(f"        {name!r}: {value!r},\n" for name, value in entry.items()) + "    }"
    return repr(entry)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--include", type=Path, help="the folder of cudnn.h (default: the installed wheel's)")
    parser.add_argument("--check", action="store_true", help="fail if the file is out of date; write nothing")
    arguments = parser.parse_args()
    include = arguments.include or find_nvidia_header_directory("cudnn")
    if include is None or not Path(include, "cudnn.h").is_file():
        parser.error(f"no cudnn.h in {include}; install a cuDNN wheel or pass --include")
    header = Header(Path(include))
    text = "\n".join([*header.lines(), ""])
    if not arguments.check:
        TARGET.write_text(text)
    elif f"VERSION = {header.version}" not in TARGET.read_text():
        print(f"{TARGET} was not checked: it comes from another cuDNN than {header.version}", file=sys.stderr)
    elif TARGET.read_text() != text:
        sys.exit(f"{TARGET} differs from what the headers in {include} give")


if __name__ == "__main__":
    main()
