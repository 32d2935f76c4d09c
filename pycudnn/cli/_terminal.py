"""This module prints text and tables. Text may come from files, so it is never read as markup or as escapes."""

import json
import sys
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, NamedTuple

from rich.cells import cell_len
from rich.console import Console
from typer import Option

from pycudnn._workloads import printable

JsonFlag = Annotated[bool, Option("--json", help="Print the results as JSON.")]


class Table(NamedTuple):
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]
    # So many columns, from the first, hold numbers.
    numeric: int = 0

    def without_empty_columns(self) -> "Table":
        kept = [index for index in range(len(self.headings)) if any(row[index] for row in self.rows)]
        return Table(
            [self.headings[index] for index in kept],
            [[row[index] or ("-" if index < self.numeric else "") for index in kept] for row in self.rows],
            sum(index < self.numeric for index in kept),
        )


def shown(text: str) -> str:
    """Returns the whole text on one line, with unprintable characters escaped."""
    return printable(text, sys.maxsize)


def say(text: str = "", style: str | None = None, *, stderr: bool = False) -> None:
    """Prints one line. It is never wrapped or cut, so that names can be copied into Options(algorithm=...)."""
    Console(stderr=stderr).out(shown(text), style=style, highlight=False)


def print_table(table: Table, styles: Iterable[str | None] = ()) -> None:
    lines = [[shown(cell) for cell in row] for row in (table.headings, *table.rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    line_styles = iter(("bold", *styles))
    for cells in lines:
        gaps = (" " * (width - cell_len(cell)) for cell, width in zip(cells, widths, strict=True))
        padded = (
            gap + cell if index < table.numeric else cell + gap
            for index, (cell, gap) in enumerate(zip(cells, gaps, strict=True))
        )
        say(f"  {'  '.join(padded)}".rstrip(), next(line_styles, None))


def print_json(data: Any) -> None:
    sys.stdout.write(json_text(data))


def json_text(data: Any) -> str:
    return json.dumps(data, indent=1) + "\n"
