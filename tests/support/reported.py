"""Parameters from public bug reports against other libraries. `inferred` marks cases with guessed fields."""

import json
from dataclasses import replace
from pathlib import Path

import pycudnn
from pycudnn.problem import PASSES

CASES = {case["id"]: case for case in json.loads(Path(__file__).with_name("reported_cases.json").read_text())}
REFUSED = {"pytorch#31425": "only the batch may be empty", "Paddle#71180": "leaves the transposed output with sizes"}
_GEOMETRY = ("stride", "padding", "dilation", "groups", "transposed", "output_padding")


def problems(name):
    case = CASES[name]
    same = {key: case[key] for key in ("dtype", "w_layout", *_GEOMETRY)}
    problem = pycudnn.Problem(case["x"], case["w"], layout=case["x_layout"], **same)
    return [replace(problem, direction=each) for each in (PASSES if case["pass"] == "all" else [case["pass"]])]


def expanded_operands(name):
    """A view is noted as in "dy expanded stride 0"."""
    return CASES[name].get("view", "").split()[:1]


def call_refused_case(name, ones, **keywords):
    """No `Problem` can stand for these. `ones` makes an array from a shape."""
    case = CASES[name]
    keywords |= {key: case[key] for key in ("stride", "padding", "dilation", "groups")}
    (pycudnn.conv_transpose if case["transposed"] else pycudnn.conv)(ones(case["x"]), ones(case["w"]), **keywords)
