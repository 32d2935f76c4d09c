"""specialize="auto": something stands in until a shape has kept coming and its own choice is ready.

It needs no thread: a call that runs a stand-in looks at the clock, and twice a second reviews its `Demand`.
"""

import heapq
import itertools
import logging
import os
import threading
import time
import weakref
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from ctypes import c_int64
from dataclasses import replace
from functools import lru_cache

from pycudnn._core.cache import Cache
from pycudnn._core.checks import INT64_MAX
from pycudnn._core.slices import Slice
from pycudnn._engine.builder import Builder, Job
from pycudnn._engine.candidate import Choice
from pycudnn._engine.operation import Operation
from pycudnn._engine.search import lookahead, on_disk
from pycudnn._engine.search.ranking import choose, is_chosen
from pycudnn._engine.search.testbed import Testbed
from pycudnn._gpu.device import Device
from pycudnn.options import Options

_PERIOD_NS = 500_000_000
# After so many reviews a shape keeps coming. A build starts one review later, so that a model's layers share it.
_REVIEWS_UNTIL_WANTED = 3
# A layer that has come in more sizes than this will come in others.
_FEW_SIZES = 3
_MOST_JOBS = 32
_MOST_THREADS = 16

_log = logging.getLogger("pycudnn")
# The keys of demands that share nothing.
_numbers = itertools.count()
_sizes = Cache["itertools.count[int]"](1024, "sizes of layers")


class Demand:
    """For the better choice of some calls. Only those calls keep it alive, so demands cannot pile up.

    Without a job, nothing is to be compiled: the shape only has to keep coming.
    """

    def __init__(self, key: str, job: Job | None, device: Device) -> None:
        self.key, self.job, self.device = key, job, device
        # When the next review is due, by the monotonic clock. entries.c reads it too.
        self.due_ns = c_int64(time.monotonic_ns() + _PERIOD_NS)
        self.reviews = 0
        self.is_met = self.has_failed = False

    def review(self) -> bool:
        """Returns whether it is met."""
        now = time.monotonic_ns()
        if not self.is_met and now >= self.due_ns.value and _background.lock.acquire(blocking=False):
            try:
                self.due_ns.value = now + _PERIOD_NS
                self.reviews += 1
                _background.attend(self)
            finally:
                _background.lock.release()
        return self.is_met

    def settle(self, why_not: object = "its kernel did not compile") -> None:
        """Once a build is over. A demand that is met stays due, so that each of its calls comes to learn of that."""
        self.is_met = self.job is None or on_disk.has(self.key)
        self.has_failed = not self.is_met
        self.due_ns.value = 0 if self.is_met else INT64_MAX
        if self.job and self.has_failed:
            _log.warning("the stand-in stays in place for %s, since %s", self.job.operation, why_not)


class _Background:
    """Runs one `Builder` at a time."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.demands = weakref.WeakValueDictionary[tuple[str, Device], Demand]()
        self._builder: Builder | None = None
        self._building: list[Demand] = []

    def unmet(self) -> list[Demand]:
        """From a copy of the references, since other threads may add some."""
        alive = (reference() for reference in self.demands.valuerefs())
        return [each for each in alive if each and not each.is_met]

    def attend(self, demand: Demand) -> None:
        if self._builder and self._builder.has_ended():
            ended, self._builder, self._building = self._building, None, []
            for each in ended:
                each.settle("the process that was to compile another failed")
        if on_disk.has(demand.key) if demand.job else demand.reviews > _REVIEWS_UNTIL_WANTED:
            demand.settle()
        elif not self._builder and not demand.has_failed and demand.reviews > _REVIEWS_UNTIL_WANTED:
            self._start()

    def cancel(self) -> None:
        builder, self._builder, self._building = self._builder, None, []
        if builder:
            builder.stop()

    def _start(self) -> None:
        wanted = (each for each in self.unmet() if each.reviews >= _REVIEWS_UNTIL_WANTED and not each.has_failed)
        latest = heapq.nlargest(_MOST_JOBS, (each for each in wanted if each.job), key=lambda each: each.due_ns.value)
        try:
            self._builder, self._building = Builder([each.job for each in latest if each.job]), latest
        except OSError as error:
            for each in latest:
                each.settle(f"no process could be started to compile another: {error}")


_background = _Background()
# A fork may come while another thread holds the lock.
os.register_at_fork(after_in_child=lambda: setattr(_background, "lock", threading.Lock()))


def choose_for_call(
    operation: Operation,
    slices: Mapping[str, Slice],
    options: Options,
    device: Device,
    testbed: Testbed,
    has_run: bool,
    is_training: bool,
) -> tuple[Choice, Demand | None]:
    """The demand comes with a stand-in. `has_run` says that such a call has run one already.

    Until the kernels that read the `slices` in place are built, copying those is a stand-in too.
    """
    # Whether a copy is reported must not depend on timing.
    reports_copies = slices and options.copy != "allow"
    if options.specialize != "auto" or options.search != "heuristic" or options.deterministic or reports_copies:
        return choose(operation, options, device, testbed), None
    is_captured = has_run and testbed.stream != 0 and testbed.gpu.is_capturing(testbed.stream)
    specialization = operation.specialization(options, device.limits)
    if specialization is None or (key := on_disk.key_of(specialization, device.limits)) is None:
        if operation.plans_slowly(options):
            return _without_a_build(operation, options, device, testbed, has_run, is_captured)
        return choose(operation, options, device, testbed), None

    whole_key = on_disk.key_for_slices(key, slices)
    job = Job(whole_key, operation, slices, specialization.family, options.allow_banded, device.limits)
    # A CUDA graph keeps the kernel that it captured. A capture allows compiling, but no search that runs anything.
    if is_captured:
        return choose(operation, replace(job.options, workspace_limit=options.workspace_limit), device, None), None
    if on_disk.has(key):
        if specialization.serves_every_size:
            return _without_a_build(operation, options, device, testbed, has_run, is_captured)
        choice = choose(operation, options, device, testbed)
        is_complete = not slices or on_disk.has(whole_key)
        return choice, None if is_complete else _demand_for(whole_key, job, device)
    # Later sizes reuse the kernels, and a thread would be a large part of their cost.
    looks_ahead = is_training and not specialization.serves_every_size and _sizes_before(operation, device) == 0
    with lookahead.compiling_ahead(operation, _provisional(options), device) if looks_ahead else nullcontext():
        choice = choose(operation, _provisional(options), device, testbed)
    demand = _demand_for(whole_key, job, device) if choice.is_stand_in else None
    if demand and specialization.serves_every_size:
        demand.review()  # Each size counts as the layer coming again.
    return choice, demand


def _without_a_build(
    operation: Operation, options: Options, device: Device, testbed: Testbed, has_run: bool, is_captured: bool
) -> tuple[Choice, Demand | None]:
    """A stand-in then spares only planning or comparing boxes, which is worth it for a layer of many sizes."""
    if options._store_folder() or is_chosen(operation, options, device):
        stands_in = False
    elif has_run:
        # A capture allows no new plan. Otherwise such a call comes back because its demand is met.
        stands_in = is_captured
    else:
        stands_in = _sizes_before(operation, device) >= _FEW_SIZES
    if not stands_in:
        return choose(operation, options, device, testbed), None
    choice = choose(operation, _provisional(options), device, testbed)
    return choice, _demand_for(str(next(_numbers)), None, device) if choice.is_stand_in else None


def _sizes_before(operation: Operation, device: Device) -> int:
    """Counts this one too, for the next time."""
    return next(_sizes.get_or_build((operation.layer, device), itertools.count))


def _demand_for(key: str, job: Job | None, device: Device) -> Demand:
    demand = _background.demands.get((key, device))
    # One that is met has lost its kernels since, to someone who emptied the cache.
    if demand is None or demand.is_met:
        demand = _background.demands[key, device] = Demand(key, job, device)
    return demand


@lru_cache(16)
def _provisional(options: Options) -> Options:
    return replace(options, allocator=None, _provisional=True)


def wait_for_builds() -> None:
    """Specialises the shapes in the call cache that still run a stand-in, and returns when that is done.

    It compiles on all cores. A shape whose kernel cannot be built keeps the one it has.
    """

    def build(demand: Demand) -> None:
        if demand.job:
            demand.job.build(demand.device)
        demand.settle()

    with _background.lock:
        _background.cancel()
        pool = ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MOST_THREADS))
        try:
            list(pool.map(build, _background.unmet()))
        finally:
            pool.shutdown(cancel_futures=True)
