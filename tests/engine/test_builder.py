"""The process that compiles in the background."""

import os
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest

from pycudnn._engine import builder
from pycudnn._gpu import disk_cache
from pycudnn._gpu.nvrtc import compile_kernel
from pycudnn._gpu.source import Source
from tests.support.building import with_the_builder

_BUILDS = """
import os, signal, sys, time
from functools import partial
from pathlib import Path
from pycudnn._engine.builder import BUILDER

signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job inherits it ignored.
os.chdir(sys.argv[1])
build = BUILDER.submit("first", partial(Path.touch, Path("built")))
BUILDER.submit("second", partial(time.sleep, 100))
while not build.is_done:
    time.sleep(0.01)
if (child := os.fork()) == 0:
    sys.exit()
os.waitpid(child, 0)
print("builder", BUILDER._process.pid, BUILDER._process.poll(), flush=True)
input()
"""


@pytest.fixture
def own_builder(monkeypatch):
    monkeypatch.setattr("pycudnn._core.cache.NAMED_CACHES", {})
    with with_the_builder():
        yield (made := builder.Builder())
    made.stop()


def finish(*builds):
    deadline = time.monotonic() + 60
    while not all(each.is_done for each in builds):
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize("ending", ["return", "Ctrl-C"])
def test_the_process_ignores_its_surroundings_and_ends_with_the_program(tmp_path, ending):
    """A sitecustomize prints, the new folder shadows a module, and a forked child exits."""
    (tmp_path / "random.py").write_text("open('shadowed', 'w').close(); raise ImportError")
    (site := tmp_path / "site").mkdir()
    (site / "sitecustomize.py").write_text("print('Loading plugins')")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (site, Path(__file__).parents[2])))}
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [sys.executable, "-W", "ignore", "-c", _BUILDS, tmp_path]
    with subprocess.Popen(command, **pipes, env=environment, text=True, process_group=0) as program:
        _, process, status = next(line for line in program.stdout if line.startswith("builder")).split()
        if ending == "Ctrl-C":
            os.killpg(program.pid, signal.SIGINT)
        _, errors = program.communicate("\n", timeout=20)
    assert (status, errors.count("Traceback"), "wait for their kernels" in errors) == (
        "None",
        ending == "Ctrl-C",
        False,
    )
    assert ((tmp_path / "built").exists(), (tmp_path / "shadowed").exists()) == (True, False)
    assert not Path("/proc", process).exists()


def test_kernels_arrive_although_no_folder_can_be_written(own_builder, monkeypatch):
    for name in ("PYCUDNN_CACHE_DIR", "TMPDIR"):
        monkeypatch.setenv(name, str(Path(__file__, "not a folder")))
    monkeypatch.setattr("tempfile.tempdir", os.environ["TMPDIR"])
    disk_cache.unwritten.clear()
    jobs = partial(int, "a job that raises"), lambda: "one that cannot be pickled"
    jobs += (partial(compile_kernel, Source.of("fill_random", T="float"), 90),)
    finish(*(own_builder.submit(job, job) for job in jobs))
    assert len(disk_cache.unwritten) == 1


@pytest.mark.parametrize(("target", "value"), [(f"{builder.__name__}._PROGRAM", "1 / 0"), ("sys.executable", "/none")])
def test_builds_end_with_one_warning_if_there_is_no_process(own_builder, monkeypatch, caplog, target, value):
    monkeypatch.setattr(target, value)
    for key in range(2):
        finish(own_builder.submit(key, print))
    assert ["no process can compile" in each.message for each in caplog.records] == [True]
