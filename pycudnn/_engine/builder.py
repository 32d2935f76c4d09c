"""Fills the disk cache from another process, since ranking tilings in a thread would hold the GIL.

One thread talks to that process. A call only puts a build into the thread's queue, so Ctrl-C cannot break the exchange.
"""

import atexit
import logging
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from queue import Empty, SimpleQueue

from pycudnn._core.cache import Cache
from pycudnn._gpu import disk_cache, nvrtc
from pycudnn.errors import Error

_MOST_THREADS = 8
# The process ends once it has had nothing to do for this long.
_IDLE_S = 5
_POLL_S = 0.02
# A relative entry of sys.path means whichever folder is current, so it comes last, as it was at our import.
_RELATIVE_FOLDERS = [os.path.abspath(each) for each in sys.path if not os.path.isabs(each)]  # noqa: PTH100, PTH117
# The process must import this very pycudnn, and compile with the NVRTC that is loaded here.
_PROGRAM = f"""
import sys
_, socket, nvrtc, package, *sys.path = sys.argv
import ctypes, importlib.util, os
os.nice(5)
ctypes.CDLL(nvrtc)
spec = importlib.util.spec_from_file_location("pycudnn", package)
spec.loader.exec_module(sys.modules.setdefault("pycudnn", importlib.util.module_from_spec(spec)))
from {__name__} import serve
serve(int(socket))
"""

_log = logging.getLogger("pycudnn")


@dataclass(eq=False)
class Build:
    # It can be pickled, and leaves its results in the disk cache.
    job: Callable[[], object]
    # A build that failed is done too. Whoever needs its kernels then compiles them.
    is_done: bool = False


class Builder:
    def __init__(self) -> None:
        self._builds = Cache[Build](4096, "builds")
        self._queue = SimpleQueue[Build]()
        self._thread = threading.Thread()
        self._process: subprocess.Popen[bytes] | None = None
        self._is_quiet = False

    def submit(self, key: Hashable, job: Callable[[], object]) -> Build:
        """Returns the build for this key. The job runs only if there is none yet."""
        return self._builds.get_or_build(key, lambda: self._enqueue(Build(job)))

    def has_built(self, key: Hashable) -> bool:
        return (build := self._builds.get(key)) is not None and build.is_done

    def unfinished(self) -> list[Build]:
        return [build for _, build in self._builds.items() if not build.is_done]

    def stop(self) -> None:
        self._is_quiet = True
        if process := self._process:
            process.kill()
            process.wait()

    def _enqueue(self, build: Build) -> Build:
        self._queue.put(build)
        if not self._thread.is_alive():
            self._thread = threading.Thread(target=self._supervise, name="pycudnn-builder", daemon=True)
            self._thread.start()
        return build

    def _supervise(self) -> None:
        while True:
            self._queue.put(self._queue.get())  # This waits for work.
            running: dict[int, Build] = {}
            try:
                self._run_process(running)
            except (OSError, EOFError, Error) as error:
                if not self._is_quiet:
                    _log.warning("calls will wait for their kernels, since no process can compile them: %r", error)
                self._is_quiet = True
                with suppress(Empty):
                    while True:
                        self._queue.get_nowait().is_done = True
                for build in running.values():
                    build.is_done = True

    def _run_process(self, running: dict[int, Build]) -> None:
        """Starts a process, and keeps each of its threads busy until the queue stays empty."""
        if getattr(sys, "frozen", False) or not sys.executable:
            raise OSError("this program has no Python interpreter to start")
        ours, theirs = Pipe()
        with theirs:
            self._process = process = _start_process(theirs.fileno())
        try:
            while self._hand_out(ours, running):
                if ours.poll(_POLL_S):
                    number, unwritten = ours.recv()
                    for key, content in unwritten:
                        disk_cache.unwritten.put(key, content)
                    running.pop(number).is_done = True
        finally:
            ours.close()
            process.kill()
            process.wait()

    def _hand_out(self, connection: Connection, running: dict[int, Build]) -> bool:
        """Returns whether there is work left."""
        with suppress(Empty):
            while len(running) < _thread_count():
                build = self._queue.get(block=not running, timeout=_IDLE_S)
                if not build.is_done and (job := _pickled(build.job)):
                    running[id(build)] = build
                    connection.send((id(build), job))
                else:
                    build.is_done = True
        return bool(running)


def _pickled(job: Callable[[], object]) -> bytes | None:
    try:
        return pickle.dumps(job)
    except (pickle.PicklingError, AttributeError, TypeError):  # Its class has no importable name.
        return None


def _thread_count() -> int:
    return min(len(os.sched_getaffinity(0)), _MOST_THREADS)


def _start_process(socket: int) -> "subprocess.Popen[bytes]":
    package = Path(__file__).parents[1] / "__init__.py"
    arguments = socket, nvrtc.library_file(), package, *filter(os.path.isabs, sys.path), *_RELATIVE_FOLDERS
    # In a session of its own, Ctrl-C does not reach it. Nobody who reads our output waits for it.
    return subprocess.Popen(
        [sys.executable, "-P", "-c", _PROGRAM, *map(str, arguments)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        env=os.environ | {"PYTHONPATH": ""},
        pass_fds=[socket],
        start_new_session=True,
    )


def serve(socket: int) -> None:
    """Runs in the other process, until the socket is closed. A fork of the program may keep that open for good."""
    connection, lock, pool = Connection(socket), threading.Lock(), ThreadPoolExecutor(_MOST_THREADS)
    sent: set[Hashable] = set()

    def run(number: int, job: bytes) -> None:
        with suppress(Exception):  # The program will meet the same error, and report it.
            pickle.loads(job)()
        with lock:
            unwritten = [(key, content) for key, content in disk_cache.unwritten.items() if key not in sent]
            sent.update(key for key, _ in unwritten)
            connection.send((number, unwritten))

    running: list[Future[None]] = []
    with suppress(EOFError, OSError):
        # On a busy machine, a job can take longer than this wait.
        while (has_job := connection.poll(12 * _IDLE_S)) or running:
            running = [each for each in running if not each.done()]
            if has_job:
                running.append(pool.submit(run, *connection.recv()))
    os._exit(0)


def run_on_all_cores(jobs: Iterable[Callable[[], object]]) -> None:
    """Runs jobs in this process. One that fails is passed over, since the call that needs it reports the error."""

    def run(job: Callable[[], object]) -> None:
        with suppress(Error):
            job()

    pool = ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), 2 * _MOST_THREADS))
    try:
        list(pool.map(run, jobs))
    finally:
        pool.shutdown(cancel_futures=True)


BUILDER = Builder()
atexit.register(BUILDER.stop)
# A forked child has neither the thread nor the process.
os.register_at_fork(after_in_child=lambda: Builder.__init__(BUILDER))
