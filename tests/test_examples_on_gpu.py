"""Every example runs as a program. Each checks its own results."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

pytestmark = pytest.mark.gpu

ROOT = Path(__file__).parents[1]
# The libraries that each needs, and its arguments.
EXAMPLES = {
    "conv_bias_relu_graph": ([], []),
    "cupy_autograd": (["cupy"], []),
    "cupy_cnn": (["cupy"], []),
    "flax_mobilenet": (["flax", "optax"], []),
    "nhwc_hwio": (["cupy"], []),
    "packed_sequences": (["torch"], []),
    "raw_pointers_in_a_graph": ([], []),
    "tiled_gradients": (["torch"], []),
    "timm_model": (["torch", "timm"], ["--model", "convnext_atto", "--batch", "4"]),
}


@pytest.mark.quick_when(script=(ROOT / "examples/raw_pointers_in_a_graph.py", ROOT / "examples/cupy_autograd.py"))
@pytest.mark.quick_when(script=ROOT / "examples/cupy_cnn.py")
@pytest.mark.parametrize("script", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.stem)
def test_example(script, request):
    libraries, arguments = EXAMPLES[script.stem]
    if "torch" in libraries:
        request.getfixturevalue("torch")
    if missing := [library for library in libraries if find_spec(library) is None]:
        pytest.skip(f"needs {' and '.join(missing)}")
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    done = subprocess.run(
        [sys.executable, script, *arguments], env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout
