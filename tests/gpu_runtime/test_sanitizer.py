import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from pycudnn._gpu.source import kernel_files

pytestmark = pytest.mark.gpu

QUICK = ["-m", "quick", "-k"]


@pytest.mark.parametrize(
    ("tool", "file", "selection"),
    [
        *(
            (tool, file, ["-m", "gpu"])
            for tool in ("memcheck", "racecheck")
            for file in ("conv/test_kernels.py", "causal/test_kernels.py", "norm/test_kernels.py")
        ),
        pytest.param(
            "memcheck", "conv/test_kernels.py", [*QUICK, "any_size or grouped or general"], marks=pytest.mark.quick
        ),
        pytest.param("racecheck", "norm/test_kernels.py", [*QUICK, "stays_in_its_set"], marks=pytest.mark.quick),
    ],
)
def test_compute_sanitizer_finds_nothing(tool, file, selection, pytestconfig):
    if shutil.which("compute-sanitizer") is None:
        pytest.skip("needs compute-sanitizer, from the CUDA toolkit")
    ours = [f"--kernel-name=kne={name.removesuffix('.cu')}" for name in kernel_files() if name.endswith(".cu")]
    # cuda-bindings probes for driver functions that may not exist, and cuDNN for features.
    sanitizer = ["compute-sanitizer", f"--tool={tool}", "--error-exitcode=1", "--report-api-errors=no", *ours]
    tests = ["-m", "pytest", "-q", "--require-gpu", *selection, f"--seeds={pytestconfig.getoption('--seeds')}"]
    finished = subprocess.run(
        [*sanitizer, sys.executable, *tests, "-p", "no:cacheprovider", Path(__file__).parents[1] / file],
        env=os.environ | {"PYCUDNN_TEST_SANITIZED": "1"},
        capture_output=True,
        text=True,
    )
    print(finished.stdout[:6000], finished.stdout[-500:], finished.stderr[-2000:], sep="\n...\n")
    assert finished.returncode == 0
    assert "SUMMARY: 0 " in finished.stdout
