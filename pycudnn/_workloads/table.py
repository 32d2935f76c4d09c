"""A table with one layer to a row, as a spreadsheet or an editor saves it."""

import csv
import difflib
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple

from pycudnn import _checks
from pycudnn._workloads import parse, source, table_axes
from pycudnn._workloads.fields import problem_from_fields
from pycudnn._workloads.workload import Tally, at, printable
from pycudnn.errors import ArgumentError
from pycudnn.problem import PASSES

HEADER_WITHIN_LINES = 100
_DELIMITERS = ",;\t|"
_LONGEST_HEADER = csv.field_size_limit()
_TOO_LONG = f"longer than the limit of {_LONGEST_HEADER:,} characters"
_SHAPE = re.compile(r"[0-9]x[0-9]{1,20}x[0-9]|[(\[][0-9]{1,20}, ?[0-9]{1,20},")

_CELL_READERS: dict[str, Callable[[str, str], Any]] = {
    "input": parse.shape,
    "weight": parse.shape,
    **dict.fromkeys(("stride", "dilation", "output_padding"), parse.per_axis),
    **dict.fromkeys(("count", "groups", "alignment"), parse.integer),
    **dict.fromkeys(("transposed", "bias", "accumulate", "scaled"), parse.flag),
    **dict.fromkeys(("dtype", "dw_dtype", "db_dtype"), lambda _, text: parse.dtype(text)),
    **dict.fromkeys(("layout", "w_layout"), lambda _, text: parse.layout(text)),
}
_LABELS = ("model", "layer", "name", "label")
_COLUMNS = (*_CELL_READERS, "padding", "direction", *_LABELS)
_KNOWN = {*_COLUMNS, *table_axes.COLUMNS}
_SIZES = ("input", "weight", "input channels", "output channels", "input height", "input width")
_TOTALS = {"total", "totals", "subtotal", "grand_total", "sum"}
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
    words: list[str]  # As the file names them, but for case and separators.


def find_header(head: str, is_whole: bool) -> Header | None:
    """The first line that names the two shapes, whole or by axis. Titles may stand above it."""
    for header, line in _possible_headers(head):
        if not table_axes.missing(header.columns):
            if len(line) > _LONGEST_HEADER:
                raise ArgumentError(f"line {header.line}: the header is {_TOO_LONG}")
            if not is_whole and not line.endswith("\n"):
                raise ArgumentError(f"line {header.line}: the text above the header is {_TOO_LONG}")
            return header
    return None


def why_no_header(head: str) -> str | None:
    """For text that is nothing else: what the line that looks most like a header lacks."""

    def known(header: Header) -> int:
        return len(_KNOWN.intersection(header.columns))

    best = max((header for header, _ in _possible_headers(head)), key=known, default=None)
    if best is None or known(best) < 3:
        return None
    return (
        f"line {best.line}: a table needs the columns input and weight, or one for each axis. "
        f"This one has {printable(', '.join(filter(None, best.words)), 200)}, "
        f"and lacks {', '.join(table_axes.missing(best.columns))}"
    )


def _possible_headers(head: str) -> Iterator[tuple[Header, str]]:
    for number, line in islice(source.lines([source.Block(1, head)]), HEADER_WITHIN_LINES):
        # In parts, since csv refuses a longer cell.
        parts = [line[start : start + _LONGEST_HEADER] for start in range(0, len(line), _LONGEST_HEADER)]
        for delimiter in _DELIMITERS:
            rows = (next(csv.reader([part], delimiter=delimiter, skipinitialspace=True)) for part in parts)
            words = [word for cells in rows for word in _words(cells)]
            yield (
                Header(number, delimiter, table_axes.renamed([_SYNONYMS.get(word, word) for word in words]), words),
                line,
            )


def _words(cells: list[str]) -> list[str]:
    return [parse.word(cell.lstrip("#\N{BYTE ORDER MARK}")) for cell in cells]


def _repeats(cells: list[str], header: Header) -> bool:
    return len(cells) == len(header.words) and all(
        _SYNONYMS.get(word, word) == _SYNONYMS.get(other, other)
        for word, other in zip(_words(cells), header.words, strict=True)
    )


def read(text: Iterable[source.Block], header: Header, constants: dict[str, str], tally: Tally) -> None:
    """`constants` are the cells of columns that the table lacks."""
    with at(f"line {header.line}"):
        _check_columns(header, tally)
        if both := constants.keys() & header.columns:
            raise ArgumentError(f"the table has its own {min(both)} column, so no other {min(both)} can be given")
    if "dtype" not in (*header.columns, *constants):
        constants = constants | {"dtype": "float32"}
        tally.warn(header.line, "there is no dtype column, so float32 is assumed", important=True)
    for line, cells in _rows(text, header, tally):
        if _is_remark(cells, header):
            tally.warn(line, "a row without shapes is not counted")
            continue
        if "input" not in header.columns and _TOTALS.intersection(_words(cells)):
            tally.warn(line, "a row of totals is not counted")  # Its sums would pass for sizes.
            continue
        with at(f"line {line}"):
            _add_row(_named_cells(cells, header) | constants, header.columns, tally)


def _check_columns(header: Header, tally: Tally) -> None:
    absent = [name for name in _COLUMNS if name not in header.columns and name not in _LABELS]
    is_by_axis = "input" not in header.columns or "weight" not in header.columns
    if is_by_axis:
        absent = [name for name in absent if name not in ("input", "weight")]
    for name in filter(None, header.columns):
        if name in _KNOWN:
            if (
                len(words := [word for word, each in zip(header.words, header.columns, strict=True) if each == name])
                > 1
            ):
                raise ArgumentError(f"more than one column gives the {name}: {words[0]!r} and {words[1]!r}")
        elif is_by_axis and any(stem in name for stem in ("pad", "stride", "dilat")):
            raise ArgumentError(f"column {name!r} is unknown; name it as in padding, pad_h, stride_w or dilation_d")
        elif near := difflib.get_close_matches(name, absent, 1, cutoff=0.8):
            raise ArgumentError(f"column {name!r} is unknown; rename it, to {near[0]!r} if that is meant")
        else:
            tally.warn(header.line, f"column {name!r} is unknown and was ignored")


def _rows(text: Iterable[source.Block], header: Header, tally: Tally) -> Iterator[tuple[int, list[str]]]:
    def below_header() -> Iterator[str]:
        for number, line in source.lines(text):
            is_data = number > header.line and not line.lstrip().startswith(("#", "```"))
            if not is_data and _SHAPE.search(line):
                where = "above the header" if number < header.line else "that is commented out"
                tally.warn(number, f"a row {where} is not counted")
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
            if any(cell.strip("-:") for cell in cells) and not _repeats(cells, header):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise ArgumentError(f"line {line}: {error}") from None


def _is_remark(cells: list[str], header: Header) -> bool:
    """A total, a footer or a section's title."""
    shapes = (cell for name, cell in zip(header.columns, cells, strict=False) if name in _SIZES)
    return not any(shapes) and not any(map(_SHAPE.search, cells))


def _named_cells(cells: list[str], header: Header) -> dict[str, str]:
    cells = _rejoined(cells, header.delimiter)
    named = max(index for index, name in enumerate(header.columns, 1) if name)
    if len(cells) < named or any(cells[len(header.columns) :]):
        raise ArgumentError(f"the row has {len(cells)} cells, but the header has {named}")
    return {name: cell for name, cell in zip(header.columns, cells, strict=False) if cell and name in _KNOWN}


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


def _add_row(row: dict[str, str], columns: list[str], tally: Tally) -> None:
    values = {name: _CELL_READERS[name](name, cell) for name, cell in row.items() if name in _CELL_READERS}
    for name in ("input", "weight", "dtype"):
        if name not in values and name in columns:
            raise ArgumentError(f"the {name} cell is empty")
    values |= table_axes.shapes_and_geometry(row, values)
    values["x_shape"], values["w_shape"] = values.pop("input"), values.pop("weight")
    if "padding" in row:
        values["padding"] = parse.padding("padding", row["padding"], len(values["x_shape"]) - 2)
    count = _checks.integer("count", values.pop("count", 1), low=1)
    label = " ".join(row[name] for name in _LABELS if name in row)
    for direction in parse.directions(row["direction"]) if "direction" in row else PASSES:
        problem = problem_from_fields(values | {"direction": direction})
        table_axes.check_output(row, problem)
        tally.add(problem, count, label=label)
