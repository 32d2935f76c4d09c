"""This module loads and checks what `diff` compares: saved search reports, or cuDNN logs."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pycudnn import Problem, SearchResult, _workloads
from pycudnn._engine.search.entry import parse_result
from pycudnn._workloads import Workload, describe, printable, problem_from_fields
from pycudnn._workloads.reports import FORMAT
from pycudnn.cli._findings import is_usable, last_run
from pycudnn.errors import ArgumentError

_MOST_BYTES = 1 << 30
# No kernel takes a picosecond or a month. The bounds keep ratios finite.
_LEAST_US, _MOST_US = 1e-6, 1e12
_KINDS = {str: "text", bool: "true or false", dict: "an object", list: "a list"}


@dataclass(frozen=True)
class SavedSearch:
    candidates: list[SearchResult]
    # Those of "best", "heuristic" and "ran" that the report has.
    roles: dict[str, SearchResult]
    failure: str


@dataclass(frozen=True)
class SavedReport:
    file: str
    device: str
    timed: bool
    versions: dict[str, Any]
    options: dict[str, Any]
    searches: dict[Problem, SavedSearch]
    # Whether it is a recording, which shows only what ran.
    is_log: bool = False
    warnings: tuple[str, ...] = ()


def load_pair(before: str, after: str) -> tuple[SavedReport, SavedReport]:
    """Loads both files. If one is a log, a report is read as the log that it was made from."""
    files = before, after
    workloads = [_as_workload(file) for file in files]
    if any(isinstance(each, Workload) and not each.is_report for each in workloads):
        old, new = map(_as_log, files, workloads)
    else:
        old, new = map(_load, files, workloads)
    return old, new


def _as_workload(file: str) -> Workload | ArgumentError:
    # A report is read twice, which a pipe does not allow.
    if not os.path.isfile(file):  # noqa: PTH113 - Path.is_file can raise.
        return ArgumentError(f"{printable(file)}: a log must be a regular file that exists")
    try:
        return _workloads.read(file)
    except ArgumentError as error:
        return error


def _as_log(file: str, workload: Workload | ArgumentError) -> SavedReport:
    if isinstance(workload, ArgumentError):
        raise workload
    if not any(item.ran for item in workload.items):
        raise ArgumentError(
            f"{printable(file)}: this {workload.kind} does not show which engines ran; a cuDNN log does"
        )
    searches = {}
    for item in workload.items:
        roles = {}
        if name := last_run(item):
            roles["ran"] = SearchResult(name, name.partition(":")[0], None, 0, False, "ok", "")
        searches[item.problem] = SavedSearch([], roles, "")
    versions = {"cudnn": ", ".join(workload.cudnn_versions) or None}
    return SavedReport(file, ", ".join(workload.gpus), False, versions, {}, searches, True, workload.warnings)


def _load(file: str, as_workload: Workload | ArgumentError) -> SavedReport:
    try:
        with Path(file).open("rb") as stream:
            text = stream.read(_MOST_BYTES + 1)
        if len(text) > _MOST_BYTES:
            raise ValueError("it is larger than 1 GiB")
        return _report(file, json.loads(text))
    except OSError as error:
        cause = f"it cannot be read: {error.strerror}"
    except (json.JSONDecodeError, UnicodeError) as error:
        cause = f"it is not the JSON of `pycudnn search --json`: {error}"
        if isinstance(as_workload, ArgumentError):
            raise ArgumentError(f"{as_workload}; and {printable(cause)}") from None
    except RecursionError:
        cause = "it is nested too deeply"
    except ValueError as error:
        cause = str(error)
    raise ArgumentError(f"{printable(file)}: {printable(cause)}")


def _report(file: str, content: Any) -> SavedReport:
    if not isinstance(content, dict) or "searches" not in content:
        raise ValueError("it is not a report of `pycudnn search --json`: it has no 'searches'")
    if (found := content.get("format")) != FORMAT or isinstance(found, bool):
        raise ValueError(f"its format is {found!r}; this pycudnn reads format {FORMAT}")
    searches: dict[Problem, SavedSearch] = {}
    for index, fields in enumerate(_field(content, "searches", list)):
        try:
            problem = problem_from_fields(_field(fields, "problem", dict))
            if problem in searches:
                raise ValueError(f"{describe(problem)} comes a second time")
            searches[problem] = _search(fields)
        except ValueError as error:
            raise ValueError(f"searches[{index}]: {error}") from None
    versions, options = (_flat(content, name) for name in ("versions", "options"))
    return SavedReport(
        file, _field(content, "device", str), _field(content, "timed", bool), versions, options, searches
    )


def _search(fields: dict[str, Any]) -> SavedSearch:
    candidates = [_result(each) for each in _field(fields, "candidates", list)]
    usable = sorted(filter(is_usable, candidates), key=lambda each: each.time_us or _MOST_US)
    roles = {"best": usable[0]} if usable else {}
    roles |= {role: _result(fields[role]) for role in ("heuristic", "ran") if fields.get(role) is not None}
    return SavedSearch(candidates, roles, _field({"failure": ""} | fields, "failure", str))


def _result(fields: Any) -> SearchResult:
    result = parse_result(fields)
    if result.time_us is not None and not _LEAST_US <= result.time_us < _MOST_US:
        raise ValueError(f"{result.name!r} has the impossible time_us={result.time_us}")
    return result


def _flat(content: dict[str, Any], name: str) -> dict[str, Any]:
    values: dict[str, Any] = _field(content, name, dict)
    if not all(isinstance(value, str | int | None) for value in values.values()):
        raise ValueError(f"{name!r} must hold only text, whole numbers, true, false and null")
    return values


def _field(fields: Any, name: str, kind: type) -> Any:
    if not isinstance(fields, dict) or not isinstance(fields.get(name), kind):
        raise ValueError(f"{name!r} must be {_KINDS[kind]}")
    return fields[name]
