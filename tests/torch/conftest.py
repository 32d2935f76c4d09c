import pytest


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """On the CPU, the reference computes what the kernels would."""
    pytest.importorskip("torch")
    from tests.support.frontend.common import serving

    if request.param == "cuda":
        request.getfixturevalue("torch")
    with serving(request.param) as name:
        yield name
