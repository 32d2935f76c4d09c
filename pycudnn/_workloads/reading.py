"""Tells from its content what kind of file it is, and hands it to that reader."""

from itertools import chain

from pycudnn._workloads import source, table
from pycudnn._workloads.workload import Tally, Workload, printable
from pycudnn.errors import ArgumentError


def read(name: str) -> Workload:
    """Reads a path, or standard input for "-". Raises ArgumentError for whatever is wrong with the file."""
    tally = Tally()
    try:
        text = source.blocks(source.pieces(name))
        first = next(text, source.Block(1, ""))
        if (header := table.find_header(first.text)) is None:
            raise ArgumentError("it is not a table with input and weight columns")
        table.read(chain([first], text), header, tally)
    except ArgumentError as error:
        raise ArgumentError(f"{printable(name)}: {printable(str(error))}") from None
    return tally.workload("table")
