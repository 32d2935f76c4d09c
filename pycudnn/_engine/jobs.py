"""A `Job` compiles the kernels that a search is going to choose. It needs no GPU, so any process can run it."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import NoReturn

from pycudnn._core.slices import Slice
from pycudnn._engine.builder import run_on_all_cores
from pycudnn._engine.candidate import Choice, Tier
from pycudnn._engine.operation import Operation, candidates_of
from pycudnn._engine.search.result import attempt
from pycudnn._gpu.device import CompilingDevice, Device, Kernel, Limits
from pycudnn._gpu.launch.in_place import reading_in_place
from pycudnn._gpu.launch.program import Program
from pycudnn._gpu.nvrtc import compile_kernel
from pycudnn._gpu.source import Source
from pycudnn.options import Options

# These are the options that bear on which kernel of ours comes first.
_OPTIONS = ("algorithm", "allow_banded", "allow_tf32", "deterministic", "specialize", "workspace_limit")
_TYPICAL_REGISTERS = 64


class _LibraryReached(Exception):
    """A library comes next in the heuristic order. It needs a GPU to plan, and has nothing to compile."""


class _Compiler(CompilingDevice):
    def kernel(self, source: Source) -> Kernel:
        return self._load(source)

    @property
    def handles(self) -> NoReturn:
        raise _LibraryReached


class _Recorder(_Compiler):
    """Lists the kernels that are asked of it, and compiles none."""

    def __init__(self, limits: Limits) -> None:
        super().__init__(limits)
        self.sources: set[Source] = set()

    def kernel(self, source: Source) -> Kernel:
        self.sources.add(source)
        return Kernel(source.name, _TYPICAL_REGISTERS, 0)


@dataclass(frozen=True)
class Job:
    operation: Operation
    options: Options
    limits: Limits
    tier: Tier = Tier.BEST
    # The kernels that read these in place are compiled too.
    slices: tuple[tuple[str, Slice], ...] = ()

    def __call__(self) -> None:
        self._build(_Compiler(self.limits))

    def __getstate__(self) -> Mapping[str, object]:
        """Keeps only the options that matter. The others may hold what cannot be pickled, such as an allocator."""
        return vars(self) | {"options": Options(**{name: getattr(self.options, name) for name in _OPTIONS})}

    def run_in_parallel(self) -> None:
        """Compiles each kernel on a core of its own."""
        self._build(recorder := _Recorder(self.limits))
        run_on_all_cores(partial(compile_kernel, each, self.limits.arch) for each in recorder.sources)

    def _build(self, device: Device) -> None:
        def choose(operation: Operation, options: Options) -> Choice:
            with suppress(_LibraryReached):
                for candidate in candidates_of(operation, self.tier, options, device, choose):
                    if (trial := attempt(candidate, options, device)).program:
                        return trial.choice
            return Choice("library", Program())

        reading_in_place(choose(self.operation, self.options).program, dict(self.slices))
