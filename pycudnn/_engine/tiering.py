"""Decides what a call runs while its best kernel is not ready, and when that kernel is built.

A call runs the best tier that needs no compiling, and holds an `Upgrade` if that is a fallback. A kernel that serves
every size is built at once in the background, and a specialised one only for a shape that keeps coming.
"""

import itertools
import time
import weakref
from collections.abc import Hashable, Mapping
from contextlib import suppress
from ctypes import c_int64
from dataclasses import replace
from functools import partial

from pycudnn._core.cache import Cache
from pycudnn._core.slices import Slice
from pycudnn._engine.builder import BUILDER, Build, run_on_all_cores
from pycudnn._engine.candidate import Choice, Tier
from pycudnn._engine.jobs import Job
from pycudnn._engine.operation import Operation, Tunable
from pycudnn._engine.search import Testbed, choose, is_chosen
from pycudnn._gpu.launch.in_place import reading_in_place
from pycudnn._gpu.readiness import NotReady, without_compiling
from pycudnn.errors import NotSupportedError
from pycudnn.options import Options, store_folder

# An upgrade is reviewed by the first of its calls in each period. After so many reviews, its shape keeps coming.
_PERIOD_NS = 500_000_000
_REVIEWS_UNTIL_HOT = 3
# A layer that has come in more sizes than this will come in others.
_FEW_SIZES = 3

_sizes = Cache["itertools.count[int]"](4096, "sizes of layers")
# Only their calls keep upgrades alive. A WeakSet would remove them in Python code, which swallows Ctrl-C.
_upgrades: set["weakref.ref[Upgrade]"] = set()


class Upgrade:
    """Tells the calls that run a fallback when to bind again.

    `job` builds their best choice, if that is known. `missing` is the key that this lacks in the disk cache.
    """

    def __init__(self, job: Job | None, missing: str | None = None, earlier: "Upgrade | None" = None) -> None:
        self.job, self._missing = job, missing
        self._reviews: int = earlier._reviews if earlier else 0
        self._builds: dict[str, Build] = {}
        self._is_due = False
        # The next binding takes the best choice, even if it must compile.
        self.is_final = False
        # This is the time of the next review, by the monotonic clock. entries.c reads it too.
        self.due_ns = c_int64(time.monotonic_ns() + _PERIOD_NS)
        _upgrades.add(weakref.ref(self, _upgrades.discard))
        self._act_if_hot()

    @property
    def is_pending(self) -> bool:
        """Returns whether anything is left to wait for."""
        return not (self.is_final if self.job else self._is_due)

    def is_due(self) -> bool:
        """Reviews it if its period is over. Once it is due it stays so, since several calls may share it."""
        if not self._is_due and (now := time.monotonic_ns()) >= self.due_ns.value:
            self._reviews += 1
            self._act_if_hot()
            self._is_due |= any(build.is_done for build in list(self._builds.values()))
            self.due_ns.value = 0 if self._is_due else now + _PERIOD_NS
        return self._is_due

    def wait_for(self, key: str, job: Job) -> bool:
        """Starts the job in the background. Returns False if it has run already, and leaves nothing to wait for."""
        if not (build := BUILDER.submit(key, job)).is_done:
            self._builds[key] = build
        return not build.is_done

    def finish(self) -> None:
        self.is_final = self._is_due = True
        self.due_ns.value = 0

    def _act_if_hot(self) -> None:
        """Once the shape has recurred, has its best kernel built. If there is nothing to wait for, it is due now."""
        if self._reviews < _REVIEWS_UNTIL_HOT:
            return
        if not (self.job and self._missing and self.wait_for(self._missing, self.job)):
            self._is_due = True


def is_tiered(options: Options) -> bool:
    """Returns whether a call under these options may change its kernel."""
    return options.specialize == "auto" and options.search == "heuristic" and not options.deterministic


def has_many_sizes(layer: Hashable) -> bool:
    """Counts one more size of a layer. From the fourth on, preparing the best choice for each would seldom pay."""
    return next(_sizes.get_or_build(layer, itertools.count)) >= _FEW_SIZES


def choose_for_call(
    operation: Operation,
    slices: Mapping[str, Slice],
    options: Options,
    testbed: Testbed,
    earlier: Upgrade | None,
    may_defer: bool,
) -> tuple[Choice | None, Upgrade | None]:
    """Returns the best choice that is ready, with an upgrade unless it is the best of all and reads `slices` in place.

    `earlier` is the upgrade of the call that this one replaces. `may_defer` says that the caller has a kernel of its
    own, which is to run if the choice is None.
    """
    gpu = testbed.gpu
    chosen = partial(choose, operation, options, gpu, testbed)
    is_fixed = isinstance(operation, Tunable) and not operation.has_alternatives(options)
    # Whether a copy is reported must not depend on timing.
    if is_fixed or not is_tiered(options) or (slices and options.copy != "allow") or (earlier and earlier.is_final):
        return chosen(), None

    choice = missing = None
    is_settled = earlier or store_folder(options) or is_chosen(operation, options, gpu)
    if is_settled or not has_many_sizes((operation.layer, gpu)):
        try:
            choice = without_compiling(chosen)
            if slices:
                without_compiling(reading_in_place, choice.program, slices)
            return choice, None
        except NotReady as error:
            missing = error.key
        if BUILDER.has_built(missing):
            return chosen(), None

    best = Job(operation, options, gpu.limits, slices=tuple(slices.items()))
    upgrade = Upgrade(best, missing, earlier)
    try:
        return choice or without_compiling(chosen, Tier.GENERIC), upgrade
    except NotReady as error:
        is_coming = upgrade.wait_for(error.key, replace(best, tier=Tier.GENERIC, slices=()))
    except NotSupportedError:
        if may_defer and missing and upgrade.wait_for(missing, best):
            return None, upgrade
        if missing:
            best.run_in_parallel()
        return chosen(), None

    if is_coming:
        with suppress(NotSupportedError):
            return None if may_defer else chosen(Tier.BASELINE), upgrade
    return chosen(Tier.GENERIC), upgrade


def choose_for_capture(operation: Operation, options: Options, testbed: Testbed) -> Choice:
    """Returns the best choice, which a CUDA graph is going to keep. The search runs on another stream, untimed."""
    gpu = testbed.gpu
    if options.search == "exhaustive" and not is_chosen(operation, options, gpu):
        options = replace(options, search="heuristic")
    with gpu.current():
        return choose(operation, options, gpu, Testbed.aside(gpu))


def pending_upgrades() -> list[Upgrade]:
    alive = filter(None, (reference() for reference in list(_upgrades)))
    return [each for each in alive if each.is_pending]


def wait_for_builds() -> None:
    """Builds the best kernel for every cached call that still runs a fallback, and returns when that is done.

    It compiles on all cores. Each call changes to its best kernel the next time that it is made.
    """
    upgrades, builds = pending_upgrades(), BUILDER.unfinished()
    # The other process works from the front of the same builds.
    jobs = [each.job for each in reversed(builds)]
    jobs += (each.job for each in upgrades if each.job)
    run_on_all_cores(dict.fromkeys(jobs))
    for build in builds:
        build.is_done = True
    for upgrade in upgrades:
        upgrade.finish()
