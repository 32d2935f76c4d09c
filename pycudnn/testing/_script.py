"""Writes the program that shows a failure again."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import fields
from typing import Any


def script(fn_import: str, case: Any, check_layout: bool, replayed: range = range(0), out: bool = False) -> str:
    """Returns the program. `replayed` are the positions in `stride_cases(out=out)` of the calls to make first."""
    residual = ", residual=True" * ("residual" in case.operands)
    suite = f"stride_cases({case.direction!r}, {case.backend!r}, out={out}, dtype={case.dtype!r}{residual})"
    replay = [
        "# What fn does depends on its earlier calls.",
        f"for earlier in {suite}[{replayed.start}:{replayed.stop}]:",
        "    earlier.run(fn)",
    ]
    return "\n".join(
        [
            "from pycudnn.testing import Case, Storage" + ", stride_cases" * bool(replayed),
            fn_import,
            *(replay if replayed else ()),
            *_assignment("first", case.after, ()),
            *_assignment("case", case, ["after=first"] if case.after else ()),
            f"outcome = case.run(fn{', check_layout=True' * check_layout})",
            "print(outcome.status, outcome.detail)",
        ]
    )


def _assignment(variable: str, case: Any, more: Sequence[str]) -> list[str]:
    if case is None:
        return []
    arguments = [f"{field.name}={getattr(case, field.name)!r}" for field in fields(case) if field.name != "after"]
    return [f"{variable} = Case(", *(f"    {argument}," for argument in (*arguments, *more)), ")"]


def import_line(fn: Callable[..., Any]) -> str:
    """Returns a line that imports fn. It searches the modules, since a partial or a lambda does not know its name."""
    for module in (getattr(fn, "__module__", None) or "", *sorted(sys.modules, key=len)):
        if not module.startswith("__") and all(map(str.isidentifier, module.split("."))):
            for name, value in _namespace(sys.modules.get(module)).items():
                if value is fn:
                    return f"from {module} import {name} as fn"
    return "# No module exports the function under test. Define it here as fn."


def _namespace(module: object) -> dict[str, Any]:
    """Returns the object's attributes without `vars`, which would make a lazy module load."""
    try:
        return dict(object.__getattribute__(module, "__dict__"))
    except AttributeError:
        return {}
