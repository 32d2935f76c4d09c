"""This module says what each column of a table means, and refuses an unknown one that could change the problem."""

import difflib
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

from pycudnn._core.dtypes import FLOATS
from pycudnn._workloads import parse, table_axes
from pycudnn.errors import ArgumentError
from pycudnn.problem import DIRECTIONS, LAYOUTS

PARSERS: dict[str, Callable[[str, str], Any]] = {
    "input": parse.shape,
    "weight": parse.shape,
    **dict.fromkeys(("stride", "dilation", "output_padding"), parse.per_axis),
    **dict.fromkeys(("count", "groups", "alignment"), parse.integer),
    **dict.fromkeys(("transposed", "bias", "accumulate", "scaled"), parse.flag),
    **dict.fromkeys(("dtype", "dw_dtype", "db_dtype"), lambda _, text: parse.dtype(text)),
    **dict.fromkeys(("layout", "w_layout", "y_layout"), lambda _, text: parse.layout(text)),
}
LABELS = ("model", "layer", "name", "label")
_FIELDS = (*PARSERS, "padding", "direction")
KNOWN = {*_FIELDS, *LABELS, *table_axes.COLUMNS}

_SYNONYMS = parse.meanings(
    {
        "input": "x_shape input_shape",
        "weight": "w_shape weight_shape weights filter",
        "stride": "strides",
        "padding": "pad pads",
        "dilation": "dilations",
        "groups": "group group_count",
        "transposed": "transpose",
        "count": "calls",
        "dtype": "data_type",
        "layout": "memory_format",
        "direction": "pass",
    }
)
# These names are taken only if no column has the standard one.
_ALIASES = {
    "layout": re.compile(r"(x|in|input|src|data|tensor)_?(layout|format)"),
    "w_layout": re.compile(r"(w|wei|weights?|fil|filter|kernel)_?(layout|format)"),
    "y_layout": re.compile(r"(y|out|output|dst)_?(layout|format)"),
    "groups": re.compile(r"(n|num)_?groups?|group_?count"),
}
# Such a column holds the pass in one table, and the layout, the dtype or a mere label in another.
_GENERIC = re.compile(r"((op|conv|layer)_?)?(op|operation|operator|mode|type|kind|dir|phase|prop|format|precision)")
# A cell that matches looks like a value of the field.
_RESEMBLES = {
    "direction": re.compile(r"(?<![a-z])(fwd|bwd|forward|backward|[dwb]?grad|[fb]prop)(?![a-z])|^[fbw]$"),
    "layout": re.compile(r"n[cdhw]{3}|chwn|hwio"),
    "dtype": re.compile(r"(?<![a-z])(u?int[48]|(tf|b?fp?)(8|16|32))"),
    "transposed": re.compile(r"transpos|deconv"),
}
_TRANSPOSED = re.compile(r"trans|transposed?|transposed?_?conv\w*|conv(olution)?_?transposed?(_?[123]d)?|deconv\w*")
_RESULT = re.compile(
    r"(?<![a-z])([num]s|[num]?sec(ond)?s?|time|duration|latency|[kmgt]?(fl)?ops|[gt]bps|speedup|bytes|error)(?![a-z])"
)
_GEOMETRY = {"pad": "padding", "strid": "stride", "dilat": "dilation"}
_STEMS = _GEOMETRY | {"group": "groups", "layout": "layout", "transpos": "transposed", "dtype": "dtype"}
_STEMS |= dict.fromkeys(("direction", "forw$"), "direction")
# Programs disagree on what these mean, but a value of 1 changes nothing under any reading.
_TENSOR_STRIDE = re.compile(r"(in|input|out|output|filter|kernel)_(stride|dilation)(_[dhw])?")


def standard_names(words: list[str]) -> list[str]:
    """Returns the header's words, with each that is understood replaced by its column's standard name."""
    columns = [_SYNONYMS.get(word, word) for word in words]
    for name, alias in _ALIASES.items():
        if name not in columns:
            columns = [name if alias.fullmatch(column) else column for column in columns]
    # "T (ms)" is no filter depth.
    pairs = zip(columns, table_axes.renamed(columns), strict=True)
    return [column if _RESULT.search(column) else name for column, name in pairs]


class OtherColumns:
    """Judges the columns that have no standard name, first by their names and then by their cells."""

    def __init__(self, columns: list[str], constants: Collection[str]) -> None:
        self._given = {*columns, *constants}
        self._names = [name for name in columns if name and name not in KNOWN]
        # By column, its first cell and the field that this gave.
        self._first: dict[str, tuple[str, str | None]] = {}
        self._used: set[str] = set()
        self._suspects = {name for name in self._names if not _RESULT.search(name)}
        for name in self._names:
            if name in self._suspects and not (_TENSOR_STRIDE.fullmatch(name) or _GENERIC.fullmatch(name)):
                self._check_name(name)

    def ignored(self) -> list[str]:
        return [name for name in self._names if name not in self._used]

    def cells(self, row: Mapping[str, str]) -> dict[str, str]:
        """Returns the cells that these columns add to a row, under their standard names."""
        added: dict[str, str] = {}
        for name, cell in row.items():
            if name in self._suspects and (field := self._field(name, cell)):
                if field in added:
                    raise ArgumentError(f"more than one column gives the {field}; remove {name!r} or another")
                added[field] = "1" if field == "transposed" else cell
                self._used.add(name)
        return added

    def _check_name(self, name: str) -> None:
        absent = [field for field in _FIELDS if field not in (*self._given, "input", "weight", "y_layout")]
        if near := difflib.get_close_matches(name, absent, 1, cutoff=0.8):
            raise ArgumentError(f"column {name!r} is unknown; rename it, to {near[0]!r} if that is meant")
        is_by_axis = not {"input", "weight"} <= self._given
        for stem, field in _STEMS.items():
            is_open = field not in self._given and re.search(f"(?<![a-z]){stem}", name)
            if is_open or (is_by_axis and stem in _GEOMETRY and stem in name):
                example = "padding, pad_h, stride_w or dilation_d" if stem in _GEOMETRY else field
                raise ArgumentError(f"column {name!r} is unknown; remove it, or name it as in {example}")

    def _field(self, name: str, cell: str) -> str | None:
        """Returns the field that a cell gives, or None if it changes nothing."""
        if _TENSOR_STRIDE.fullmatch(name):
            if not re.fullmatch(r"1(\.00?)?([x, ]+1)*", cell.strip("()[]")):
                raise ArgumentError(f"column {name!r} is unknown and is not 1; rename it, as in stride_w or dilation_w")
            self._used.add(name)
            return None
        field = _field_of(cell)
        if field in self._given:
            return None
        if not _GENERIC.fullmatch(name):
            if field and field != "transposed" and cell.lower() != "all":
                raise ArgumentError(f"column {name!r} is unknown and holds {cell!r}; remove it, or name it {field}")
            return None
        # A column of layer types names the transposed ones among others.
        if field == "transposed":
            return field
        first, first_field = self._first.setdefault(name, (cell, field))
        if field != first_field:
            raise ArgumentError(f"column {name!r} holds both {first!r} and {cell!r}, so its meaning is unknown")
        patterns = (pattern for each, pattern in _RESEMBLES.items() if each not in self._given)
        if not field and any(pattern.search(cell.lower()) for pattern in patterns):
            raise ArgumentError(f"column {name!r} holds {cell!r}, which is not understood; correct or remove it")
        return field


def _field_of(cell: str) -> str | None:
    """Returns the field of which the text is a value, if there is one."""
    if parse.directions(cell)[0] in DIRECTIONS:
        return "direction"
    if parse.layout(cell) in LAYOUTS:
        return "layout"
    if parse.dtype(cell) in FLOATS:
        return "dtype"
    return "transposed" if _TRANSPOSED.fullmatch(parse.word(cell)) else None
