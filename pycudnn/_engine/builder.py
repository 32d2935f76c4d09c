"""Fills the disk cache from another process. A thread would hold the GIL while it ranks tilings, and delay exit."""

import atexit
import os
import pickle
import subprocess
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from tempfile import TemporaryFile
from typing import NamedTuple

from pycudnn._core.slices import Slice
from pycudnn._engine.operation import Operation
from pycudnn._engine.search import on_disk
from pycudnn._engine.search.ranking import choose
from pycudnn._gpu import disk_cache, nvrtc
from pycudnn._gpu.device import CompilingDevice, Device, Limits
from pycudnn._gpu.launch.in_place import reading_in_place
from pycudnn.errors import Error
from pycudnn.options import Options

_MOST_THREADS = 4
# It must find this pycudnn, and compile with the NVRTC that this process has loaded.
_PROGRAM = (
    "import ctypes, os, sys; os.nice(19); ctypes.CDLL(sys.argv[1]); sys.path[:] = sys.argv[2:];"
    f"from {__name__} import main; main()"
)


class Job(NamedTuple):
    # Under which `on_disk` has it once it is done.
    key: str
    operation: Operation
    slices: Mapping[str, Slice]
    family: str
    allow_banded: bool
    limits: Limits

    @property
    def options(self) -> Options:
        return Options(algorithm=self.family, specialize="now", allow_banded=self.allow_banded)

    def build(self, device: Device) -> None:
        with suppress(Error):
            if not (choice := choose(self.operation, self.options, device, None)).is_stand_in:
                reading_in_place(choice.program, self.slices)
                on_disk.note(self.key)


class Builder:
    """One process for a few jobs. It ends with them, or with this one. Raises OSError if it cannot be started."""

    def __init__(self, jobs: Sequence[Job]) -> None:
        if getattr(sys, "frozen", False) or not sys.executable:
            raise OSError("this program has no Python interpreter to start")
        self._output = TemporaryFile()  # noqa: SIM115 - `has_ended` closes it.
        with TemporaryFile() as given:
            pickle.dump(list(jobs), given)
            given.seek(0)
            command = [sys.executable, "-P", "-c", _PROGRAM, *map(str, (nvrtc.library_file(), *sys.path))]
            # In a session of its own, Ctrl-C does not reach it; and nobody who reads our output waits for it.
            self._process = subprocess.Popen(
                command, stdin=given, stdout=self._output, stderr=subprocess.DEVNULL, start_new_session=True
            )
        atexit.register(self.stop)

    def has_ended(self) -> bool:
        if self._process.poll() is None:
            return False
        self.stop()
        return True

    def stop(self) -> None:
        """After a fork, Popen sees that the process is not its child, and leaves it alone."""
        atexit.unregister(self.stop)
        self._process.kill()
        self._process.wait()
        with self._output as output, suppress(EOFError, pickle.UnpicklingError):  # It was cut short.
            output.seek(0)
            for key, content in pickle.load(output):
                disk_cache.unwritten.put(key, content)


def main() -> None:
    with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MOST_THREADS)) as pool:
        list(pool.map(lambda job: job.build(CompilingDevice(job.limits)), pickle.load(sys.stdin.buffer)))
    pickle.dump(disk_cache.unwritten.items(), sys.stdout.buffer)
