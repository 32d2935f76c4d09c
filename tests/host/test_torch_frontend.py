"""`pycudnn.torch` with CPU tensors, which the reference computes, standing in for CUDA's."""

import subprocess
import sys

import pytest

pytest.importorskip("torch")

from tests.support.frontend.common import serving
from tests.support.frontend.derivatives import TestDerivatives, route
from tests.support.frontend.functions import TestFunctions
from tests.support.frontend.models import TestModels
from tests.support.frontend.opinfo import TestOpInfo, worker

__all__ = ["TestDerivatives", "TestFunctions", "TestModels", "TestOpInfo", "route", "worker"]


@pytest.fixture
def device():
    with serving("cpu") as name:
        yield name


@pytest.fixture
def compiler():
    """Inductor would spend most of a minute in g++."""
    return "aot_eager"


def test_torch_is_imported_on_first_use_and_a_process_can_end_while_enabled():
    program = "import sys, pycudnn; assert 'torch' not in sys.modules; pycudnn.torch.enable()"
    done = subprocess.run(
        [sys.executable, "-Wignore:every convolution passes", "-c", program], capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")
