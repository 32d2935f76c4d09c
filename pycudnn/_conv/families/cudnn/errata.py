"""Lists the cuDNN engines and algorithms that are known to give wrong results or to crash, or that the user blocks.

libcudnn filters none of them out. PyTorch keeps a list of its own, which is the source of most of `ERRATA`.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from pycudnn import cudnn
from pycudnn._conv.families import matmul
from pycudnn._conv.families.cudnn import errata_file
from pycudnn._conv.task import Task
from pycudnn._engine.candidate import Objection, Reason
from pycudnn.problem import PASSES

_FOREVER = (999,)


class Erratum(NamedTuple):
    # A graph engine's index, a fixed-function algorithm's name, or None for all of cuDNN.
    culprit: int | str | None
    directions: tuple[str, ...]
    since: tuple[int, ...]
    fixed_in: tuple[int, ...]
    reason: str
    arch: int | None = None
    affects: Callable[[Task], bool] = lambda task: True
    is_in_cublas: bool = False


def _is_3d(task: Task) -> bool:
    return len(task.axes) == 3


def _is_strided(task: Task) -> bool:
    return any(axis.stride > 1 for axis in task.axes)


def _is_huge_channels_last_depthwise(task: Task) -> bool:
    return task.channels_last and 1 < task.groups == task.x_channels and max(task.x.size, task.y.size) >= 2**31


_NEEDS_NEWER_CUBLAS = f"{matmul.FAULT}, and cuDNN does not say which it loaded"

ERRATA = (
    Erratum(23, ("forward",), (9, 8), (9, 15), "wrong 3-D results (pytorch#163539)", affects=_is_3d),
    Erratum(23, ("backward_data",), (8,), _FOREVER, "on PyTorch's block list for 3-D", affects=_is_3d),
    Erratum(5, ("forward",), (9, 23, 1), (9, 24), "on PyTorch's block list (pytorch#188288)"),
    Erratum(58, ("forward",), (9, 23), _FOREVER, _NEEDS_NEWER_CUBLAS, arch=matmul.FAULTY_ARCH, is_in_cublas=True),
    Erratum(63, PASSES[1:], (9, 23), _FOREVER, _NEEDS_NEWER_CUBLAS, arch=matmul.FAULTY_ARCH, is_in_cublas=True),
    Erratum(
        None,
        PASSES,
        (9, 10, 1),
        (9, 15),
        "PyTorch avoids channels-last depthwise convolution past 2^31 elements",
        affects=_is_huge_channels_last_depthwise,
    ),
    *(
        Erratum(name, ("backward_data",), (0,), (7, 5), "wrong strided data gradients", affects=_is_strided)
        for name in ("fft", "fft_tiling")
    ),
)


def objection(culprit: int | str | None, task: Task, version: tuple[int, ...], arch: int) -> Objection | None:
    for erratum in ERRATA:
        if (
            erratum.culprit in (None, culprit)
            and task.direction in erratum.directions
            and erratum.since <= version < erratum.fixed_in
            and erratum.arch in (None, arch)
            and erratum.affects(task)
        ):
            detail = f"known to be bad in cuDNN {'.'.join(map(str, version))}: {erratum.reason}"
            return Objection(Reason.BLOCKED, detail)
    return None


def objection_to_fused(task: Task, version: tuple[int, ...], arch: int, calls_cublas: bool) -> Objection | None:
    """Objects if any engine is blocked for this pass, since a fused graph numbers its engines in another way."""
    known = _objection_to_any((each for each in ERRATA if calls_cublas or not each.is_in_cublas), task, version, arch)
    return known or users_objection_to_unseen_engine(task.direction)


def objection_to_fixed(algorithm: str, task: Task, version: tuple[int, ...], arch: int) -> Objection | None:
    """Returns why a fixed-function algorithm is blocked, if it is.

    cuDNN may hand a 1x1 filter to cuBLAS, whose fault would end the process even during a verification.
    """
    in_cublas = (each for each in ERRATA if each.is_in_cublas and task.taps == 1)
    return (
        objection(algorithm, task, version, arch)
        or _objection_to_any(in_cublas, task, version, arch)
        or users_objection_to_unseen_engine(task.direction)
    )


def may_hide_blocked_engine(task: Task, version: tuple[int, ...], arch: int) -> bool:
    """Returns whether a fixed-function algorithm may run a blocked engine. cuDNN does not show which it picks."""
    return _objection_to_any(ERRATA, task, version, arch) is not None


def _objection_to_any(errata: Iterable[Erratum], task: Task, version: tuple[int, ...], arch: int) -> Objection | None:
    engines = (each.culprit for each in errata if not isinstance(each.culprit, str))
    return next(filter(None, (objection(engine, task, version, arch) for engine in engines)), None)


def users_objection_to_engine(direction: str, engine: int, knobs: errata_file.Knobs) -> Objection | None:
    for rule in errata_file.rules_in_force(direction):
        if rule.matches(direction, engine, knobs):
            return Objection(Reason.BLOCKED, f"${errata_file.VARIABLE} blocks it, by the rule {rule.rule_id!r}")
    return None


def users_objection_to_unseen_engine(direction: str) -> Objection | None:
    if cudnn.version() < (8,) or not errata_file.rules_in_force(direction):
        return None
    return Objection(Reason.BLOCKED, f"cuDNN might run an engine behind it that ${errata_file.VARIABLE} blocks")
