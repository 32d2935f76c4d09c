"""Where the command's searches run: on a GPU, or for want of one, on the described H100."""

import tempfile
from dataclasses import replace

import pycudnn
from pycudnn import Options, Problem, SearchResult
from pycudnn._runtime.device import described_h100
from pycudnn._runtime.gpu import Gpu, gpu
from pycudnn.errors import CudaError, UnavailableError
from pycudnn.plan import DESCRIBED_H100, copy_time_us


class Card:
    """The described H100, which plans and compiles. Nothing is timed, so only `search` is of use."""

    timed = False

    def __init__(self, note: str = "") -> None:
        self.name = described_h100().limits.name
        self.note = note

    def search(self, problem: Problem, options: Options) -> list[SearchResult]:
        return pycudnn.search(problem, options, device=DESCRIBED_H100)

    def heuristic_pick(self, problem: Problem, options: Options) -> str | None:
        return None

    def copy_us(self, problem: Problem) -> float | None:
        return None

    def fault(self) -> str | None:
        """The error that has made the CUDA context unusable, if one has."""
        return None


class RealCard(Card):
    timed = True

    def __init__(self, device: Gpu) -> None:
        self.name, self.note = device.limits.name, ""
        self._gpu = device

    def search(self, problem: Problem, options: Options) -> list[SearchResult]:
        results = pycudnn.search(problem, options, device=self._gpu.index)
        if fault := self.fault():
            # Every candidate after the fault failed too, so this is no ranking.
            culprits = [f"; the first candidate to meet it was {each.name}" for each in results if fault in each.reason]
            raise CudaError(f"the GPU faulted with {fault}{''.join(culprits[:1])}")
        return results

    def heuristic_pick(self, problem: Problem, options: Options) -> str | None:
        """A plan builds only the first usable candidate. An empty store keeps $PYCUDNN_STORE from answering."""
        with tempfile.TemporaryDirectory() as empty:
            untuned = replace(options, search="heuristic", verify=False, store=empty)
            return pycudnn.Plan(problem, untuned, device=self._gpu.index).algorithm

    def copy_us(self, problem: Problem) -> float | None:
        return copy_time_us(problem, self._gpu.index)

    def fault(self) -> str | None:
        try:
            self._gpu.synchronize(0)
        except CudaError as error:
            return str(error).split()[-1]
        return None


def find_card(index: int | None) -> Card:
    try:
        return RealCard(gpu(index))
    except UnavailableError as error:
        if index is not None:
            raise
        return Card(f"Nothing was timed: no GPU was found. This is the heuristic order for a described H100. ({error})")
