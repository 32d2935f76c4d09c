"""Keeps compiled kernels, the verdicts on them and the rankings of tilings on disk, where processes share them.

An entry is one file, named by its key: the format version, the content, and the SHA-256 of the key and both. A kernel's
content is its registers, its local bytes and the cubin. A file appears by an atomic rename. Whatever is wrong with one
makes it a miss.
"""

import contextlib
import hashlib
import logging
import os
import secrets
import shutil
import struct
from pathlib import Path

from pycudnn._core.cache import Cache
from pycudnn._core.files import DRAFT_FOLDERS, drafted
from pycudnn._gpu.source import Binary

LIMIT_BYTES = 512 << 20

# While so many bytes as the limit are written, the folder is scanned about this often.
_SCANS_PER_LIMIT = 16
_FORMAT = struct.pack("<I", 1)
_HEADER = struct.Struct("<II")
_DIGEST_BYTES = 32
# The format has this suffix for a ranking's file.
_RANKING = "note"
_log = logging.getLogger("pycudnn")

# This holds the entries that could not be written.
unwritten = Cache[bytes](1024, "unwritten files")


def folder() -> Path:
    if chosen := os.environ.get("PYCUDNN_CACHE_DIR"):
        return Path(chosen, "kernels")
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "pycudnn", "kernels")


def read(key: str) -> Binary | None:
    content = _read(key, "kernel")
    return None if content is None else Binary(content[_HEADER.size :], *_HEADER.unpack_from(content))


def write(key: str, binary: Binary) -> None:
    _write(key, "kernel", _HEADER.pack(binary.registers, binary.local_bytes) + binary.cubin)


def read_ranking(key: str) -> bytes | None:
    return _read(key, _RANKING)


def write_ranking(key: str, content: bytes) -> None:
    _write(key, _RANKING, content)


def read_verdict(key: str) -> bytes | None:
    return _read(key, "verdict")


def write_verdict(key: str, content: bytes) -> None:
    _write(key, "verdict", content)


def _read(key: str, suffix: str) -> bytes | None:
    try:
        data = (folder() / f"{key}.{suffix}").read_bytes()
    except (OSError, RuntimeError):  # RuntimeError: there is no home folder.
        return unwritten.get(key)
    body, digest = data[:-_DIGEST_BYTES], data[-_DIGEST_BYTES:]
    return body[len(_FORMAT) :] if body.startswith(_FORMAT) and digest == _digest(key, body) else unwritten.get(key)


def _write(key: str, suffix: str, content: bytes) -> None:
    """Writes an entry. A cache that cannot be written costs time, never a result."""
    body = _FORMAT + content
    try:
        target = folder() / f"{key}.{suffix}"
        target.parent.mkdir(parents=True, exist_ok=True)
        with drafted(target.parent, body + _digest(key, body), sync=False) as draft:
            draft.replace(target)
        # Chance decides, since a count of writes would start again with every process.
        if secrets.randbelow(LIMIT_BYTES) < _SCANS_PER_LIMIT * len(body):
            _trim(target.parent)
    except (OSError, RuntimeError) as error:
        unwritten.put(key, content)
        _log.info("a %s was not cached on disk: %s", suffix, error)


def _digest(key: str, body: bytes) -> bytes:
    return hashlib.sha256(key.encode() + body).digest()


def _trim(directory: Path) -> None:
    """Deletes the oldest entries beyond the limit, and with them the drafts of writers that were killed."""
    entries = []
    patterns = "*.kernel", f"*.{_RANKING}", "*.verdict", DRAFT_FOLDERS
    for path in (path for pattern in patterns for path in directory.glob(pattern)):
        with contextlib.suppress(FileNotFoundError):
            status = path.stat()
            entries.append((status.st_mtime_ns, status.st_size, path))
    total = 0
    for _, size, path in sorted(entries, reverse=True):
        total += size
        if total > LIMIT_BYTES and path.match(DRAFT_FOLDERS):
            shutil.rmtree(path, ignore_errors=True)
        elif total > LIMIT_BYTES:
            path.unlink(missing_ok=True)
