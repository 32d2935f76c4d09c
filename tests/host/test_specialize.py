"""`Options.specialize`, and the process that builds in the background."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import pycudnn

pytest.importorskip("torch")

from tests.support.specializing import CHECKS
from tests.support.torch_on_host import on_the_host_device

_STARTS_A_BUILD = """
import os, sys, time
from pycudnn._search import builder
builder._PROGRAM = "import time; time.sleep(100)"
started = builder.Builder([])
if (child := os.fork()) == 0:
    sys.exit()
os.waitpid(child, 0)
print(started._process.pid, started.has_ended(), flush=True)
input()
"""


def _on_the_host(check):
    with on_the_host_device():
        check("cpu")


@pytest.mark.parametrize("check", CHECKS)
def test_specialize(sanitized, check):
    sanitized(_on_the_host, check)


def test_specialize_takes_three_values():
    with pytest.raises(ValueError, match="specialize='later'"):
        pycudnn.Options(specialize="later")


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
