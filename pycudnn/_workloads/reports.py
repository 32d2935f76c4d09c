"""This module has what the writers of a search report share with its readers."""

from collections.abc import Callable
from typing import Any

import pycudnn
from pycudnn._gpu import nvrtc
from pycudnn._workloads.workload import Item
from pycudnn.errors import UnavailableError
from pycudnn.problem import arguments_of

FORMAT = 1


def versions() -> dict[str, str | None]:
    return {"pycudnn": pycudnn.__version__, "cudnn": _version(pycudnn.cudnn.version), "nvrtc": _version(nvrtc.version)}


def item_data(item: Item) -> dict[str, Any]:
    return {"problem": arguments_of(item.problem), "count": item.count, "label": item.label}


def _version(read: Callable[[], tuple[int, ...]]) -> str | None:
    try:
        return ".".join(map(str, read()))
    except UnavailableError:
        return None
