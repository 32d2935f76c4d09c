import pytest


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """On the CPU, the reference computes what the kernels would."""
    torch = pytest.importorskip("torch")
    from tests.support.frontend.common import serving

    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU and a CUDA build of torch")
    with serving(request.param) as name:
        yield name
