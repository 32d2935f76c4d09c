"""Says what a store's entry is found by, and what else it records of its search."""

import json
import os
from functools import cache
from typing import Any, NamedTuple

from pycudnn._engine.family import FAMILIES
from pycudnn._engine.operation import Tunable
from pycudnn._gpu import nvrtc
from pycudnn._gpu.device import Device
from pycudnn.cudnn._library import library
from pycudnn.errors import Error, UnavailableError
from pycudnn.options import Options

# The part of a description that is in the key as it stands.
_SETTING = ("deterministic", "NVIDIA_TF32_OVERRIDE", "gpu", "cudnn", "nvrtc")
# Entries that were written before families had versions record this hash of the sources. It means version 1 of each.
VERSION_1_HASH = "528cc52236af75b5"


class Subject(NamedTuple):
    """Says what was searched. Both parts are as they come back from JSON."""

    # Only what can change the ranking. An entry itself sees to the workspace limit, verification and our kernels.
    key: dict[str, Any]
    description: dict[str, Any]


def subject_of(operation: Tunable, options: Options, device: Device) -> Subject:
    description = {
        **operation.description(options),
        "deterministic": options.deterministic,
        "allow_tf32": options.allow_tf32,
        **({} if options.allow_banded else {"allow_banded": False}),
        "NVIDIA_TF32_OVERRIDE": os.environ.get("NVIDIA_TF32_OVERRIDE"),
        "gpu": gpu_model(device),
        **versions(),
        "kernels": " ".join(_family_versions().values()),
    }
    return Subject(*json.loads(json.dumps([_key(operation, options, description), description])))


def key_of_format_1(kind: type[Tunable], description: dict[str, Any]) -> dict[str, Any] | None:
    """Returns today's key for an entry of format 1, or None if that describes another kind of operation."""
    try:
        # Its search obeyed no errata file.
        return _key(*kind.from_description(description), description) | {"errata": []}
    except (AttributeError, Error, KeyError, TypeError, ValueError):
        return None


def _key(operation: Tunable, options: Options, description: dict[str, Any]) -> dict[str, Any]:
    return operation.store_key(options) | {name: description[name] for name in _SETTING}


def gpu_model(device: Device) -> list[Any]:
    return [device.limits.name, device.limits.arch, device.limits.multiprocessors]


@cache
def versions() -> dict[str, Any]:
    try:
        cudnn = [str(library()), library().cudnnGetCudartVersion()]
    except UnavailableError:
        cudnn = None
    return {"cudnn": cudnn, "nvrtc": list(nvrtc.version())}


def outdated_families(description: dict[str, Any]) -> set[str]:
    """Returns the families of ours whose version today is not the one that a description records."""
    kernels = description.get("kernels")
    recorded = ("depthwise.1 grouped.1" if kernels == VERSION_1_HASH else str(kernels)).split()
    return {family for family, version in _family_versions().items() if version not in recorded}


def _family_versions() -> dict[str, str]:
    return {name: f"{name}.{each.version}" for name, each in sorted(FAMILIES.items()) if not each.is_library}
