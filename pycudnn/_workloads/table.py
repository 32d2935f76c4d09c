"""This module reads a table with one layer to a row, as a spreadsheet, an editor or a benchmark saves it."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator

from pycudnn._core import checks
from pycudnn._workloads import parse, source, table_axes, table_header
from pycudnn._workloads.fields import problem_from_fields
from pycudnn._workloads.messages import at
from pycudnn._workloads.table_columns import KNOWN, LABELS, PARSERS, OtherColumns, standard_names
from pycudnn._workloads.table_header import Header
from pycudnn._workloads.tally import Tally
from pycudnn._workloads.tensors import MIXED_LAYOUTS
from pycudnn.errors import ArgumentError
from pycudnn.problem import LAYOUTS, PASSES

_SHAPE = re.compile(r"[0-9]x[0-9]{1,20}x[0-9]|[(\[][0-9]{1,20}, ?[0-9]{1,20},")
_NUMBERS = re.compile(r"(?:[0-9][,;|\s]{1,20}[0-9]{0,20}){4}[0-9]")
_SIZES = ("input", "weight", "input channels", "output channels", "input height", "input width")
_TOTALS = {"total", "totals", "subtotal", "grand_total", "sum"}


def read(text: Iterable[source.Block], header: Header, constants: dict[str, str], tally: Tally) -> None:
    """Adds each row to the tally. `constants` are the cells of columns that the table lacks."""
    with at(f"line {header.line}"):
        _check_repeated_columns(header)
        others = OtherColumns(header.columns, constants)
    lacks_dtype = False
    for line, cells in _rows(text, header, tally):
        if not _has_shapes(cells, header):
            tally.warn(line, "a row without shapes is not counted")
        elif "input" not in header.columns and _TOTALS.intersection(table_header.words(cells)):
            tally.warn(line, "a row of totals is not counted")  # Its sums would pass for sizes.
        else:
            with at(f"line {line}"):
                row = _named_cells(cells, header)
                _check_constants(row, constants)
                row |= others.cells(row) | constants
                _add_row(line, row, header.columns, tally)
                lacks_dtype |= "dtype" not in row
    for name in others.ignored():
        tally.warn(header.line, f"column {name!r} is unknown and was ignored")
    if lacks_dtype:
        tally.warn(header.line, "there is no dtype column, so float32 is assumed", important=True)


def _check_repeated_columns(header: Header) -> None:
    for name, times in Counter(header.columns).items():
        if times > 1 and name in KNOWN:
            words = [word for word, each in zip(header.words, header.columns, strict=True) if each == name]
            raise ArgumentError(f"more than one column gives the {name}: {words[0]!r} and {words[1]!r}")


def _check_constants(row: dict[str, str], constants: dict[str, str]) -> None:
    for name, value in constants.items():
        if name in row and PARSERS[name](name, row[name]) != value:
            raise ArgumentError(f"the table has its own {name} column, so no other {name} can be given")


def _rows(text: Iterable[source.Block], header: Header, tally: Tally) -> Iterator[tuple[int, list[str]]]:
    def below_header() -> Iterator[str]:
        has_rows = False
        for number, line in source.lines(text):
            is_data = number > header.line and not table_header.is_comment(line)
            has_rows |= is_data and bool(line.strip())
            if not is_data and (_SHAPE.search(line) or _NUMBERS.search(line)):
                where = "above the header" if number < header.line else "that is commented out"
                tally.warn(number, f"a row {where} is not counted")
            elif not is_data and has_rows and header.is_comment:
                other = table_header.header_in(number, line, header.delimiter)
                if other and other.columns != header.columns:
                    raise ArgumentError(f"line {number}: a second header has other columns; give each table a file")
            # A title may hold an odd quote, so csv must not see it. Its line must still be counted.
            yield source.uncoloured(line) if is_data else "\n"

    reader = csv.reader(below_header(), delimiter=header.delimiter, skipinitialspace=True)
    line = 1
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any("\n" in cell and header.delimiter in cell for cell in row):
                raise ArgumentError(f"line {line}: a quote is left open, and swallows the rows below it")
            # Markdown has a rule under the header, and tables that were joined repeat it.
            if any(cell.strip("-:") for cell in cells) and not _repeats_header(cells, header):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise ArgumentError(f"line {line}: {error}") from None


def _repeats_header(cells: list[str], header: Header) -> bool:
    has_no_numbers = not any(cell[:1].isdigit() for cell in cells)
    return has_no_numbers and standard_names(table_header.words(cells)) == header.columns


def _has_shapes(cells: list[str], header: Header) -> bool:
    """Says whether a row describes a layer, and is not a total, a footer or a section's title."""
    shapes = (cell for name, cell in zip(header.columns, cells, strict=False) if name in _SIZES)
    return any(shapes) or any(map(_SHAPE.search, cells))


def _named_cells(cells: list[str], header: Header) -> dict[str, str]:
    cells = _rejoined(cells, header.delimiter)
    named = max(index for index, name in enumerate(header.columns, 1) if name)
    if len(cells) < named or any(cells[len(header.columns) :]):
        raise ArgumentError(f"the row has {len(cells)} cells, but the header has {named}")
    return {name: cell for name, cell in zip(header.columns, cells, strict=False) if cell}


def _rejoined(cells: list[str], delimiter: str) -> list[str]:
    """Joins the cells of a tuple such as (1, 2), which falls apart at its comma if it has no quotes."""
    groups: list[list[str]] = []
    depth = 0
    for cell in cells:
        if depth > 0:
            groups[-1].append(cell)
        else:
            groups.append([cell])
        depth = max(0, depth + sum(map(cell.count, "([")) - sum(map(cell.count, ")]")))
    return cells if depth or delimiter != "," else [",".join(group) for group in groups]


def _add_row(line: int, row: dict[str, str], columns: list[str], tally: Tally) -> None:
    values = {name: PARSERS[name](name, cell) for name, cell in row.items() if name in PARSERS}
    for name in ("input", "weight", "dtype"):
        if name not in values and name in columns:
            raise ArgumentError(f"the {name} cell is empty")
    values.setdefault("dtype", "float32")
    if y_layout := values.pop("y_layout", None):
        checks.choice("the output's layout", y_layout, LAYOUTS)
        if values.setdefault("layout", y_layout) != y_layout:
            tally.warn(line, MIXED_LAYOUTS)
    values |= table_axes.shapes_and_geometry(row, values)
    values["x_shape"], values["w_shape"] = values.pop("input"), values.pop("weight")
    if "padding" in row:
        values["padding"] = parse.padding("padding", row["padding"], len(values["x_shape"]) - 2)
    count = checks.integer("count", values.pop("count", 1), low=1)
    label = " ".join(row[name] for name in LABELS if name in row)
    for direction in parse.directions(row["direction"]) if "direction" in row else PASSES:
        problem = problem_from_fields(values | {"direction": direction})
        table_axes.check_output(row, problem)
        tally.add(problem, count, label=label)
