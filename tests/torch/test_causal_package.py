"""`install_causal_conv1d`, and the libraries that import the package which it stands in for."""

import types
from importlib.util import find_spec

import pytest

torch = pytest.importorskip("torch")

import pycudnn.torch
from tests.support.causal_in_torch import alone
from tests.support.frontend import randn


def test_the_package_can_be_imported_and_found_once_it_is_installed(modules):
    assert [pycudnn.torch.install_causal_conv1d() for _ in range(2)] == [True, True]
    import causal_conv1d
    from causal_conv1d.causal_conv1d_interface import causal_conv1d_update
    from causal_conv1d.causal_conv1d_varlen import causal_conv1d_varlen_states

    assert find_spec("causal_conv1d") is causal_conv1d.__spec__
    assert causal_conv1d.__version__ == "1.7.0"
    assert causal_conv1d_update is causal_conv1d.causal_conv1d_update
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
    assert __import__("causal_conv1d").causal_conv1d_fn.__module__.startswith("pycudnn.")


def test_the_package_has_its_references(package):
    from causal_conv1d.causal_conv1d_interface import causal_conv1d_ref, causal_conv1d_update_ref

    x, weight, bias, first = randn("cpu", (2, 6, 9), (6, 4), (6,), (2, 6, 3))
    y, state = causal_conv1d_ref(x[..., :8], weight, bias, first, True, activation="silu")
    last = causal_conv1d_update_ref(x[..., 8], state, weight, bias, "silu")
    torch.testing.assert_close((torch.cat([y, last[..., None]], 2), state), alone(x, weight, bias, first))


def test_the_package_still_takes_offsets_and_a_dilation_and_refuses_what_is_wrong(package):
    x, weight, bias = randn("cpu", (1, 6, 9), (6, 4), (6,))
    y = package.causal_conv1d_fn(x, weight, bias, activation="silu", cu_seqlens=torch.tensor([0, 9]), dilation=2)
    torch.testing.assert_close(y, alone(x, weight, bias, dilation=2)[0])
    with pytest.raises(pycudnn.ArgumentError, match="activation='unknown'"):
        package.causal_conv1d_fn(x, weight, activation="unknown")
    with pytest.raises(pycudnn.ArgumentError, match=r"weight\.shape=\(1, 40\) must be \(6, 40\)"):
        package.causal_conv1d_fn(x, torch.ones(1, 40))


def test_mamba_ssm_may_have_been_imported_without_the_package(modules, monkeypatch):
    layers = types.SimpleNamespace(causal_conv1d_fn=None, causal_conv1d_fwd_function=None, causal_conv1d_cuda=None)
    monkeypatch.setitem(modules, "mamba_ssm.ops.selective_scan_interface", layers)
    pycudnn.torch.install_causal_conv1d()
    assert vars(layers) == {
        "causal_conv1d_fn": modules["causal_conv1d"].causal_conv1d_fn,
        "causal_conv1d_fwd_function": modules["causal_conv1d.cpp_functions"].causal_conv1d_fwd_function,
        "causal_conv1d_cuda": modules["causal_conv1d_cuda"],
    }


def test_older_releases_of_mamba_ssm_find_the_extension(package):
    import causal_conv1d_cuda

    x, weight, bias, dy = randn("cpu", (2, 6, 9), (6, 4), (6,), (2, 6, 9))
    y = causal_conv1d_cuda.causal_conv1d_fwd(x, weight, bias, None, None, None, True)
    gradients = causal_conv1d_cuda.causal_conv1d_bwd(x, weight, bias, dy, None, None, None, None, False, True)
    expected, _ = alone(x, weight, bias)
    torch.testing.assert_close((y, *gradients), (expected, *torch.autograd.grad(expected, (x, weight, bias), dy), None))
