"""`pycudnn check-strides` runs the stride-mutation suite on any convolution function."""

import json
import pkgutil
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from pycudnn import testing
from pycudnn._workloads import parse
from pycudnn.errors import ArgumentError

EXAMPLE = "pycudnn check-strides torch.nn.functional:conv2d --backend torch"
_REPORT_FORMAT = 1


def check_strides(
    function: Annotated[str, Argument(help="module:function; the working directory is searched too.")],
    direction: Annotated[str, Option(help="forward, backward_data or backward_filter.")] = "forward",
    backend: Annotated[str, Option(help="numpy, torch or cupy.")] = "numpy",
    dtype: Annotated[str, Option(help="Of the operands. Only torch has bfloat16.")] = "float32",
    check_layout: Annotated[bool, Option("--check-layout", help="Require pycudnn's result layouts.")] = False,
    residual: Annotated[bool, Option("--residual", help="Also pass a residual=, to be added to y.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print every case as JSON.")] = False,
) -> None:
    """Call a convolution on the same values in many kinds of storage. Exits with 1 if it fails."""
    sys.path.append(str(Path.cwd()))
    try:
        fn = pkgutil.resolve_name(function)
    except (ImportError, AttributeError, ValueError) as error:
        raise ArgumentError(f"{function!r} does not name a module:function: {error}") from None
    report = testing.check_strides(
        fn, direction=direction, backend=backend, check_layout=check_layout, dtype=parse.dtype(dtype), residual=residual
    )
    cases = [
        {"name": each.case.name, "status": each.status, "detail": each.detail, "script": each.script}
        for each in report.cases
    ]
    print(json.dumps({"format": _REPORT_FORMAT, "ok": report.ok, "cases": cases}, indent=1) if as_json else report)
    raise Exit(0 if report.ok else 1)
