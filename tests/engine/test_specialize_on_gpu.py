import pytest

import pycudnn
from pycudnn._engine.calls.binding import CALLS
from pycudnn._gpu import native

pytest.importorskip("torch")

from tests.support import new_lengths, sliced_calls
from tests.support.frontend.common import serving
from tests.support.specializing import ANY_SIZE, CHECKS, SPECIALISED, cold, keep_calling, whole_numbers

pytestmark = pytest.mark.gpu

_C_CHECKS = () if native.is_turned_off() else new_lengths.C_CHECKS


@pytest.mark.quick_when(check=(CHECKS[0], *_C_CHECKS[:1], sliced_calls.CHECKS[0]))
@pytest.mark.usefixtures("torch")
@pytest.mark.parametrize("check", CHECKS + new_lengths.CHECKS + _C_CHECKS + sliced_calls.CHECKS)
def test_specialize(check):
    with serving("cuda"):
        check("cuda")


@pytest.mark.quick_when(route="enable", x_shape=((4, 16, 100),))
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


@pytest.mark.quick
def test_cublas_is_the_fallback_of_a_pointwise_layer_of_many_sizes_until_one_keeps_coming(torch):
    w = whole_numbers("cuda", 24, 16, 1, 1)

    def convolve(side):
        x = whole_numbers("cuda", 2, 16, side, 8)
        expected = pycudnn.reference.conv(x.cpu().numpy(), w.cpu().numpy())
        assert (torch.nn.functional.conv2d(x, w).cpu().numpy() == expected).all()
        return x

    with serving("cuda"), cold(period_ns=20_000_000) as chosen, pycudnn.torch.enable():
        *_, x = map(convolve, range(4, 9))
        assert chosen == ["graph"] * 3 + ["matmul"] * 2
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            captured = torch.nn.functional.conv2d(x, w)
        graph.replay()
        assert torch.equal(captured, torch.nn.functional.conv2d(x, w))
        assert chosen[5:] == ["graph"]
        keep_calling(lambda: convolve(7), lambda: len(chosen) > 6)
        assert chosen[6:] == ["graph"]
        assert not any(call.upgrade for _, call in CALLS.items())
