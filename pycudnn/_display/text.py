"""Prints lines and tables."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from rich.cells import cell_len
from rich.console import Console

from pycudnn._workloads import printable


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

    def lines(self) -> Iterator[str]:
        """Yields the headings and then each row, in aligned columns."""
        lines = [[shown(cell) for cell in row] for row in (self.headings, *self.rows)]
        widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
        for cells in lines:
            gaps = (" " * (width - cell_len(cell)) for cell, width in zip(cells, widths, strict=True))
            padded = (
                gap + cell if index < self.numeric else cell + gap
                for index, (cell, gap) in enumerate(zip(cells, gaps, strict=True))
            )
            yield f"  {'  '.join(padded)}".rstrip()


def shown(text: str) -> str:
    """Returns the whole text on one line, with unprintable characters escaped."""
    return printable(text, sys.maxsize)


def say(text: str = "", style: str | None = None, *, stderr: bool = False) -> None:
    """Prints one line. It is never wrapped or cut, so that names can be copied into Options(algorithm=...)."""
    Console(stderr=stderr).out(shown(text), style=style, highlight=False)


def print_table(table: Table, styles: Iterable[str | None] = ()) -> None:
    line_styles = iter(("bold", *styles))
    for line in table.lines():
        say(line, next(line_styles, None))
