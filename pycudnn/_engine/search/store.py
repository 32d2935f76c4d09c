"""Keeps search results in a folder, with one readable JSON file for each entry.

An entry never changes. It appears by a hard link, which is atomic on shared file systems too and fails if
the name is taken, so the first writer wins and nothing needs a lock.
"""

import contextlib
import errno
import fcntl
import itertools
import os
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from pycudnn._core.cache import Cache
from pycudnn._core.files import drafted
from pycudnn._engine.operation import Tunable
from pycudnn._engine.search.entry import MOST_BYTES, Entry, entry_text, is_of_format_1, parse_entry, read_text, stem_of
from pycudnn._engine.search.result import SearchResult
from pycudnn._engine.search.store_key import VERSION_1_HASH, Subject, key_of_format_1
from pycudnn.errors import StoreWarning
from pycudnn.options import Options

_warned = Cache[bool](1024, "store warnings")
# For each folder and kind of operation, this lists the files of format 1 by the stem that each would have today.
_format_1_paths = Cache[dict[str, list[Path]]](16, "store indices")


class Entries:
    """Reads and adds the entries of one key. They are numbered as they are written, and the first that serves wins."""

    def __init__(self, folder: Path, subject: Subject, operation: Tunable) -> None:
        self._folder, self._subject, self._operation = folder, subject, operation
        self._stem = stem_of(subject.key)
        self._bad: dict[Path, bytes] = {}

    def find(self, options: Options) -> Entry | None:
        current = map(self._read, itertools.takewhile(self._exists, self._paths()))
        found = itertools.chain(self._of_format_1(), current)
        return next((entry for entry in found if entry and entry.serves(options)), None)

    def reject(self, path: Path, text: bytes, why: str) -> None:
        """Makes the entry a miss from now on. The next result that is added takes its place."""
        self._bad[path] = text
        warn_once(path, f"the stored search {str(path)!r} is ignored: {why}")

    def add(self, results: Sequence[SearchResult], options: Options) -> Entry:
        """Returns the entry that holds now, which is another writer's if that one was quicker. May raise OSError."""
        text = entry_text(self._subject, results, options)
        self._folder.mkdir(parents=True, exist_ok=True)
        with drafted(self._folder, text) as draft:
            for path in filter(lambda path: is_of_format_1(path.name), self._bad):
                remove_if_unchanged(path, self._bad[path])
            for path in self._paths():
                if path in self._bad:
                    remove_if_unchanged(path, self._bad[path])
                if _link(draft, path):
                    return parse_entry(path, text)
                if (entry := self._read(path)) and entry.serves(options):
                    return entry
        raise AssertionError("the paths never end")

    def _paths(self) -> Iterator[Path]:
        return (self._folder / f"{self._stem}.{number}.json" for number in itertools.count())

    def _exists(self, path: Path) -> bool:
        try:
            path.lstat()
        except FileNotFoundError:
            return False
        except OSError as error:
            warn_once(self._folder, f"store={str(self._folder)!r} cannot be read: {error.strerror}")
            return False
        return True

    def _of_format_1(self) -> list[Entry]:
        """Returns the entries of format 1. Those for this very search come first, so that users keep their winner."""
        key = self._folder, type(self._operation)
        paths = _format_1_paths.get_or_build(key, partial(_index_format_1, *key)).get(self._stem, ())
        entries = filter(None, map(self._read, paths))
        this_search = self._subject.description | {"kernels": VERSION_1_HASH}
        return sorted(entries, key=lambda entry: entry.description != this_search)

    def _read(self, path: Path) -> Entry | None:
        text = b""
        try:
            text = read_text(path)
            if self._bad.get(path) == text:
                return None
            return parse_entry(path, text).without_outdated().shared_with(self._operation)
        except FileNotFoundError:
            return None
        except (OSError, ValueError) as error:
            self.reject(path, text, str(error))
            return None


def _index_format_1(folder: Path, kind: type[Tunable]) -> dict[str, list[Path]]:
    """Reads every entry of format 1, since its name follows from more than today's key. Bad ones are passed over."""
    index = defaultdict(list)
    with contextlib.suppress(OSError):
        paths = [path for path in folder.iterdir() if is_of_format_1(path.name) and path.is_file()]
        # Length first, so that 10 comes after 9.
        for path in sorted(paths, key=lambda path: (len(path.name), path.name)):
            with contextlib.suppress(OSError, ValueError):
                if key := key_of_format_1(kind, parse_entry(path, read_text(path)).description):
                    index[stem_of(key)].append(path)
    return index


def copy_if_free(text: bytes, path: Path) -> bool:
    """Makes an entry's text appear under a name, unless the name is taken. May raise OSError."""
    with drafted(path.parent, text) as draft:
        return _link(draft, path)


def _link(draft: Path, path: Path) -> bool:
    try:
        os.link(draft, path)
    except FileExistsError:
        return False
    except OSError as error:
        if error.errno in (errno.EPERM, errno.ENOTSUP, errno.ENOSYS):
            raise OSError(error.errno, "its file system has no hard links", str(path)) from error
        raise
    return True


def remove_if_unchanged(path: Path, text: bytes) -> None:
    """Removes a file if it still has this text. The lock keeps one process from removing another's repair."""
    with contextlib.suppress(OSError), path.open("r+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        if os.path.samestat(os.fstat(file.fileno()), path.stat()) and file.read(MOST_BYTES) == text:
            path.unlink()


def warn_once(path: Path | None, message: str) -> None:
    _warned.get_or_build(path, lambda: warnings.warn(message, StoreWarning, stacklevel=2) or True)
