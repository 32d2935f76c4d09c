"""What a call runs while its kernels are not ready, on the described H100. The tests play builder and compiler."""

import gc
import random
import signal
import sys
import time
from contextlib import suppress
from dataclasses import replace
from itertools import islice, product
from types import SimpleNamespace

import pytest

import pycudnn
from pycudnn import Options, Problem
from pycudnn._conv.operation import Convolution
from pycudnn._engine import search, tiering
from pycudnn._engine.builder import BUILDER, Builder
from pycudnn._gpu import nvrtc
from pycudnn._gpu.device import described_h100
from pycudnn._gpu.source import Binary
from pycudnn._norm.operation import Norm
from pycudnn._norm.problem import NormProblem

DEPTHWISE = Problem((2, 8, 9, 10), (8, 1, 3, 3), dtype="float32", padding=1, groups=8)
GROUPED = Problem((2, 16, 9, 10), (16, 8, 3, 3), dtype="bfloat16", layout="channels_last", groups=2)
DENSE = Problem((2, 64, 9, 10), (64, 64, 3, 3), dtype="bfloat16")
NORM = Norm(NormProblem(("x", "y", "mean", "inv_std"), (64, 32, 200, 200), *["float32"] * 4))


class Caller:
    """Binds one operation again whenever its upgrade is due, as a `Function` does."""

    def __init__(self, operation, may_defer=False, **options):
        self._operation = Convolution(operation) if isinstance(operation, Problem) else operation
        self._options, self._may_defer = Options(**options), may_defer
        self.upgrade = None
        self._bind()

    def __call__(self, times=1):
        for _ in range(times):
            if self.upgrade and self.upgrade.is_due():
                self._bind()
        return self.runs

    def _bind(self):
        testbed = search.Testbed(described_h100(), 0, None)
        arguments = self._operation, {}, self._options, testbed, self.upgrade, self._may_defer
        choice, self.upgrade = tiering.choose_for_call(*arguments)
        self.runs = choice and choice.name.partition(",")[0].partition("=")[0].rstrip("0123456789")


@pytest.fixture
def world(monkeypatch, tmp_path):
    """Has the names of the large kernels that were `compiled`, and a function that runs the queued builds."""

    def compile_(source, _):
        state.compiled += [source.name] * (not source.is_small)
        return Binary(b"", 64, 0)

    def build():
        for each in BUILDER.unfinished():
            each.job()
            each.is_done = True

    state = SimpleNamespace(compiled=[], build=build)
    monkeypatch.setenv("PYCUDNN_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(nvrtc, "_compile", compile_)
    monkeypatch.setattr(Builder, "_enqueue", lambda _, build: build)
    monkeypatch.setattr(tiering, "_PERIOD_NS", 0)
    pycudnn.clear_caches()
    yield state
    pycudnn.clear_caches()


@pytest.mark.parametrize(("may_defer", "first"), [(False, "depthwise:general"), (True, None)])
def test_a_depthwise_layer_climbs_the_tiers(world, may_defer, first):
    call = Caller(DEPTHWISE, may_defer)
    assert (call.runs, "depthwise_tiled" in world.compiled) == (first, False)
    world.build()
    assert (call(), BUILDER.unfinished()) == ("depthwise:any_size", [])
    assert (call(2), world.compiled.count("depthwise_tiled")) == ("depthwise:any_size", 1)
    world.build()
    assert (call(), call.upgrade, world.compiled.count("depthwise_tiled")) == ("depthwise:tiled", None, 2)


def test_a_later_process_starts_with_what_the_disk_has(world):
    Caller(DEPTHWISE, specialize="now")
    pycudnn.clear_caches()
    call = Caller(DEPTHWISE, may_defer=True)
    assert (call.runs, call.upgrade, world.compiled) == ("depthwise:tiled", None, ["depthwise_tiled"])


def test_sizes_that_never_repeat_share_one_build_and_leave_nothing_behind(world):
    for height in range(3, 20):
        Caller(replace(DEPTHWISE, x_shape=(2, 8, height, 5)), may_defer=True)
    assert (len(BUILDER.unfinished()), tiering.pending_upgrades()) == (1, [])


def test_a_library_runs_until_a_grouped_kernel_is_built_which_then_serves_every_size(world):
    calls = [Caller(replace(GROUPED, x_shape=(2, 16, side, 10))) for side in range(5, 10)]
    assert ({each.runs for each in calls}, world.compiled) == ({"graph:engine"}, [])
    world.build()
    calls.append(Caller(replace(GROUPED, x_shape=(2, 16, 50, 10))))
    assert ({each() for each in calls}, world.compiled) == ({"grouped:slice"}, ["grouped_output"])


def test_both_gradients_are_built_by_one_job(world):
    call = Caller(replace(GROUPED, direction="backward"), may_defer=True)
    world.build()
    assert (call(), call.upgrade, world.compiled) == ("grouped:slice", None, ["grouped_output", "grouped_filter"])


def test_a_dense_layer_waits_for_no_build(world):
    call = Caller(DENSE, may_defer=True)
    assert (call.runs, call.upgrade, BUILDER.unfinished()) == ("graph:engine", None, [])


def test_a_norm_is_deferred_only_if_its_caller_has_a_kernel(world):
    call = Caller(NORM, may_defer=True)
    assert (call(5), world.compiled, len(BUILDER.unfinished())) == (None, [], 1)
    assert Caller(NORM).runs.startswith("norm:")
    assert len(world.compiled) == len(set(world.compiled)) > 0


@pytest.mark.parametrize("options", [{"deterministic": True}, {"specialize": "now"}])
def test_what_must_not_change_its_kernel_has_no_fallback(world, options):
    call = Caller(DEPTHWISE, may_defer=True, **options)
    assert (call.runs, call.upgrade) == ("depthwise:tiled", None)


def test_waiting_finishes_every_build(world):
    calls = [Caller(each, may_defer=True) for each in (DEPTHWISE, GROUPED, NORM)]
    pycudnn.wait_for_builds()
    world.compiled.clear()
    assert [each().partition(":")[0] for each in calls] == ["depthwise", "grouped", "norm"]
    assert (world.compiled, BUILDER.unfinished(), tiering.pending_upgrades()) == ([], [], [])


def test_after_a_failed_build_the_call_compiles(world):
    call = Caller(DEPTHWISE, may_defer=True)
    call(3)
    for build in BUILDER.unfinished():
        build.is_done = True
    assert (call(), call.upgrade) == ("depthwise:tiled", None)


@pytest.mark.parametrize("taps", [127, 129])
def test_a_filter_without_a_specialised_kernel_settles_quietly(world, caplog, taps):
    call = Caller(Problem((2, 8, 300), (8, 1, taps), dtype="float32", groups=8))
    for _ in range(6):
        call()
        world.build()
    assert (call.upgrade, caplog.records) == (None, [])


@pytest.fixture
def no_gc_callbacks():
    """Hypothesis and JAX add some, and Python drops an interrupt that arrives in one."""
    callbacks, gc.callbacks[:] = gc.callbacks[:], []
    yield
    gc.callbacks[:] = callbacks


@pytest.mark.usefixtures("no_gc_callbacks")
@pytest.mark.parametrize("problem", [DEPTHWISE, GROUPED, DENSE], ids=["depthwise", "grouped", "dense"])
def test_ctrl_c_at_any_moment_of_a_new_size_arrives_as_it_is(world, monkeypatch, problem):
    swallowed, rng = [], random.Random(0)
    monkeypatch.setattr(sys, "unraisablehook", lambda error: swallowed.append((error.exc_type, error.object)))
    sizes = (replace(problem, x_shape=(*problem.x_shape[:2], *sides)) for sides in product(range(5, 300), repeat=2))
    Caller(problem)
    world.build()
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for _ in range(150):
            batch = list(islice(sizes, 20))
            with suppress(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-5, 3e-3))
                for each in batch:
                    Caller(each)
                time.sleep(0.1)
                pytest.fail(f"the interrupt was lost in {swallowed}")
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
    call = Caller(problem)
    pycudnn.wait_for_builds()
    assert (call() == Caller(problem, specialize="now").runs, call.upgrade) == (True, None)
