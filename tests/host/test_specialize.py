"""`Options.specialize`, the process that builds in the background, and when slices are read in place."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import pycudnn

pytest.importorskip("torch")

from tests.support import new_lengths, sliced_calls
from tests.support.specializing import CHECKS
from tests.support.torch_on_host import on_the_host_device

_STARTS_A_BUILD = """
import os, signal, sys, time
from pycudnn._engine import builder
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job inherits it ignored.
builder._PROGRAM = "import time; time.sleep(100)"
started = builder.Builder([])
if (child := os.fork()) == 0:
    sys.exit()
os.waitpid(child, 0)
print(started._process.pid, started.has_ended(), flush=True)
input()
"""

_LOOKS_AHEAD = """
import os, sys, time
import pycudnn
from pycudnn._conv.operation import Convolution
from pycudnn._gpu import disk_cache
from pycudnn._gpu.device import described_h100
from pycudnn._engine.search import lookahead
layer = Convolution(pycudnn.Problem((2, 8, 9, 10), (8, 1, 3, 3), dtype="float32", stride=2, groups=8))
with lookahead.compiling_ahead(layer, pycudnn.Options(_provisional=True), described_h100()):
    time.sleep(0.2)
if sys.argv[1] == "fork" and os.fork() == 0:
    print(len(list(disk_cache.folder().glob("*.kernel"))))
"""


def _on_the_host(check):
    with on_the_host_device():
        check("cpu")


@pytest.mark.parametrize("check", CHECKS + new_lengths.CHECKS + new_lengths.C_CHECKS + sliced_calls.CHECKS)
def test_specialize(sanitized, check):
    sanitized(_on_the_host, check)


def test_specialize_takes_three_values():
    with pytest.raises(ValueError, match="specialize='later'"):
        pycudnn.Options(specialize="later")


@pytest.mark.parametrize(("ending", "printed"), [("exit", ""), ("fork", "2\n")])
def test_a_fork_or_an_exit_lets_a_backward_kernel_finish_compiling(tmp_path, ending, printed):
    environment = os.environ | {"PYCUDNN_CACHE_DIR": str(tmp_path)}
    run = subprocess.run([sys.executable, "-c", _LOOKS_AHEAD, ending], env=environment, capture_output=True, text=True)
    assert (run.returncode, run.stdout, run.stderr) == (0, printed, "")
    assert len(list(tmp_path.glob("kernels/*.kernel"))) == 2  # With its fold.


@pytest.mark.parametrize("ending", ["return", "Ctrl-C"])
def test_a_build_outlives_a_forked_child_but_not_the_program(ending):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", _STARTS_A_BUILD], **pipes, text=True, process_group=0) as program:
        build, has_ended = program.stdout.readline().split()
        if ending == "Ctrl-C":
            os.killpg(program.pid, signal.SIGINT)
        _, errors = program.communicate("\n", timeout=20)
    assert (has_ended, errors.count("Traceback")) == ("False", ending == "Ctrl-C")
    assert not Path("/proc", build).exists()
