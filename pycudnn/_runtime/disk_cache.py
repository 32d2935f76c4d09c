"""Compiled kernels on disk, shared between processes.

An entry is one file, named by its key: a header (format version, registers, local bytes), the cubin, and
the SHA-256 of the key and both. It appears by an atomic rename. Whatever is wrong with one makes it a miss.
"""

import contextlib
import hashlib
import logging
import os
import secrets
import struct
import uuid
from pathlib import Path

from pycudnn._runtime.source import Binary

LIMIT_BYTES = 512 << 20

# While so many bytes as the limit are written, the folder is scanned about this often.
_SCANS_PER_LIMIT = 16
_FORMAT = 1
_HEADER = struct.Struct("<III")
_DIGEST_BYTES = 32
_log = logging.getLogger("pycudnn")


def folder() -> Path:
    if chosen := os.environ.get("PYCUDNN_CACHE_DIR"):
        return Path(chosen, "kernels")
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "pycudnn", "kernels")


def read(key: str) -> Binary | None:
    try:
        data = (folder() / f"{key}.kernel").read_bytes()
    except (OSError, RuntimeError):  # RuntimeError: there is no home folder.
        return None
    body, digest = data[:-_DIGEST_BYTES], data[-_DIGEST_BYTES:]
    if len(body) < _HEADER.size or digest != _digest(key, body):
        return None
    version, registers, local_bytes = _HEADER.unpack_from(body)
    return Binary(body[_HEADER.size :], registers, local_bytes) if version == _FORMAT else None


def write(key: str, binary: Binary) -> None:
    """A cache that cannot be written costs time, never a result."""
    body = _HEADER.pack(_FORMAT, binary.registers, binary.local_bytes) + binary.cubin
    try:
        target = folder() / f"{key}.kernel"
        target.parent.mkdir(parents=True, exist_ok=True)
        draft = target.with_name(f"{uuid.uuid4().hex}.draft.kernel")
        try:
            draft.write_bytes(body + _digest(key, body))
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
        # By chance, since a count would start again with every process.
        if secrets.randbelow(LIMIT_BYTES) < _SCANS_PER_LIMIT * len(body):
            _trim(target.parent)
    except (OSError, RuntimeError) as error:
        _log.info("a compiled kernel was not cached on disk: %s", error)


def _digest(key: str, body: bytes) -> bytes:
    return hashlib.sha256(key.encode() + body).digest()


def _trim(directory: Path) -> None:
    """Deletes the oldest entries beyond the limit, and with them the drafts of writers that were killed."""
    entries = []
    for path in directory.glob("*.kernel"):
        with contextlib.suppress(FileNotFoundError):
            status = path.stat()
            entries.append((status.st_mtime_ns, status.st_size, path))
    total = 0
    for _, size, path in sorted(entries, reverse=True):
        total += size
        if total > LIMIT_BYTES:
            path.unlink(missing_ok=True)
