"""Writes a file so that no reader ever sees half of it."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pycudnn.errors import Error

# A writer that is killed leaves a folder with such a name.
DRAFT_FOLDERS = ".pycudnn-????????.draft"


@contextmanager
def drafted(folder: Path, content: bytes, *, sync: bool = True) -> Iterator[Path]:
    """Yields a temporary file with the content, which the caller links or renames into `folder`."""
    # A NamedTemporaryFile would ignore the umask, and other users could not read a shared store or cache.
    with tempfile.TemporaryDirectory(".draft", ".pycudnn-", folder) as scratch:
        (draft := Path(scratch, "content")).write_bytes(content)
        if sync:
            with draft.open("rb") as file:
                os.fsync(file)
        yield draft


def write_file(target: Path, text: str) -> None:
    try:
        with drafted(target.parent, text.encode()) as draft:
            draft.replace(target)
    except OSError as error:
        raise Error(f"{str(target)!r} was not written: {error.strerror}") from None
