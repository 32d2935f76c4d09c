"""Provides the `gpu` marker, and the fixtures of the tests that have it."""

import fcntl
import gc
import importlib.util
import os
import sys
import tempfile
from functools import cache, partialmethod
from pathlib import Path

import pytest

import pycudnn
from pycudnn._gpu.gpu import gpu as find_gpu
from tests.support.gpu_memory import GpuMemory


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    required = item.config.getoption("--require-gpu") and item.get_closest_marker("gpu")
    if report.skipped and required and not item.get_closest_marker("needs_memory"):
        report.outcome, report.longrepr = "failed", f"--require-gpu forbids this skip. {report.longrepr[-1]}"
    return report


@cache
def _why_there_is_no_gpu():
    try:
        find_gpu(0)
    except pycudnn.UnavailableError as error:
        return f"needs a GPU: {error}"
    return None


def pytest_runtest_setup(item):
    """`--setup-plan` runs nothing, so it can check the fixtures of these tests on any machine."""
    if item.get_closest_marker("gpu") and not item.config.getoption("--setup-plan") and _why_there_is_no_gpu():
        pytest.skip(_why_there_is_no_gpu())


@pytest.fixture
def gpu(request):
    assert request.node.get_closest_marker("gpu"), "a test that uses the GPU must be marked `gpu`"
    return find_gpu(0)


@pytest.fixture
def memory(gpu):
    return GpuMemory(gpu)


@pytest.fixture
def most_of_the_gpu(torch, request):
    """Makes the tests that take up to 35 GiB run one at a time."""
    if torch.cuda.get_device_properties().total_memory < 40 << 30:
        request.applymarker(pytest.mark.needs_memory)
        pytest.skip("needs a GPU with 40 GiB")
    with Path(tempfile.gettempdir(), f"pycudnn-tests-{os.getuid()}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
        gc.collect()
        torch.cuda.empty_cache()
        pycudnn.clear_caches()


def strictest_capture_mode():
    """Once JAX has started, a thread of XLA's polls its streams, which may invalidate any global capture."""
    bridge = sys.modules.get("jax._src.xla_bridge")
    return "thread_local" if bridge and bridge.backends_are_initialized() else "global"


@pytest.fixture
def torch(gpu, monkeypatch):
    module = importlib.import_module("torch") if importlib.util.find_spec("torch") else None
    if module is None or not module.cuda.is_available():
        pytest.skip("needs a CUDA build of torch")
    module.manual_seed(0)
    graph = module.cuda.graph
    monkeypatch.setattr(graph, "__init__", partialmethod(graph.__init__, capture_error_mode=strictest_capture_mode()))
    return module
