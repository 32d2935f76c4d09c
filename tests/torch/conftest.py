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
