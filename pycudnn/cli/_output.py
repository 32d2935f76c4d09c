"""Output files: refused before a long run if they cannot be written, and never left half written."""

import os
import tempfile
from collections.abc import Iterable
from pathlib import Path

from pycudnn._search.store import drafted
from pycudnn.errors import ArgumentError, Error


def checked_file(flag: str, path: Path, taken: Iterable[Path] = ()) -> Path:
    """The file behind any links. `taken` are those that the command reads or writes besides."""
    target = Path(os.path.realpath(path))
    try:
        if str(path) == "-" or (target.exists() and not target.is_file()):
            raise ArgumentError(f"{flag} {str(path)!r} must name a regular file")
        if any(Path(os.path.realpath(other)) == target for other in taken):
            raise ArgumentError(f"{flag} {str(path)!r} would overwrite another of the command's files")
        if target.exists() and not os.access(target, os.W_OK):
            raise ArgumentError(f"{flag} {str(path)!r} is read-only")
        tempfile.TemporaryFile(dir=target.parent).close()
    except OSError as error:
        raise ArgumentError(f"{flag} {str(path)!r} cannot be written: {error.strerror}") from None
    return target


def check_folder(flag: str, path: Path) -> None:
    """A folder that exists may be read-only, since results are taken from it too."""
    try:
        nearest = next(each for each in (path, *path.absolute().parents) if os.path.lexists(each))
        if nearest != path or not path.is_dir():
            tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise ArgumentError(f"{flag} {str(path)!r} cannot be made: {error.strerror}") from None


def write_file(target: Path, text: str) -> None:
    try:
        with drafted(target.parent, text.encode()) as draft:
            draft.replace(target)
    except OSError as error:
        raise Error(f"{str(target)!r} was not written: {error.strerror}") from None
