"""This module classifies the files in a search store, and deletes some without hiding the others."""

import itertools
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from pycudnn._core.files import DRAFT_FOLDERS
from pycudnn._engine.search import store
from pycudnn._engine.search.entry import ENTRY_NAME, Entry, ForeignEntryError, parse_entry, read_text
from pycudnn.errors import ArgumentError

# A younger draft may belong to a writer that is still at work.
_DRAFT_LIFE_SECONDS = 3600
# Version 0.1 names its drafts so, and may share the store.
_DRAFT_FILE = re.compile(r"\.[0-9a-f]{32}\.draft")


@dataclass(frozen=True)
class StoredFile:
    path: Path
    # "good", "hidden" (good, but behind a gap), "damaged", "unreadable", "abandoned", "writing" or "foreign".
    state: str
    reason: str = ""
    text: bytes = b""
    entry: Entry | None = None


@dataclass(frozen=True)
class Action:
    # "delete", "renumber", or "keep" for a file that should go but must not.
    verb: str
    file: StoredFile
    reason: str
    target: Path | None = None
    failure: str = ""


def scan(folder: Path) -> list[StoredFile]:
    """Returns every file, with the entries of one key together and in order."""
    try:
        names = {path.name for path in folder.iterdir()}
    except OSError as error:
        raise ArgumentError(f"the store {str(folder)!r} cannot be listed: {error.strerror}") from None
    return [_examined(folder / name, names) for name in sorted(names, key=_stem_and_number)]


def _stem_and_number(name: str) -> tuple[str, int]:
    """Splits an entry's name into its key's stem and its number. Any other file gets the number -1."""
    match = ENTRY_NAME.fullmatch(name)
    return (match[1], int(match[2])) if match else (name, -1)


def _examined(path: Path, names: set[str]) -> StoredFile:
    stem, number = _stem_and_number(path.name)
    try:
        if path.match(DRAFT_FOLDERS) if path.is_dir() else _DRAFT_FILE.fullmatch(path.name):
            if time.time() - path.stat().st_mtime < _DRAFT_LIFE_SECONDS:
                return StoredFile(path, "writing", "it is a draft, less than an hour old")
            content = read_text(path) if path.is_file() else b""
            return StoredFile(path, "abandoned", "it is the draft of a writer that was killed", content)
        if number < 0 or not path.is_file():
            return StoredFile(path, "foreign", "it is not a file of a search store")
        text = read_text(path)
    except OSError as error:
        return StoredFile(path, "unreadable", str(error.strerror))
    try:
        entry = parse_entry(path, text)
    except ValueError as error:
        return StoredFile(path, "foreign" if isinstance(error, ForeignEntryError) else "damaged", str(error), text)
    if all(f"{stem}.{earlier}.json" in names for earlier in range(number)):
        return StoredFile(path, "good", "", text, entry)
    return StoredFile(path, "hidden", "a lower number is missing, and readers stop there", text, entry)


def plan_pruning(files: Sequence[StoredFile], unwanted: Callable[[Entry], str | None]) -> list[Action]:
    """Plans the deletions, and renumbers what stays. `unwanted` gives the reason to delete a good entry, or None."""
    by_key = itertools.groupby(files, lambda file: _stem_and_number(file.path.name)[0])
    return [action for _, entries in by_key for action in _plan_key(list(entries), unwanted)]


def _plan_key(entries: list[StoredFile], unwanted: Callable[[Entry], str | None]) -> Iterator[Action]:
    # What cannot be read cannot be moved down either, so nothing may open a gap before it.
    is_frozen = any(file.state == "unreadable" for file in entries)
    taken = set()
    for file in entries:
        is_broken = file.state in ("damaged", "abandoned")
        reason = file.reason if is_broken else unwanted(file.entry) if file.entry else None
        stem, number = _stem_and_number(file.path.name)
        free = next(each for each in itertools.count() if each not in taken)
        if reason and is_frozen:
            yield Action("keep", file, f"{reason}; but a gap could hide an entry that cannot be read")
        elif reason:
            yield Action("delete", file, reason)
            continue
        elif file.entry and free < number and not is_frozen:
            yield Action("renumber", file, "to leave no gap", file.path.with_name(f"{stem}.{free}.json"))
            number = free
        taken.add(number)


def apply(action: Action) -> Action:
    """Performs an action and returns what was done. A file that another process has changed is left alone."""
    path, text = action.file.path, action.file.text
    if action.verb == "keep":
        return action
    if action.target:
        # The number that was planned is taken if a search has just used it, or a file could not be deleted.
        (stem, lowest), own = _stem_and_number(action.target.name), _stem_and_number(path.name)[1]
        targets = (path.with_name(f"{stem}.{number}.json") for number in range(lowest, own))
        try:
            action = replace(action, target=next((each for each in targets if store.copy_if_free(text, each)), None))
        except OSError as error:
            return replace(action, failure=str(error.strerror))
        if not action.target:
            return replace(action, verb="keep", reason="no lower number is free")
    if path.match(DRAFT_FOLDERS):
        shutil.rmtree(path, ignore_errors=True)
    else:
        store.remove_if_unchanged(path, text)
    return replace(action, failure="it is read-only, or was written again") if os.path.lexists(path) else action
