"""The other tests run through the C replay. This runs a few of them again through the Python one."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.gpu


@pytest.mark.quick
@pytest.mark.usefixtures("torch")
@pytest.mark.parametrize(
    ("file", "selection"),
    [
        ("test_plans.py", "first_call_can_be_captured"),
        ("conv/test_matmul.py", "every_candidate"),
        ("torch/test_frontend.py", "training_step"),
    ],
)
def test_python_replays_every_kind_of_launch(file, selection):
    arguments = ["-q", "--require-gpu", "-m", "quick", "-k", selection, "-p", "no:cacheprovider"]
    finished = subprocess.run(
        [sys.executable, "-m", "pytest", *arguments, Path(__file__).parents[1] / file],
        env=os.environ | {"PYCUDNN_NATIVE": "0"},
        capture_output=True,
        text=True,
    )
    assert finished.returncode == 0, finished.stdout[-4000:]
