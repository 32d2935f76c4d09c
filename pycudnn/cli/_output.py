"""This module checks the command's output paths before a long run."""

import os
import tempfile
from pathlib import Path

from pycudnn import Options
from pycudnn.errors import ArgumentError
from pycudnn.options import store_folder


def checked_file(flag: str, path: Path, taken: list[Path]) -> Path:
    """Returns the writable file behind any links, and adds it to `taken`, the command's other files."""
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
    taken.append(target)
    return target


def checked_store(given: Path | None) -> Path | None:
    """Returns the folder of --store or $PYCUDNN_STORE. It may be read-only, since results are also read there."""
    if (folder := store_folder(Options(store=given))) is None:
        return None
    try:
        try:
            os.stat(f"{folder}/.")  # noqa: PTH116 - Path drops the dot, which takes entering the folder.
        except FileNotFoundError:
            nearest = next(filter(Path.exists, folder.parents))
            with tempfile.TemporaryDirectory(dir=nearest) as trial:
                for name in filter(lambda name: name != "..", folder.relative_to(nearest).parts):
                    Path(trial, name).mkdir(exist_ok=True)
    except OSError as error:
        name = f"--store {str(given)!r}" if given else f"PYCUDNN_STORE={str(folder)!r}"
        raise ArgumentError(f"{name} cannot be made or entered: {error.strerror}") from None
    return folder
