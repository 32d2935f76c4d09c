"""Shows the progress of a long run on stderr."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Column

from pycudnn._display.text import say


@contextmanager
def progress(total: int, seconds_between_lines: float) -> Iterator[Callable[[int, str], None]]:
    """Yields a function that takes how many steps are done, and what comes next.

    A terminal gets a bar, and a log or a notebook a line now and then.
    """
    if sys.stderr.isatty():
        # In a narrow terminal it is the description that gets cut.
        description = TextColumn("{task.description}", markup=False, table_column=Column(ratio=1, no_wrap=True))
        columns = (MofNCompleteColumn(), BarColumn(12), TimeElapsedColumn(), description)
        with Progress(*columns, console=Console(stderr=True), transient=True, expand=True) as bar:
            task = bar.add_task("", total=total)
            yield lambda done, text: bar.update(task, completed=done, description=text, refresh=True)
        return
    last = time.monotonic()

    def log(done: int, text: str) -> None:
        nonlocal last
        if time.monotonic() - last >= seconds_between_lines:
            say(f"pycudnn: {done}/{total} done; now {text}", stderr=True)
            last = time.monotonic()

    yield log
