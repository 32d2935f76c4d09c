import pytest

from tests.support.targets import InWorker


def _cpu_tensors_on_the_host_device():
    from tests.support.torch_on_host import on_the_host_device

    with on_the_host_device():
        yield "cpu"


@pytest.fixture
def device(target, request):
    """The name of the torch device whose tensors our kernels compute on that target."""
    if isinstance(target, InWorker):
        yield InWorker(_cpu_tensors_on_the_host_device)
    else:
        from tests.support.frontend import serving

        request.getfixturevalue("torch")
        with serving("cuda") as name:
            yield name
