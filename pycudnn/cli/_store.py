"""`pycudnn store` lists, checks and prunes a folder of search results."""

import os
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from pycudnn._conv.operation import described_problem, w_layout_matters
from pycudnn._cuda import driver
from pycudnn._display import units
from pycudnn._display.text import Table, print_table, say
from pycudnn._engine.search.entry import Entry
from pycudnn._engine.search.store_key import gpu_model, versions
from pycudnn._gpu.gpu import gpu
from pycudnn._workloads import describe
from pycudnn.cli import _formatting, _store_files
from pycudnn.cli._json import JsonFlag, print_json
from pycudnn.cli._report import result_data
from pycudnn.errors import ArgumentError, UnavailableError

LIST_EXAMPLE = "pycudnn store list tuning"
CHECK_EXAMPLE = "pycudnn store check tuning"
PRUNE_EXAMPLE = "pycudnn store prune tuning --other-versions --dry-run"
_FORMAT = 1
_FAULTS = ("hidden", "damaged", "unreadable")

_Folder = Annotated[str | None, Argument(help="The store. Default: $PYCUDNN_STORE.", metavar="DIR")]


def list_entries(folder: _Folder = None, as_json: JsonFlag = False) -> None:
    """Show each entry: its problem, its winner, and the GPU and versions that it is for."""
    path = _named(folder)
    files = _store_files.scan(path)
    entries = [file.entry for file in files if file.entry and file.state == "good"]
    others = [file for file in files if file.state != "good"]
    if as_json:
        listed = {"entries": list(map(_entry_data, entries)), "other_files": list(map(_file_data, others))}
        print_json({"format": _FORMAT, "store": str(path), **listed})
        return
    for setting in sorted(set(map(_setting, entries))):
        say(setting, "bold")
        rows = sorted((_row(entry) for entry in entries if _setting(entry) == setting), key=lambda row: row[2:])
        print_table(Table(("time", "limit", "pass", "options", "winner"), rows, 2).without_empty_columns())
        say()
    hint = f", and {units.counted(len(others), 'other file')}: see `pycudnn store check`" if others else ""
    say(f"{units.counted(len(entries), 'entry', 'entries')} in {path}{hint}")


def check(folder: _Folder = None, as_json: JsonFlag = False) -> None:
    """Read every file. Exits with 1 if an entry is damaged, unreadable, or hidden behind a gap in the numbers."""
    path = _named(folder)
    files = _store_files.scan(path)
    ok = not any(file.state in _FAULTS for file in files)
    if as_json:
        print_json({"format": _FORMAT, "store": str(path), "ok": ok, "files": list(map(_file_data, files))})
    else:
        for file in files:
            if file.state != "good":
                say(f"{file.state}: {file.path.name}: {file.reason}", "red" if file.state in _FAULTS else None)
        counts = Counter({"good": 0})
        counts.update(file.state for file in files)
        hint = "; `pycudnn store prune` mends that" if counts["damaged"] or counts["hidden"] else ""
        say(f"{path}: {', '.join(f'{count} {state}' for state, count in counts.items())}{hint}", "bold")
    raise Exit(0 if ok else 1)


def prune(
    folder: _Folder = None,
    other_versions: Annotated[
        bool, Option("--other-versions", help="Also delete entries that these versions cannot use.")
    ] = False,
    other_gpus: Annotated[bool, Option("--other-gpus", help="Also delete entries for GPUs not seen here.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Say what would be done, and change nothing.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Delete damaged entries and abandoned drafts, and close gaps in the numbers. Other files are left alone."""
    path = _named(folder)
    current = _current_versions() if other_versions else {}
    models = _visible_models() if other_gpus else None

    def unwanted(entry: Entry) -> str | None:
        differing = [name for name, value in current.items() if entry.description.get(name) != value]
        if current and entry.without_outdated().results[:1] != entry.results[:1]:
            differing.append("kernels")
        if differing:
            return f"it is for another version of {' and '.join(differing)}"
        return "it is for another GPU" if models is not None and entry.description.get("gpu") not in models else None

    planned = _store_files.plan_pruning(_store_files.scan(path), unwanted)
    actions = planned if dry_run else list(map(_store_files.apply, planned))
    if as_json:
        listed = list(map(_action_data, actions))
        print_json({"format": _FORMAT, "store": str(path), "dry_run": dry_run, "actions": listed})
    else:
        _print_actions(actions)
        counts = Counter(action.verb for action in actions if not action.failure)
        outcome = f"{counts['delete']} deleted, {counts['renumber']} renumbered"
        say(f"{path}: nothing was changed; a real run leaves {outcome}" if dry_run else f"{path}: {outcome}", "bold")
    raise Exit(1 if any(action.failure for action in actions) else 0)


def _print_actions(actions: list[_store_files.Action]) -> None:
    for action in actions:
        what = f"{action.verb} {action.file.path.name}" + (f" as {action.target.name}" if action.target else "")
        if action.failure:
            say(f"could not {what}: {action.failure}", "red")
        else:
            say(f"{what}: {action.reason}")


def _named(folder: str | None) -> Path:
    if not (name := os.environ.get("PYCUDNN_STORE") if folder is None else folder):
        raise ArgumentError("name the store's folder, or set $PYCUDNN_STORE")
    return Path(os.path.expanduser(name))  # noqa: PTH111 - Path.expanduser raises for an unknown user.


def _current_versions() -> dict[str, Any]:
    """Returns the installed versions. It raises if one is missing, or every entry would be pruned."""
    try:
        if (current := versions())["cudnn"] is None:
            raise UnavailableError("cuDNN cannot be loaded")
    except UnavailableError as error:
        raise ArgumentError(f"--other-versions needs cuDNN and NVRTC to compare with: {error}") from None
    return current


def _visible_models() -> list[list[Any]]:
    try:
        return [gpu_model(gpu(index)) for index in range(driver.call("cuDeviceGetCount"))]
    except UnavailableError as error:
        raise ArgumentError(f"--other-gpus needs a GPU to compare with: {error}") from None


def _setting(entry: Entry) -> str:
    def first(name: str) -> Any:
        value = entry.description.get(name)
        return value[0] if isinstance(value, list) and value else value

    nvrtc = entry.description.get("nvrtc")
    found = {"cudnn": first("cudnn"), "nvrtc": ".".join(map(str, nvrtc)) if isinstance(nvrtc, list) else nvrtc}
    return f"{_formatting.setting(str(first('gpu')), found)}, kernels {first('kernels')}"


def _row(entry: Entry) -> tuple[str, ...]:
    try:
        problem = described_problem(entry.description)
        title = describe(problem if w_layout_matters(problem) else replace(problem, w_layout=None))
    except (AttributeError, KeyError, TypeError, ValueError):
        title = f"{entry.path.name}, whose problem this pycudnn does not know"
    options = [name for name in ("deterministic", "allow_tf32") if entry.description.get(name)]
    options += ["verified"] * entry.verified
    if isinstance(pins := entry.description.get("algorithm"), list):
        options += dict.fromkeys(f"only {pin}" for pin in pins if pin)
    time_us, winner = (entry.results[0].time_us, entry.results[0].name) if entry.results else (None, "")
    return units.duration(time_us), units.size(entry.workspace_limit), title, ", ".join(options), winner


def _entry_data(entry: Entry) -> dict[str, Any]:
    return {
        "file": entry.path.name,
        "key": entry.description,
        "workspace_limit": entry.workspace_limit,
        "verified": entry.verified,
        "best": result_data(next(iter(entry.results), None)),
    }


def _file_data(file: _store_files.StoredFile) -> dict[str, Any]:
    return {"file": file.path.name, "state": file.state, "reason": file.reason}


def _action_data(action: _store_files.Action) -> dict[str, Any]:
    return {
        "action": action.verb,
        "file": action.file.path.name,
        "to": action.target.name if action.target else None,
        "reason": action.reason,
        "failure": action.failure,
    }
