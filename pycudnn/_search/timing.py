"""Times candidates on scratch operands."""

import itertools
import statistics
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

from pycudnn._dtypes import ITEMSIZE
from pycudnn._runtime.timer import replayer
from pycudnn._search.bench import Bench
from pycudnn._search.result import Trial, tried
from pycudnn._steps.elementwise import epilogue, fill_random
from pycudnn._steps.executable import Executable
from pycudnn._strides import ceil_div, round_up
from pycudnn._task import MAX_ALIGNMENT, Tensor, problem_operands
from pycudnn.problem import Problem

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


def timed(trials: Sequence[Trial], problem: Problem, bench: Bench, out_of_time: Callable[[], bool]) -> list[Trial]:
    """Each usable candidate runs once; those near the best are then measured properly, the most promising first."""
    trials = list(trials)
    untimed = [index for index, trial in enumerate(trials) if trial.executable and trial.result.time_us is None]
    if not untimed:
        return trials

    def times() -> dict[int, float]:
        return {index: us for index, trial in enumerate(trials) if (us := trial.result.time_us) is not None}

    def measure(indices: Sequence[int], method: Callable[[Executable], Time]) -> None:
        for index in itertools.takewhile(lambda _: not (out_of_time() and times()), indices):
            trials[index] = tried(trials[index], lambda trial, executable: trial.timed(*method(executable)))

    with _one_at_a_time:
        stopwatch = Stopwatch.of(problem, bench)
        measure(untimed, stopwatch.roughly)
        rough = times()
        cutoff = min(rough.values(), default=0.0) * _FINALIST_FACTOR + _FINALIST_MARGIN_US
        finalists = (index for index in untimed if index in rough and rough[index] <= cutoff)
        measure(sorted(finalists, key=rough.__getitem__), stopwatch.precisely)
    return trials


def copy_time(problem: Problem, bench: Bench) -> float:
    """Microseconds for an elementwise kernel that moves the problem's bytes: about the least that it can take."""
    half = Tensor((max(sum(tensor.nbytes for tensor in _tensors(problem)) // 8, 1),), "float32")
    launch = epilogue(half, MAX_ALIGNMENT, bench.gpu)
    copy = Executable(lambda at, _workspace, stream, *_scales: launch(stream, (at[0], 0, at[1], 1.0, 0.0, 0.0)))
    with _one_at_a_time:
        return Stopwatch([half, half], bench).precisely(copy).us


def _tensors(problem: Problem) -> list[Tensor]:
    inputs, outputs = problem_operands(problem)
    return [*inputs.values(), *outputs.values()]


class Stopwatch:
    """Rotates through enough sets of random operands that no run finds its data in the L2 cache."""

    def __init__(
        self, tensors: Sequence[Tensor], bench: Bench, alignment: int = MAX_ALIGNMENT, beta: float = 0.0
    ) -> None:
        self._bench, self._beta = bench, beta
        set_bytes = sum(tensor.nbytes for tensor in tensors)
        self._sets = min(ceil_div(3 * bench.gpu.limits.l2_bytes, set_bytes), _MOST_OPERAND_SETS)
        self._owners = []
        columns = []
        for seed, tensor in enumerate(tensors):
            itemsize, pitch = ITEMSIZE[tensor.dtype], round_up(tensor.nbytes + MAX_ALIGNMENT, 256)
            address, owner = bench.allocate(self._sets * pitch)
            self._owners.append(owner)
            fill_random(address, self._sets * pitch // itemsize, tensor.dtype, seed, bench.gpu, bench.stream)
            # Operands are aligned no better than promised.
            first = address + max(alignment, itemsize) % MAX_ALIGNMENT
            columns.append(range(first, first + self._sets * pitch, pitch))
        self._rotation = itertools.cycle(zip(*columns, strict=True))

    @classmethod
    def of(cls, problem: Problem, bench: Bench) -> "Stopwatch":
        return cls(_tensors(problem), bench, problem.alignment, 0.5 if problem.accumulate else 0.0)

    def roughly(self, executable: Executable) -> Time:
        first = self._microseconds(executable, runs=1, most_replays=1)
        return first if first.us > _SURELY_SLOW_US else self._microseconds(executable, runs=1, most_replays=1)

    def precisely(self, executable: Executable) -> Time:
        return self._microseconds(executable, max(self._sets, 2), _MOST_REPLAYS)

    def _microseconds(self, executable: Executable, runs: int, most_replays: int) -> Time:
        workspace, _owner = self._bench.allocate(executable.workspace_bytes)

        def enqueue(stream: int) -> None:
            for pointers in itertools.islice(self._rotation, runs):
                executable.run(pointers, workspace, stream, 1.0, self._beta)

        times: list[float] = []
        with replayer(enqueue, self._bench.stream) as replay:
            while len(times) < most_replays and not (
                len(times) >= 3 and max(times[-3:]) <= min(times[-3:]) * (1 + _STABLE)
            ):
                times.append(replay())
        spread = (max(times[-3:]) - min(times[-3:])) / runs if len(times) > 1 else None
        return Time(statistics.median(times[-5:]) / runs, spread)
