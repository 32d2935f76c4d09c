"""`pycudnn.torch`'s causal convolution on CPU tensors: in plain PyTorch, and by the operators that a GPU gets."""

import subprocess
import sys
from contextlib import nullcontext
from importlib.util import find_spec

import pytest

torch = pytest.importorskip("torch")

import pycudnn.torch
from tests.support.frontend.causal import TestCausal, alone
from tests.support.frontend.common import randn, serving

__all__ = ["TestCausal"]


@pytest.fixture(params=["plain", "operators"])
def device(request):
    with serving("cpu") if request.param == "operators" else nullcontext():
        yield "cpu"


@pytest.fixture
def compiler():
    return "aot_eager"


@pytest.fixture
def modules():
    yield sys.modules
    for name in [name for name in sys.modules if name.partition(".")[0] == "causal_conv1d"]:
        del sys.modules[name]


def test_the_package_can_be_imported_and_found_once_it_is_installed(modules):
    assert [pycudnn.torch.install_causal_conv1d() for _ in range(2)] == [True, True]
    import causal_conv1d
    from causal_conv1d.causal_conv1d_interface import causal_conv1d_update
    from causal_conv1d.causal_conv1d_varlen import causal_conv1d_varlen_states

    assert find_spec("causal_conv1d") is causal_conv1d.__spec__
    assert causal_conv1d.causal_conv1d_fn is pycudnn.torch.causal_conv1d_fn
    assert causal_conv1d_update is pycudnn.torch.causal_conv1d_update
    assert causal_conv1d_varlen_states is pycudnn.torch.causal_conv1d_varlen_states


@pytest.mark.parametrize("is_imported", [False, True])
def test_the_real_package_is_replaced_only_by_force(modules, tmp_path, monkeypatch, is_imported):
    (tmp_path / "causal_conv1d.py").write_text("causal_conv1d_fn = 'theirs'")
    monkeypatch.syspath_prepend(tmp_path)
    if is_imported:
        __import__("causal_conv1d")
    with pytest.warns(RuntimeWarning, match="force=True"):
        assert not pycudnn.torch.install_causal_conv1d()
    assert __import__("causal_conv1d").causal_conv1d_fn == "theirs"
    assert pycudnn.torch.install_causal_conv1d(force=True)
    assert __import__("causal_conv1d").causal_conv1d_fn is pycudnn.torch.causal_conv1d_fn


def test_the_functions_that_mamba_ssm_calls_write_into_slices_of_its_own(modules):
    pycudnn.torch.install_causal_conv1d()
    from causal_conv1d.cpp_functions import causal_conv1d_bwd_function, causal_conv1d_fwd_function

    xz, weight, bias = leaves = randn("cpu", (12, 2, 9), (6, 4), (6,))
    x, dy, dxz = xz.transpose(0, 1)[:, :6], torch.randn(2, 6, 9).double(), torch.zeros_like(xz)
    y = causal_conv1d_fwd_function(x, weight, bias, None, None, None, True)
    _, *others = causal_conv1d_bwd_function(
        x, weight, bias, dy, None, None, None, dxz.transpose(0, 1)[:, :6], False, True
    )
    expected, _ = alone(x, weight, bias)
    torch.testing.assert_close((y, dxz, *others), (expected, *torch.autograd.grad(expected, leaves, dy), None))


@pytest.mark.parametrize("name", ["mamba", "qwen3_next", "lfm2", "packing"])
def test_models_of_transformers(name):
    if find_spec("transformers") is None:
        pytest.skip("needs transformers")
    subprocess.run([sys.executable, "-m", "tests.support.language_models", name, "cpu"], check=True)
