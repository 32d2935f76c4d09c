"""Search results kept in a folder: one readable JSON file per entry. docs/store.md describes the format.

An entry never changes. It appears by a hard link, which is atomic on shared file systems too and fails if
the name is taken, so the first writer wins and nothing needs a lock.
"""

import contextlib
import errno
import fcntl
import hashlib
import itertools
import json
import os
import re
import uuid
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from pycudnn._cache import Cache
from pycudnn._search.result import STATUSES, SearchResult, within_limit
from pycudnn.errors import StoreWarning
from pycudnn.options import Options

FORMAT = 1
ENTRY_NAME = re.compile(r"([0-9a-f]{32})\.(0|[1-9][0-9]*)\.json")
DRAFT_NAME = re.compile(r"\.[0-9a-f]{32}\.draft")

_MOST_BYTES = 4 << 20
_RESULT_TYPES: dict[str, tuple[type, ...]] = {
    "name": (str,),
    "family": (str,),
    "time_us": (float, int, type(None)),
    "workspace_bytes": (int,),
    "deterministic": (bool,),
    "status": (str,),
    "reason": (str,),
}
# Entries that were written before results had these lack them.
_OPTIONAL_TYPES = dict.fromkeys(("spread_us", "build_seconds", "error"), (float, int, type(None)))

_warned = Cache[bool](1024, "store warnings")


class Entry(NamedTuple):
    path: Path
    text: bytes
    key: dict[str, Any]
    workspace_limit: int
    verified: bool
    results: tuple[SearchResult, ...]

    def serves(self, options: Options) -> bool:
        """Not if it is unverified where that is asked for, has nothing that fits, or passed over what now would."""
        passed_over = (each.workspace_bytes for each in self.results if each.status == "workspace")
        now_fits = any(self.workspace_limit < nbytes <= options.workspace_limit for nbytes in passed_over)
        fits = any(within_limit(each, options).status == "ok" for each in self.results)
        return fits and not now_fits and (self.verified or not options.verify)


class ForeignEntryError(ValueError):
    """Well-formed, but written by another program or in another format."""


class Entries:
    """The entries of one key, numbered in the order of writing. Everyone takes the first that serves them."""

    def __init__(self, folder: Path, key: dict[str, Any]) -> None:
        self._folder = folder
        self._key = json.loads(json.dumps(key))
        self._stem = _stem(key)
        self._bad: dict[Path, bytes] = {}

    def find(self, options: Options) -> Entry | None:
        for path in itertools.takewhile(os.path.lexists, self._paths()):
            if (entry := self._read(path)) and entry.serves(options):
                return entry
        return None

    def reject(self, path: Path, text: bytes, why: str) -> None:
        """From now on the entry is a miss, and the next result that is added takes its place."""
        self._bad[path] = text
        warn_once(path, f"the stored search {str(path)!r} is ignored: {why}")

    def add(self, results: Sequence[SearchResult], options: Options) -> Entry:
        """Returns the entry that holds now, which is another writer's if that one was quicker. May raise OSError."""
        content = {
            "format": FORMAT,
            "key": self._key,
            "workspace_limit": options.workspace_limit,
            "verified": options.verify,
            "results": [asdict(result) for result in results],
        }
        text = json.dumps(content | {"checksum": _checksum(content)}, indent=1).encode() + b"\n"
        self._folder.mkdir(parents=True, exist_ok=True)
        with drafted(self._folder, text) as draft:
            for path in self._paths():
                if path in self._bad:
                    remove_if_unchanged(path, self._bad[path])
                if _link(draft, path):
                    return Entry(path, text, self._key, options.workspace_limit, options.verify, tuple(results))
                if (entry := self._read(path)) and entry.serves(options):
                    return entry
        raise AssertionError("the paths never end")

    def _paths(self) -> Iterator[Path]:
        return (self._folder / f"{self._stem}.{number}.json" for number in itertools.count())

    def _read(self, path: Path) -> Entry | None:
        text = b""
        try:
            text = read_text(path)
            return None if self._bad.get(path) == text else parse_entry(path, text)
        except FileNotFoundError:
            return None
        except (OSError, ValueError) as error:
            self.reject(path, text, str(error))
            return None


def read_text(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_MOST_BYTES)


def parse_entry(path: Path, text: bytes) -> Entry:
    """Raises ValueError unless the text is a whole entry that belongs under this name."""
    try:
        content = json.loads(text)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if not isinstance(content, dict) or content.get("format") != FORMAT or not {"key", "checksum"} & content.keys():
        raise ForeignEntryError(f"it is not in format {FORMAT}")
    if content.pop("checksum", None) != _checksum(content):
        raise ValueError("its checksum does not match")
    key, limit, verified, results = (content.get(name) for name in ("key", "workspace_limit", "verified", "results"))
    if type(key) is not dict or type(limit) is not int or type(verified) is not bool or type(results) is not list:
        raise ValueError("a field is missing or has the wrong type")
    if not path.name.startswith(_stem(key)):
        raise ValueError("its name is that of another problem, GPU or version")
    return Entry(path, text, key, limit, verified, tuple(map(parse_result, results)))


def parse_result(fields: Any) -> SearchResult:
    """The inverse of `asdict`. Raises ValueError; fields that a later release adds are ignored."""
    if not isinstance(fields, dict):
        raise ValueError("a result is not an object")
    known = _RESULT_TYPES | _OPTIONAL_TYPES
    for name, types in known.items():
        if type(fields.get(name)) not in types or (name in _RESULT_TYPES and name not in fields):
            raise ValueError(f"a result's {name!r} is missing or has the wrong type")
    if fields["status"] not in STATUSES:
        raise ValueError("a result has an unknown status")
    return SearchResult(**{name: fields[name] for name in known.keys() & fields.keys()})


def copy_if_free(text: bytes, path: Path) -> bool:
    """Makes an entry's text appear under a name, unless the name is taken. May raise OSError."""
    with drafted(path.parent, text) as draft:
        return _link(draft, path)


def _stem(key: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps([FORMAT, key], sort_keys=True).encode()).hexdigest()[:32]


def _checksum(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


@contextlib.contextmanager
def drafted(folder: Path, text: bytes) -> Iterator[Path]:
    """A hidden file that holds the text on disk, to be linked or renamed. What is left of it is removed."""
    draft = folder / f".{uuid.uuid4().hex}.draft"
    try:
        with draft.open("xb") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        yield draft
    finally:
        draft.unlink(missing_ok=True)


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
    """Several processes may mend one entry. The lock keeps a slow one from removing a quick one's repair."""
    with contextlib.suppress(OSError), path.open("r+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        if os.path.samestat(os.fstat(file.fileno()), path.stat()) and file.read(_MOST_BYTES) == text:
            path.unlink()


def warn_once(path: Path | None, message: str) -> None:
    _warned.get_or_build(path, lambda: warnings.warn(message, StoreWarning, stacklevel=2) or True)
