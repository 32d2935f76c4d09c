"""This module reads the ConvolutionParams text and the script that PyTorch prints with a cuDNN error."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from pycudnn._core.operands import MAX_ALIGNMENT
from pycudnn._core.strides import Shape, packed_strides
from pycudnn._workloads import parse, source
from pycudnn._workloads.fields import layouts, problem_from_fields
from pycudnn._workloads.tally import Tally
from pycudnn._workloads.tensors import Tensor, problem_of
from pycudnn.errors import ArgumentError
from pycudnn.problem import PASSES, Problem

_TITLE = re.compile(r"ConvolutionParams\s{0,200}(?:\n|\\n|memory_format|data_type)")
_OTHER_SIGNATURES = ("TensorDescriptor 0x", "You can try to repro this exception")
# Each is found anywhere in a line, since lines get prefixes, are joined, and are quoted in other messages.
_TOKEN = re.compile(
    r"\b(?:(?P<script>You can try to repro this exception)"
    r"|data = torch\.randn\((?P<data>.{1,200}?requires_grad=True\)(?:\.to\(memory_format=torch\.channels_last)?)"
    r"|net = torch\.nn\.Conv[123]d\((?P<net>[^()]{1,200})\)"
    r"|(?P<start>ConvolutionParams)(?=\s|$)"
    r"|(?P<tensor>input|output|weight): (?:Tensor|Filter)Descriptor"
    r"|(?P<pointer>input|output|weight): (?:0x|(?=0000))(?P<address>[0-9a-fA-F]{8,16})\s"
    r"|(?P<direction>Forward|Backward data|Backward filter) algorithm:|(?P<gradient>grad_input|grad_weight): 0"
    r"|(?P<key>padding|stride|dilation|groups|type|tensor_format|nbDims|dimA|strideA) = "
    r"(?P<value>\[[-0-9, ]{1,100}\]|(?:-?[0-9]{1,19},? *){1,8}|CUDNN_\w{1,40}|\(unknown data-type [0-9]{1,3}\)))"
)
_RANK = re.compile(r"\[(?:rank|default)[0-9]{1,6}\]")
_DIRECTIONS = {
    "Forward": "forward",
    "Backward data": "backward_data",
    "grad_input": "backward_data",
    "Backward filter": "backward_filter",
    "grad_weight": "backward_filter",
}
_GEOMETRY = ("padding", "stride", "dilation")
_OLD_BFLOAT16 = "(unknown data-type 9)"
_MOST_RANKS = 1024


@dataclass
class _Error:
    line: int
    section: str  # "script", "ConvolutionParams", or the tensor that is being described.
    values: dict[tuple[str, str], str] = field(default_factory=dict)
    is_garbled: bool = False

    def set(self, section: str, key: str, value: str) -> None:
        self.is_garbled |= self.values.setdefault((section, key), value) != value

    def get(self, section: str, key: str) -> str:
        if (section, key) not in self.values:
            raise ArgumentError(f"the text lacks the {key} of {section}")
        return self.values[section, key]


def occurs_in(text: str) -> bool:
    # `in` passes over gigabytes of other output several times faster than `re` does.
    return any(signature in text for signature in _OTHER_SIGNATURES) or (
        "ConvolutionParams" in text and bool(_TITLE.search(text))
    )


def read(text: Iterable[source.Block], tally: Tally) -> None:
    errors: dict[str, _Error] = {}  # The ranks of a job fail together, and their lines alternate.
    try:
        for block in text:
            if errors or occurs_in(block.text):
                for number, line in source.lines([block]):
                    _read_line(number, source.uncoloured(line), errors, tally)
    except source.CutOffError as cut:
        tally.warn(cut.line, f"{cut}; the errors before that are counted", important=True)
    for error in errors.values():
        _add(error, tally)


def _read_line(number: int, line: str, errors: dict[str, _Error], tally: Tally) -> None:
    rank = found[0] if (found := _RANK.search(line)) else ""
    for token in _TOKEN.finditer(line.replace("\\n", "\n").replace("\N{NO-BREAK SPACE}", " ")):
        if rank not in errors and "" in errors and not (token["script"] or token["start"]):
            errors[rank] = errors.pop("")  # A selection with the mouse begins after the prefix.
        error = errors.get(rank)
        if token["start"] and error and error.section == "script":
            error.section = "ConvolutionParams"
        elif token["script"] or token["start"] or (token["tensor"] and not error):
            if error or len(errors) == _MOST_RANKS:
                _add(errors.pop(rank if error else next(iter(errors))), tally)
            errors[rank] = _Error(number, "script" if token["script"] else token["tensor"] or "ConvolutionParams")
        elif error:
            _take(token, error)
            if token["direction"]:
                _add(errors.pop(rank), tally)


def _take(token: re.Match[str], error: _Error) -> None:
    if token["tensor"]:
        error.section = token["tensor"]
    elif token["pointer"]:
        error.set(token["pointer"], "address", token["address"])
    elif name := token["direction"] or token["gradient"]:
        error.set("call", "direction", _DIRECTIONS[name])
    elif token["key"]:
        if (token["key"] in (*_GEOMETRY, "groups")) == (error.section == "ConvolutionParams"):
            error.set(error.section, token["key"], token["value"].strip(", "))
    elif error.section == "script":
        error.set("script", "data" if token["data"] else "net", token["data"] or token["net"])


def _add(error: _Error, tally: Tally) -> None:
    if error.section == "ConvolutionParams" and not error.values:
        return  # The word alone, as in a stack trace or a sentence.
    try:
        if error.is_garbled:
            raise ArgumentError("its lines are mixed with those of another")
        problem, warnings = _described(error)
    except ArgumentError as fault:
        tally.warn(error.line, f"an error is not counted: {fault}")
        return
    if not (direction := error.values.get(("call", "direction"))):
        warnings += ("the text does not say which pass failed, so all three are listed",)
    for each in [direction] if direction else PASSES:
        tally.add(replace(problem, direction=each))
    for warning in warnings:
        tally.warn(error.line, warning)


def _described(error: _Error) -> tuple[Problem, tuple[str, ...]]:
    try:
        x, w, y = (_tensor(error, name) for name in ("input", "weight", "output"))
    except ArgumentError:
        if ("script", "net") in error.values:  # People often paste no more than the beginning.
            return _from_script(error.get("script", "data"), error.get("script", "net")), ()
        raise
    # The lists have three entries, whatever the number of axes.
    geometry = {key: parse.shape(key, error.get("ConvolutionParams", key))[: len(x.shape) - 2] for key in _GEOMETRY}
    groups = parse.integer("groups", error.get("ConvolutionParams", "groups"))
    return problem_of(x, w, y, "forward", groups=groups, **geometry)


def _tensor(error: _Error, name: str) -> Tensor:
    shape = parse.shape("dimA", error.get(name, "dimA"))
    if len(shape) != parse.integer("nbDims", error.get(name, "nbDims")):
        raise ArgumentError(f"the dimA of {name} is cut off")
    if name == "weight":
        strides = packed_strides(shape, error.get(name, "tensor_format") == "CUDNN_TENSOR_NHWC")
    else:
        strides = parse.shape("strideA", error.get(name, "strideA"))
    printed = error.get(name, "type")
    dtype = "bfloat16" if printed == _OLD_BFLOAT16 else parse.dtype(printed.removeprefix("CUDNN_DATA_"))
    address = int(error.values.get((name, "address"), "0"), 16) | MAX_ALIGNMENT
    return Tensor(shape, strides, dtype, alignment=address & -address)


def _from_script(data: str, net: str) -> Problem:
    tensor = re.match(r"(\[[^\]]*\]), dtype=torch\.(\w+)", data)
    layer = re.fullmatch(r"([0-9]{1,19}), ([0-9]{1,19}), (.*), groups=([1-9][0-9]{0,18})", net)
    lists = dict(re.findall(r"(\w+)=(\[[^\]]*\])", net))
    if not tensor or not layer or lists.keys() != {"kernel_size", *_GEOMETRY}:
        raise ArgumentError("its script is not as PyTorch prints it")
    if tensor[2] == "unsupported":
        raise ArgumentError("its script does not name the dtype; paste the descriptors below it too")
    x_shape, groups, is_last = parse.shape("data", tensor[1]), int(layer[4]), "channels_last" in data
    per_axis: dict[str, Shape] = {key: parse.shape(key, text)[: len(x_shape) - 2] for key, text in lists.items()}
    w_shape = (int(layer[2]), int(layer[1]) // groups, *per_axis.pop("kernel_size"))
    values = {"x_shape": x_shape, "w_shape": w_shape, "dtype": parse.dtype(tensor[2]), "groups": groups}
    return problem_from_fields(values | per_axis | layouts(is_last, is_last))
