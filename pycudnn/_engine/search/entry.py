"""Reads and writes one entry of a search store. docs/reference/store.md describes the formats."""

import hashlib
import json
import re
from collections.abc import Sequence
from dataclasses import asdict
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

from pycudnn._engine.operation import Tunable
from pycudnn._engine.search.result import STATUSES, SearchResult, within_limit
from pycudnn._engine.search.store_key import Subject, outdated_families
from pycudnn.options import Options

FORMAT = 2
MOST_BYTES = 4 << 20
# The stem, and the number among the entries that share it. A stem of format 1 lacks the prefix.
ENTRY_NAME = re.compile(r"((?:v2-)?[0-9a-f]{32})\.(0|[1-9][0-9]*)\.json")
_PREFIXES = {1: "", 2: "v2-"}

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


class ForeignEntryError(ValueError):
    """The entry is well-formed, but was written by another program or in another format."""


class Entry(NamedTuple):
    path: Path
    text: bytes
    description: dict[str, Any]
    workspace_limit: int
    verified: bool
    results: tuple[SearchResult, ...]

    def fitting(self, options: Options) -> list[SearchResult]:
        """Returns the usable results, the winner first."""
        return [each for each in self.results if within_limit(each, options).status == "ok"]

    def serves(self, options: Options) -> bool:
        """Returns False if it lacks a wanted verification, has nothing that fits, or passed over what now fits."""
        passed_over = (each.workspace_bytes for each in self.results if each.status == "workspace")
        now_fits = any(self.workspace_limit < nbytes <= options.workspace_limit for nbytes in passed_over)
        return bool(self.fitting(options)) and not now_fits and (self.verified or not options.verify)

    def without_outdated(self) -> "Entry":
        """Drops the results of families that have another version now, and the usable ones that those had beaten."""
        outdated = outdated_families(self.description)
        if not any(_families_in(each) & outdated for each in self.results):
            return self
        ahead = takewhile(lambda each: each.status == "ok" and not _families_in(each) & outdated, self.results)
        unusable = (each for each in self.results if each.status != "ok" and not _families_in(each) & outdated)
        return self._replace(results=(*ahead, *unusable))

    def shared_with(self, operation: Tunable) -> "Entry":
        """Drops the results that do not hold for an operation which has the same key."""
        shared = (each for each in self.results if operation.can_share(each.name, self.description))
        return self._replace(results=tuple(shared))


def _families_in(result: SearchResult) -> set[str]:
    return {part.partition(":")[0] for part in result.name.split("+")}


def stem_of(key: dict[str, Any], version: int = FORMAT) -> str:
    return _PREFIXES[version] + _checksum([version, key])[:32]


def is_of_format_1(name: str) -> bool:
    return bool(ENTRY_NAME.fullmatch(name)) and not name.startswith(_PREFIXES[2])


def entry_text(subject: Subject, results: Sequence[SearchResult], options: Options) -> bytes:
    content = {
        "format": FORMAT,
        **subject._asdict(),
        "workspace_limit": options.workspace_limit,
        "verified": options.verify,
        "results": [asdict(result) for result in results],
    }
    return json.dumps(content | {"checksum": _checksum(content)}, indent=1).encode() + b"\n"


def read_text(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(MOST_BYTES)


def parse_entry(path: Path, text: bytes) -> Entry:
    """Raises ValueError unless the text is a whole entry that belongs under this name."""
    try:
        content = json.loads(text)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    version = 1 if is_of_format_1(path.name) else FORMAT
    if not isinstance(content, dict) or content.get("format") != version or not {"key", "checksum"} & content.keys():
        raise ForeignEntryError(f"it is not in format {version}")
    if content.pop("checksum", None) != _checksum(content):
        raise ValueError("its checksum does not match")
    names = ("key", "key" if version == 1 else "description", "workspace_limit", "verified", "results")
    fields: list[Any] = [content.get(name) for name in names]
    key, description, limit, verified, results = fields
    if list(map(type, fields)) != [dict, dict, int, bool, list]:
        raise ValueError("a field is missing or has the wrong type")
    if not path.name.startswith(stem_of(key, version)):
        raise ValueError("its name is that of another problem, GPU or version")
    return Entry(path, text, description, limit, verified, tuple(map(parse_result, results)))


def parse_result(fields: Any) -> SearchResult:
    """Inverts `asdict`, or raises ValueError. It ignores fields that a later release adds."""
    if not isinstance(fields, dict):
        raise ValueError("a result is not an object")
    known = _RESULT_TYPES | _OPTIONAL_TYPES
    for name, types in known.items():
        if type(fields.get(name)) not in types or (name in _RESULT_TYPES and name not in fields):
            raise ValueError(f"a result's {name!r} is missing or has the wrong type")
    if fields["status"] not in STATUSES:
        raise ValueError("a result has an unknown status")
    return SearchResult(**{name: fields[name] for name in known.keys() & fields.keys()})


def _checksum(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
