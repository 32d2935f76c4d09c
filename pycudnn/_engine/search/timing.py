"""Times candidates on scratch operands."""

import itertools
import statistics
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

from pycudnn._core.dtypes import ITEMSIZE
from pycudnn._core.operands import MAX_ALIGNMENT, Access, Operand, Operands
from pycudnn._core.strides import ceil_div, round_up
from pycudnn._engine.operation import Operation
from pycudnn._engine.search.result import Trial, tried
from pycudnn._engine.search.testbed import Testbed
from pycudnn._gpu.launch.elementwise import epilogue, fill_random
from pycudnn._gpu.launch.program import Program
from pycudnn._gpu.launch.replay import Replay, is_plain
from pycudnn._gpu.timer import timer

_MOST_OPERAND_SETS = 16
# One run is a rough measure: a candidate stays in the race within this factor and margin of the best.
_FINALIST_FACTOR = 1.25
_FINALIST_MARGIN_US = 3.0
# A first run may pay for loading its code, but not this much.
_SURELY_SLOW_US = 2000.0
# A time is stable once three replays in a row agree within this share.
_STABLE = 0.02
_MOST_REPLAYS = 12

# Two searches at once would time each other.
_one_at_a_time = threading.Lock()


class Time(NamedTuple):
    us: float
    spread_us: float | None


def timed(
    trials: Sequence[Trial], operation: Operation, testbed: Testbed, out_of_time: Callable[[], bool]
) -> list[Trial]:
    """Runs each usable candidate once, and then measures those near the best properly, the most promising first."""
    trials = list(trials)
    untimed = [index for index, trial in enumerate(trials) if trial.program and trial.result.time_us is None]
    if not untimed:
        return trials

    def times() -> dict[int, float]:
        return {index: us for index, trial in enumerate(trials) if (us := trial.result.time_us) is not None}

    def measure(indices: Sequence[int], method: Callable[[Program], Time]) -> None:
        for index in itertools.takewhile(lambda _: not (out_of_time() and times()), indices):
            trials[index] = tried(trials[index], lambda trial, program: trial.timed(*method(program)))

    with _one_at_a_time:
        stopwatch = Stopwatch(operation.operands, operation.alignment, testbed)
        measure(untimed, stopwatch.roughly)
        rough = times()
        cutoff = min(rough.values(), default=0.0) * _FINALIST_FACTOR + _FINALIST_MARGIN_US
        finalists = (index for index in untimed if index in rough and rough[index] <= cutoff)
        measure(sorted(finalists, key=rough.__getitem__), stopwatch.precisely)
    return trials


def copy_time(operation: Operation, testbed: Testbed) -> float:
    """Returns the microseconds that it takes just to move the operation's bytes, which is about the least possible."""
    words = max(operation.operands.nbytes // 8, 1)
    source = Operand("source", (words,), "float32")
    target = source._replace(name="target", access=Access.WRITE)
    copy = epilogue(target, MAX_ALIGNMENT, testbed.gpu, source.name)
    with _one_at_a_time:
        return Stopwatch(Operands.of([source, target]), MAX_ALIGNMENT, testbed).precisely(copy).us


class Stopwatch:
    """Rotates through enough sets of random operands that no run finds its data in the L2 cache."""

    def __init__(self, operands: Operands, alignment: int, testbed: Testbed) -> None:
        self._names, self._testbed = tuple(operands), testbed
        self._beta = 0.5 if operands.accumulates else 0.0
        self._is_plain = is_plain(operands, dict.fromkeys(operands, alignment), 1.0, self._beta)
        self._sets = min(ceil_div(3 * testbed.gpu.limits.l2_bytes, operands.nbytes), _MOST_OPERAND_SETS)
        self._owners = []
        columns = []
        for seed, operand in enumerate(operands.values()):
            itemsize, pitch = ITEMSIZE[operand.dtype], round_up(operand.nbytes + MAX_ALIGNMENT, 256)
            address, owner = testbed.allocate(self._sets * pitch)
            self._owners.append(owner)
            testbed.run(fill_random(self._sets * pitch // itemsize, operand.dtype, seed, testbed.gpu), target=address)
            # Operands are aligned no better than promised.
            first = address + max(alignment, itemsize) % MAX_ALIGNMENT
            columns.append(range(first, first + self._sets * pitch, pitch))
        self._rotation = itertools.cycle(zip(*columns, strict=True))

    def roughly(self, program: Program) -> Time:
        first = self._microseconds(program, runs=1, most_replays=1)
        return first if first.us > _SURELY_SLOW_US else self._microseconds(program, runs=1, most_replays=1)

    def precisely(self, program: Program) -> Time:
        return self._microseconds(program, max(self._sets, 2), _MOST_REPLAYS)

    def _microseconds(self, program: Program, runs: int, most_replays: int) -> Time:
        gpu, stream, allocate = self._testbed
        workspace, _owner = allocate(program.workspace_bytes)
        run = Replay(program, self._names, gpu, self._is_plain)

        def enqueue(timed_stream: int) -> None:
            for addresses in itertools.islice(self._rotation, runs):
                run(addresses, workspace, timed_stream, 1.0, self._beta, False)

        times: list[float] = []
        with timer(enqueue, gpu, stream) as replay:
            while len(times) < most_replays and not _is_stable(times):
                times.append(replay())
        spread = (max(times[-3:]) - min(times[-3:])) / runs if len(times) > 1 else None
        return Time(statistics.median(times[-5:]) / runs, spread)


def _is_stable(times: Sequence[float]) -> bool:
    return len(times) >= 3 and max(times[-3:]) <= min(times[-3:]) * (1 + _STABLE)
