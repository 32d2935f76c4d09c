"""`pycudnn.torch` with CPU tensors, which the reference computes, standing in for CUDA's."""

import os
import subprocess
import sys

import pytest

pytest.importorskip("torch")

from tests.support.frontend.common import serving
from tests.support.frontend.derivatives import TestDerivatives, route
from tests.support.frontend.functions import TestFunctions
from tests.support.frontend.models import TestModels
from tests.support.frontend.opinfo import TestOpInfo, worker
from tests.support.frontend.switching import TestSwitching

__all__ = ["TestDerivatives", "TestFunctions", "TestModels", "TestOpInfo", "TestSwitching", "route", "worker"]


@pytest.fixture
def device():
    with serving("cpu") as name:
        yield name


@pytest.fixture
def compiler():
    """Inductor would spend most of a minute in g++."""
    return "aot_eager"


def run(program, *flags, **environment):
    done = subprocess.run(
        [sys.executable, *flags, "-c", program], capture_output=True, text=True, env=os.environ | environment
    )
    assert done.returncode == 0, done.stderr
    return done.stderr


def test_torch_is_imported_on_first_use_and_a_process_can_end_while_enabled():
    program = "import sys, pycudnn; assert 'torch' not in sys.modules; pycudnn.torch.enable()"
    assert run(program, PYCUDNN_NATIVE="1") == ""


def test_the_python_replay_warns_once():
    program = """if True:
        import pycudnn.torch
        for _ in range(2):
            with pycudnn.torch.enable():
                pass
    """
    assert run(program, "-Walways::RuntimeWarning", PYCUDNN_NATIVE="0").count("<string>:4: RuntimeWarning") == 1
    assert run(program, PYCUDNN_NATIVE="1") == ""


def test_without_torchs_private_names_the_cpu_works_and_enable_refuses():
    run("""if True:
        import pytest, torch
        del torch._C._dynamo.guards._empty_strided_cuda, torch._C._select_conv_backend, torch._C._get_cudnn_benchmark
        del torch._C._dynamo.eval_frame._FrameAction
        import pycudnn.torch
        x, w = torch.ones(1, 2, 4), torch.ones(3, 2, 2)
        for y in (pycudnn.conv(x, w, out=torch.empty(1, 3, 3)), pycudnn.conv(x, w), pycudnn.torch.conv1d(x, w)):
            assert y.tolist() == [[[4] * 3] * 3]
        pytest.raises(pycudnn.UnavailableError, pycudnn.torch.enable).match("lacks .*torch._C._select_conv_backend")
    """)
