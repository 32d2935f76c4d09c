"""Keeps Python objects alive while the GPU may still use what they own: an array's memory, or a program's code."""

import ctypes
import os
import threading
import time
from collections import defaultdict, deque
from contextlib import suppress
from ctypes import c_int, c_size_t, c_uint, c_void_p

from pycudnn._cuda import driver, streams
from pycudnn._cuda.context import Context, relaxed

_POLL_S = 0.002
_NO_DESTRUCTOR_SYNC = _MOVE_TO_GRAPH = 1
_SEMAPHORE_BYTES = 32
# The GIL would otherwise change hands for each event.
_KEEPING_THE_GIL = ctypes.PYFUNCTYPE(c_int, c_void_p)

_libc = ctypes.CDLL(None)
_libc.malloc.argtypes, _libc.malloc.restype = (c_size_t,), c_void_p
_libc.free.argtypes = _libc.sem_trywait.argtypes = (c_void_p,)
_libc.sem_init.argtypes = (c_void_p, c_int, c_uint)


class _Graph:
    """Holds what a captured graph uses.

    A CUDA user object posts a semaphore once the graph and all its copies are gone.

    The driver does that on a thread which must not wait for the GIL, and perhaps after Python has shut down.
    """

    def __init__(self, graph: int) -> None:
        self.objects: dict[int, object] = {}
        self._semaphore = _libc.malloc(_SEMAPHORE_BYTES)
        _libc.sem_init(self._semaphore, 0, 0)
        post = ctypes.cast(_libc.sem_post, c_void_p).value
        user_object = driver.call("cuUserObjectCreate", self._semaphore, post, 1, _NO_DESTRUCTOR_SYNC)
        driver.call("cuGraphRetainUserObject", graph, user_object, 1, _MOVE_TO_GRAPH)

    def close_if_gone(self) -> bool:
        if is_gone := _libc.sem_trywait(self._semaphore) == 0:
            _libc.free(self._semaphore)
        return bool(is_gone)


class _Held:
    def __init__(self) -> None:
        # Objects are dropped outside it, since their finalisers may do anything.
        self.lock = threading.RLock()
        # The key is the number of the capture.
        self.graphs: dict[int, _Graph] = {}
        # For each stream, the events that it has yet to reach, with what is held until then.
        self.queues: dict[tuple[Context, int], deque[tuple[int, object]]] = {}
        self.idle_events: dict[Context, list[int]] = defaultdict(list)
        self.is_watched = False


_held = _Held()
_inherited: list[_Held] = []


def _start_afresh() -> None:
    """Empties the tables in a forked child. It lacks the parent's GPU, so it never drops what the parent held."""
    global _held
    _inherited.append(_held)
    _held = _Held()


os.register_at_fork(after_in_child=_start_afresh)


def hold_with_graph(stream: int, held: object) -> None:
    """Holds an object for as long as the graph lives that the stream is being captured into."""
    number, graph = streams.capture_of(stream)
    if number not in _held.graphs:
        _drop_for_graphs()
    with _held.lock:
        if number not in _held.graphs:
            _held.graphs[number] = _Graph(graph)
        _held.graphs[number].objects[id(held)] = held


def hold_until_run(context: Context, stream: int, held: object) -> None:
    """Holds an object until the stream has run what is on it now. The stream's context must be current."""
    if not context.is_primary:
        # Its owner may destroy it before we look again.
        with relaxed():
            driver.call("cuStreamSynchronize", stream)
        return
    try:
        event = _held.idle_events[context].pop()
    except IndexError:
        with context.pushed():
            event = streams.new_event()
    driver.call("cuEventRecord", event, stream)
    with _held.lock:
        _held.queues.setdefault((context, int(stream)), deque()).append((event, held))
        if not _held.is_watched:
            with suppress(RuntimeError):  # Python is shutting down.
                threading.Thread(target=_watch, name="pycudnn-holding", daemon=False).start()
                _held.is_watched = True


def drop_unused() -> None:
    """Drops at once whatever the GPU no longer needs."""
    _drop_for_graphs()
    _drop_for_streams()


def _watch() -> None:
    """Runs only while something is held for a stream, so that an array is freed even if no other call follows."""
    while threading.main_thread().is_alive():
        time.sleep(_POLL_S)
        _drop_for_streams()
        with _held.lock:
            if not _held.queues:
                _held.is_watched = False
                return


def _drop_for_graphs() -> None:
    with _held.lock:
        gone = [_held.graphs.pop(number) for number, graph in list(_held.graphs.items()) if graph.close_if_gone()]
    del gone


def _drop_for_streams() -> None:
    for context, stream in list(_held.queues):
        # An array's own library frees it here, and must leave captures alone too.
        with context.pushed():
            _take_done(context, stream)


def _take_done(context: Context, stream: int) -> list[object]:
    query, done = _KEEPING_THE_GIL(driver.address("cuEventQuery")), []
    with _held.lock:
        queue = _held.queues.get((context, stream))
        # After a fault of the GPU's, the query fails and nothing runs any more.
        while queue and query(queue[0][0]) != driver.NOT_READY:
            event, held = queue.popleft()
            _held.idle_events[context].append(event)
            done.append(held)
        if not queue:
            _held.queues.pop((context, stream), None)
    return done
