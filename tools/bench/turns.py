"""Prepares cases in processes side by side, and then gives each the GPU to itself."""

from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from os import sched_getaffinity
from typing import Any, TypeVar

Case = TypeVar("Case")
Ready = TypeVar("Ready")
Result = TypeVar("Result")

# Each holds a CUDA context.
_MOST_PROCESSES = 16


def shares_of(cases: Sequence[Case]) -> list[Sequence[Case]]:
    """Deals the cases out, one share to each core."""
    count = min(len(sched_getaffinity(0)), _MOST_PROCESSES, len(cases))
    return [cases[index::count] for index in range(count)]


def in_turns(
    cases: Sequence[tuple[Any, ...]], warm_up: Callable[..., Ready], measure: Callable[[Ready], Result]
) -> list[Result]:
    """Each case has a process. All warm up at once, which is mostly compiling, and are then measured one at a time."""
    context = get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(len(cases), context) as pool:
        return list(pool.map(partial(_in_turn, warm_up, measure, manager.Barrier(len(cases)), manager.Lock()), cases))


def _in_turn(
    warm_up: Callable[..., Ready], measure: Callable[[Ready], Result], all_warm: Any, turn: Any, case: tuple[Any, ...]
) -> Result:
    try:
        ready = warm_up(*case)
        print(*case, "is warm", flush=True)
    finally:
        if all_warm.wait() == 0:
            print("timing begins", flush=True)
    with turn:
        return measure(ready)
