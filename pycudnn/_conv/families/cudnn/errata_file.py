"""Reads the file that $CUDNN_ERRATA_JSON_FILE names, whose rules keep PyTorch from running some of cuDNN's engines.

cuDNN's C++ frontend defines the format. PyTorch matches a rule against a plan's tag, whatever the shapes.
"""

import json
import os
import sys
import warnings
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from pycudnn._core import checks
from pycudnn._core.cache import Cache
from pycudnn.cudnn import version
from pycudnn.errors import ArgumentError

VARIABLE = "CUDNN_ERRATA_JSON_FILE"
OPERATIONS = {"forward": "ConvFwd", "backward_data": "ConvBwdData", "backward_filter": "ConvBwdFilter"}
_NO_END = -1

# (type, value), in ascending order.
Knobs = Sequence[tuple[int, int]]

_files = Cache[tuple["Rule", ...]](16, "errata files")


class Rule(NamedTuple):
    """A rule blocks one engine. Its fields are named as in the file."""

    rule_id: Any
    operation: str
    engine: int
    # Pieces of text that the tag must all hold.
    knob: tuple[str, ...]
    cudnn_version_start: int
    cudnn_version_end: int

    def matches(self, direction: str, engine: int, knobs: Knobs) -> bool:
        tag = f"{OPERATIONS[direction]}_eng{engine}" + "".join(f"_k{kind}={value}" for kind, value in knobs)
        is_same_engine = (self.operation, self.engine) == (OPERATIONS[direction], engine)
        return is_same_engine and all(piece in tag for piece in self.knob)

    def holds_for(self, version_number: int) -> bool:
        has_ended = _NO_END < self.cudnn_version_end <= version_number
        return self.cudnn_version_start <= version_number and not has_ended


def narrowest_rule(rule_id: str, direction: str, engine: int, knobs: Knobs) -> Rule:
    """Returns a rule for these knobs and this cuDNN alone."""
    # The underscore keeps k2=1 from matching k2=15. None follows the last knob of a tag.
    pieces = tuple(f"k{kind}={value}" + "_" * (place < len(knobs)) for place, (kind, value) in enumerate(knobs, 1))
    numbers = _version_numbers()
    return Rule(rule_id, OPERATIONS[direction], engine, pieces, min(numbers), max(numbers) + 1)


def text_of(rules: Iterable[Rule]) -> str:
    return json.dumps({"version": 1, "rules": [rule._asdict() for rule in rules]}, indent=1) + "\n"


def named_rules() -> tuple[Rule, ...]:
    """Returns all the rules in the file. Like PyTorch, it reads the file once."""
    name = os.environ.get(VARIABLE)
    return _files.get_or_build(name, partial(_read, name)) if name else ()


def rules_in_force(direction: str) -> list[Rule]:
    rules = (rule for rule in named_rules() if rule.operation == OPERATIONS[direction])
    return [rule for rule in rules if any(map(rule.holds_for, _version_numbers()))]


def _version_numbers() -> list[int]:
    """Returns the versions of the loaded cuDNN and of the one that torch was compiled with, which torch compares."""
    versions = [version()]
    if "torch" in sys.modules:
        from pycudnn._core.torch_private import compiled_cudnn_version

        versions += filter(None, [compiled_cudnn_version()])
    return [major * (10000 if major >= 9 else 1000) + minor * 100 + patch for major, minor, patch in versions]


def _read(name: str) -> tuple[Rule, ...]:
    try:
        return tuple(map(_rule, json.loads(Path(name).read_bytes())["rules"]))
    except OSError as error:
        # PyTorch goes on without a word.
        warnings.warn(f"{VARIABLE}={name!r} blocks nothing: {error.strerror}", RuntimeWarning, stacklevel=1)
        return ()
    except KeyError as error:
        raise ArgumentError(f"{VARIABLE}={name!r} is not an errata file: it lacks {error}") from None
    except (RecursionError, TypeError, ValueError) as error:
        raise ArgumentError(f"{VARIABLE}={name!r} is not an errata file: {error}") from None


def _rule(fields: Any) -> Rule:
    engine = checks.integer("engine", fields["engine"], low=-1)
    knob = fields.get("knob") or []
    pieces = tuple(knob) if isinstance(knob, list) else (knob,)
    if not all(isinstance(each, str) for each in (fields["operation"], *pieces)):
        raise TypeError("a rule's operation and knobs must be text")
    start = checks.integer("cudnn_version_start", fields.get("cudnn_version_start", 0))
    end = checks.integer("cudnn_version_end", fields.get("cudnn_version_end", _NO_END), low=_NO_END)
    return Rule(fields.get("rule_id", ""), fields["operation"], engine, pieces, start, end)
