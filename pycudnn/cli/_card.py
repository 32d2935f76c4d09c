"""This module runs the command's searches on a GPU or, if there is none, on the described H100."""

import tempfile
from dataclasses import replace

import pycudnn
from pycudnn import Options, Problem
from pycudnn._conv.families.cudnn import graph
from pycudnn._conv.task import lower
from pycudnn._engine.candidate import Candidate
from pycudnn._engine.search import Ranking
from pycudnn._gpu.device import described_h100
from pycudnn._gpu.gpu import Gpu, gpu
from pycudnn.errors import CudaError, UnavailableError
from pycudnn.plan import DESCRIBED_H100, copy_time_us, ranking


class Card:
    """A plain card is the described H100. It can plan and compile, but it times nothing."""

    timed = False

    def __init__(self, warning: str = "") -> None:
        self.name = described_h100().limits.name
        self.warning = warning

    def search(self, problem: Problem, options: Options) -> Ranking:
        return ranking(problem, options, DESCRIBED_H100)

    def engines(self, problem: Problem) -> list[Candidate]:
        """Returns cuDNN's engines in the order in which PyTorch tries them."""
        return []

    def heuristic_pick(self, problem: Problem, options: Options) -> str | None:
        """Returns the name of the candidate that runs when nothing has been searched."""
        return None

    def copy_us(self, problem: Problem) -> float | None:
        """Returns the time that it takes to copy as many bytes as the problem moves."""
        return None

    def fault(self) -> str | None:
        """Returns the error that has made the CUDA context unusable, or None."""
        return None


class RealCard(Card):
    """A real card is a GPU, on which candidates are timed."""

    timed = True

    def __init__(self, device: Gpu) -> None:
        self.name, self.warning = device.limits.name, ""
        self._gpu = device

    def search(self, problem: Problem, options: Options) -> Ranking:
        found = ranking(problem, options, self._gpu.index)
        if fault := self.fault():
            # Every candidate after the fault failed too, so this is no ranking.
            first = next((each.name for each in found.results if fault in each.reason), None)
            detail = f"; the first candidate to meet it was {first}" if first else ""
            raise CudaError(f"the GPU faulted with {fault}{detail}")
        return found

    def engines(self, problem: Problem) -> list[Candidate]:
        with self._gpu.current():
            return list(graph.in_cudnns_order(lower(problem), self._gpu))

    def heuristic_pick(self, problem: Problem, options: Options) -> str | None:
        """Builds a plan and returns its algorithm. An empty store keeps $PYCUDNN_STORE from answering."""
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
