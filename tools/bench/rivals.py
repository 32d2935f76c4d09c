"""Wall time of rivals that take turns, so that a host whose speed drifts hits all alike."""

import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch

import pycudnn
from pycudnn.torch import _override


@contextmanager
def plain_torch() -> Iterator[None]:
    """Nothing of ours stays registered, as it would after `disable()`."""
    pycudnn.torch.disable()
    _override.unregister()
    yield


class Rival(NamedTuple):
    step: Callable[[], Any]
    context: Callable[[], AbstractContextManager[Any]] = plain_torch

    def once(self) -> Any:
        with self.context():
            return self.step()

    def peak_bytes(self) -> int:
        """Returns the most memory that a step takes, beyond what is held before it."""
        self.once()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        self.once()
        return int(torch.cuda.max_memory_allocated() - before)

    def captured(self) -> "Rival":
        """Returns the step as the replay of a CUDA graph, which takes the host no time."""
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        torch.cuda.synchronize()
        with self.context():
            with torch.cuda.stream(stream):
                self.step()
            with torch.cuda.graph(graph, stream=stream):
                self.step()
        return Rival(graph.replay, nullcontext)

    def seconds(self, count: int, wait_for_gpu: bool) -> float:
        """For one step, after another that is not timed."""
        with self.context():
            self.step()
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(count):
                self.step()
            if wait_for_gpu:
                torch.cuda.synchronize()
            return (time.perf_counter() - start) / count


class Timing(NamedTuple):
    seconds: float
    # Over the first rival: the median of the rounds' ratios.
    speed_up: float


def race(
    rivals: Mapping[str, Rival], rounds: int, round_seconds: float, wait_for_gpu: bool = True
) -> dict[str, Timing]:
    for rival in rivals.values():
        rival.once()
    pycudnn.wait_for_builds()
    counts = {name: max(round(round_seconds / rival.seconds(2, True)), 3) for name, rival in rivals.items()}
    samples: dict[str, list[float]] = {name: [] for name in rivals}
    for index in range(rounds):
        for name in reversed(list(rivals)) if index % 2 else rivals:
            samples[name].append(rivals[name].seconds(counts[name], wait_for_gpu))
    first = next(iter(samples.values()))
    return {
        name: Timing(statistics.median(times), statistics.median(a / b for a, b in zip(first, times, strict=True)))
        for name, times in samples.items()
    }
