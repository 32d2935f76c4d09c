import sys

import pytest

import pycudnn


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """On the CPU, the reference computes what the kernels would."""
    pytest.importorskip("torch")
    from tests.support.frontend import serving

    if request.param == "cuda":
        request.getfixturevalue("torch")
    with serving(request.param) as name:
        yield name


@pytest.fixture
def exact_hardswish(device, monkeypatch):
    """On CUDA, torch's kernels take a sixth and a third in float32, so they are no reference for float64."""
    from torch.nn import functional

    if device == "cuda":
        monkeypatch.setattr(functional, "hardswish", lambda z, inplace=False: z * functional.relu6(z + 3) / 6)


@pytest.fixture
def compiler(device):
    """On the CPU, Inductor would spend most of a minute in g++."""
    from torch._inductor import config

    with config.patch(compile_threads=1):
        yield "inductor" if device == "cuda" else "aot_eager"


@pytest.fixture
def package(modules):
    pycudnn.torch.install_causal_conv1d(force=True)
    return modules["causal_conv1d"]


@pytest.fixture
def modules(monkeypatch):
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    yield sys.modules
    for name in [name for name in sys.modules if name.startswith("causal_conv1d")]:
        del sys.modules[name]
