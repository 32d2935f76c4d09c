import pytest

import pycudnn

pytest.importorskip("torch")

from tests.support.frontend.common import serving
from tests.support.specializing import ANY_SIZE, CHECKS, SPECIALISED, cold, whole_numbers


@pytest.mark.usefixtures("torch")
@pytest.mark.parametrize("check", CHECKS)
def test_specialize(check):
    with serving("cuda"):
        check("cuda")


@pytest.mark.parametrize("route", ["function", "enable"])
@pytest.mark.parametrize("x_shape", [(4, 16, 12, 13), (4, 16, 100)])
def test_a_capture_takes_the_specialised_kernel(torch, route, x_shape):
    x, w = whole_numbers("cuda", *x_shape), whole_numbers("cuda", 16, 1, *[3] * len(x_shape[2:]))
    conv = pycudnn.conv if route == "function" else getattr(torch.nn.functional, f"conv{x.ndim - 2}d")
    with serving("cuda"), cold() as chosen, pycudnn.torch.enable():
        expected = conv(x, w, groups=16)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            captured = conv(x, w, groups=16)
        assert chosen == [ANY_SIZE, SPECIALISED]
    graph.replay()
    assert torch.equal(captured, expected)
