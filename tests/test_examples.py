"""Every example runs as a program, and some run in host memory too. Each checks its own results."""

import os
import runpy
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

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


@pytest.mark.gpu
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


@pytest.mark.parametrize(("name", "says"), [("cupy_autograd", "finite differences"), ("nhwc_hwio", "(2, 5, 5, 16)")])
def test_with_numpy_in_the_place_of_cupy(name, says, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(asarray=np.asarray, asnumpy=np.asarray, empty=np.empty))
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"))
    assert says in capsys.readouterr().out


def test_tiled_gradients(capsys):
    pytest.importorskip("torch")
    runpy.run_path(str(ROOT / "examples" / "tiled_gradients.py"))
    assert capsys.readouterr().out.count("is off by") == 2


def test_packed_sequences(capsys):
    pytest.importorskip("torch")
    runpy.run_path(str(ROOT / "examples" / "packed_sequences.py"))
    assert "decoded" in capsys.readouterr().out
