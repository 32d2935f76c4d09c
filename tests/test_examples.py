"""The examples that make sense in host memory. Each checks its own results."""

import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.parametrize(("name", "says"), [("cupy_autograd", "finite differences"), ("nhwc_hwio", "(2, 5, 5, 16)")])
def test_with_numpy_in_the_place_of_cupy(name, says, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(asarray=np.asarray, asnumpy=np.asarray, empty=np.empty))
    runpy.run_path(str(EXAMPLES / f"{name}.py"))
    assert says in capsys.readouterr().out


def test_tiled_gradients(capsys):
    pytest.importorskip("torch")
    runpy.run_path(str(EXAMPLES / "tiled_gradients.py"))
    assert capsys.readouterr().out.count("is off by") == 2


def test_packed_sequences(capsys):
    pytest.importorskip("torch")
    runpy.run_path(str(EXAMPLES / "packed_sequences.py"))
    assert "decoded" in capsys.readouterr().out
