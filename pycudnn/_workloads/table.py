"""A table with one layer to a row, as a spreadsheet or an editor saves it."""

import csv
import difflib
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple

from pycudnn import _checks
from pycudnn._workloads import source, spelling
from pycudnn._workloads.fields import problem_from_fields
from pycudnn._workloads.workload import Tally, at_line
from pycudnn.errors import ArgumentError
from pycudnn.problem import PASSES

HEADER_WITHIN_LINES = 100
_DELIMITERS = ",;\t|"
_LONGEST_HEADER = 10_000
_SHAPE = re.compile(r"[0-9]x[0-9]{1,20}x[0-9]|[(\[][0-9]{1,20}, ?[0-9]{1,20},")

_CELL_READERS: dict[str, Callable[[str, str], Any]] = {
    "input": spelling.shape,
    "weight": spelling.shape,
    **dict.fromkeys(("stride", "dilation", "output_padding"), spelling.per_axis),
    **dict.fromkeys(("count", "groups", "alignment"), spelling.integer),
    **dict.fromkeys(("transposed", "bias", "accumulate", "scaled"), spelling.flag),
    **dict.fromkeys(("dtype", "dw_dtype", "db_dtype"), lambda _, text: spelling.dtype(text)),
    **dict.fromkeys(("layout", "w_layout"), lambda _, text: spelling.layout(text)),
}
_LABELS = ("model", "layer", "name", "label")
_COLUMNS = (*_CELL_READERS, "padding", "direction", *_LABELS)
_SYNONYMS = {
    "x_shape": "input",
    "input_shape": "input",
    "w_shape": "weight",
    "weight_shape": "weight",
    "weights": "weight",
    "filter": "weight",
    "strides": "stride",
    "pad": "padding",
    "pads": "padding",
    "dilations": "dilation",
    "group": "groups",
    "group_count": "groups",
    "transpose": "transposed",
    "calls": "count",
    "data_type": "dtype",
    "memory_format": "layout",
    "pass": "direction",
}


class Header(NamedTuple):
    line: int
    delimiter: str
    columns: list[str]


def find_header(head: str) -> Header | None:
    """The first line that names the two shapes. Titles may stand above it."""
    for number, line in islice(source.lines([source.Block(1, head)]), HEADER_WITHIN_LINES):
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([line[:_LONGEST_HEADER]], delimiter=delimiter, skipinitialspace=True))
            if {"input", "weight"} <= set(columns := _column_names(cells)):
                return Header(number, delimiter, columns)
    return None


def _column_names(cells: list[str]) -> list[str]:
    words = (spelling.word(cell.lstrip("#\N{BYTE ORDER MARK}")) for cell in cells)
    return [_SYNONYMS.get(word, word) for word in words]


def read(text: Iterable[source.Block], header: Header, constants: dict[str, str], tally: Tally) -> None:
    """`constants` are the cells of columns that the table lacks."""
    with at_line(header.line):
        _check_columns(header, tally)
        if both := constants.keys() & header.columns:
            raise ArgumentError(f"the table has its own {min(both)} column, so no other {min(both)} can be given")
    if "dtype" not in (*header.columns, *constants):
        constants = constants | {"dtype": "float32"}
        tally.note(header.line, "there is no dtype column, so float32 is assumed", vital=True)
    for line, cells in _rows(text, header, tally):
        if _is_remark(cells, header):
            tally.note(line, "a row without shapes is not counted")
            continue
        with at_line(line):
            _add_row(_named_cells(cells, header) | constants, tally)


def _check_columns(header: Header, tally: Tally) -> None:
    absent = [name for name in _COLUMNS if name not in header.columns and name not in _LABELS]
    for name in filter(None, header.columns):
        if name in _COLUMNS:
            if header.columns.count(name) > 1:
                raise ArgumentError(f"more than one column gives the {name}")
        elif near := difflib.get_close_matches(name, absent, 1, cutoff=0.8):
            raise ArgumentError(f"column {name!r} is unknown; rename it, to {near[0]!r} if that is meant")
        else:
            tally.note(header.line, f"column {name!r} is unknown and was ignored")


def _rows(text: Iterable[source.Block], header: Header, tally: Tally) -> Iterator[tuple[int, list[str]]]:
    def below_header() -> Iterator[str]:
        for number, line in source.lines(text):
            is_data = number > header.line and not line.lstrip().startswith(("#", "```"))
            if not is_data and _SHAPE.search(line):
                where = "above the header" if number < header.line else "that is commented out"
                tally.note(number, f"a row {where} is not counted")
            # A title may hold an odd quote, so csv must not see it. Its line must still be counted.
            yield line if is_data else "\n"

    reader = csv.reader(below_header(), delimiter=header.delimiter, skipinitialspace=True)
    line = 1
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any("\n" in cell and header.delimiter in cell for cell in row):
                raise ArgumentError(f"line {line}: a quote is left open, and swallows the rows below it")
            # Markdown has a rule under the header, and tables that were joined repeat it.
            if any(cell.strip("-:") for cell in cells) and _column_names(cells) != header.columns:
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise ArgumentError(f"line {line}: {error}") from None


def _is_remark(cells: list[str], header: Header) -> bool:
    """A total, a footer or a section's title."""
    shapes = (cell for name, cell in zip(header.columns, cells, strict=False) if name in ("input", "weight"))
    return not any(shapes) and not any(map(_SHAPE.search, cells))


def _named_cells(cells: list[str], header: Header) -> dict[str, str]:
    cells = _rejoined(cells, header.delimiter)
    named = max(index for index, name in enumerate(header.columns, 1) if name)
    if len(cells) < named or any(cells[len(header.columns) :]):
        raise ArgumentError(f"the row has {len(cells)} cells, but the header has {named}")
    return {name: cell for name, cell in zip(header.columns, cells, strict=False) if cell and name in _COLUMNS}


def _rejoined(cells: list[str], delimiter: str) -> list[str]:
    """Typed without quotes, (1, 2) falls apart at its comma."""
    groups: list[list[str]] = []
    depth = 0
    for cell in cells:
        if depth > 0:
            groups[-1].append(cell)
        else:
            groups.append([cell])
        depth = max(0, depth + sum(map(cell.count, "([")) - sum(map(cell.count, ")]")))
    return cells if depth or delimiter != "," else [",".join(group) for group in groups]


def _add_row(row: dict[str, str], tally: Tally) -> None:
    values = {name: _CELL_READERS[name](name, cell) for name, cell in row.items() if name in _CELL_READERS}
    for name in ("input", "weight", "dtype"):
        if name not in values:
            raise ArgumentError(f"the {name} cell is empty")
    values["x_shape"], values["w_shape"] = values.pop("input"), values.pop("weight")
    if "padding" in row:
        values["padding"] = spelling.padding("padding", row["padding"], len(values["x_shape"]) - 2)
    count = _checks.integer("count", values.pop("count", 1), low=1)
    label = " ".join(row[name] for name in _LABELS if name in row)
    for direction in spelling.directions(row["direction"]) if "direction" in row else PASSES:
        tally.add(problem_from_fields(values | {"direction": direction}), count, label=label)
