"""Under `enable()`, torch computes a cheap layer of many sizes until one of them keeps coming."""

from functools import partial
from unittest import mock

import pytest

torch = pytest.importorskip("torch")

import pycudnn.torch
from pycudnn._engine import tiering
from pycudnn._engine.calls.binding import CALLS
from tests.support.frontend import counting
from tests.support.specializing import whole_numbers


def call_at(layer, device, size):
    """Returns a function that calls the layer, and the result that it must have."""
    if layer == "norm":
        function, shapes = partial(torch.nn.functional.group_norm, num_groups=2), [(2, 6, size, 5)]
    elif layer == "image":
        function, shapes = partial(torch.conv2d, groups=6), [(2, 6, size, 5), (6, 1, 3, 3)]
    else:
        function, shapes = (lambda x, w: torch.conv1d(x.mT, w, padding=2, groups=6)), [(1, size, 6), (6, 1, 3)]
    tensors = [whole_numbers(device, *shape) for shape in shapes]
    return partial(function, *tensors), function(*tensors)


@pytest.fixture(params=["norm", "image", "sequence"])
def calls(request, device):
    """Has the calls at five sizes. Each has been made once, and only the first three were bound."""
    made = [call_at(request.param, device, size) for size in range(40, 45)]
    pycudnn.clear_caches()
    with mock.patch.object(tiering, "_PERIOD_NS", 0), pycudnn.torch.enable(), counting() as counts:
        for call, expected in made:
            torch.testing.assert_close(call(), expected)
        assert len(CALLS) == 3
        yield made
    assert counts["torch"] == 0
    pycudnn.clear_caches()


def test_a_size_that_keeps_coming_is_bound(calls):
    (call, expected), counts = calls[-1], []
    for _ in range(2):
        torch.testing.assert_close(call(), expected)
        counts.append(len(CALLS))
    assert counts == [3, 4]


def test_after_waiting_every_size_is_bound(calls):
    pycudnn.wait_for_builds()
    for call, expected in calls:
        torch.testing.assert_close(call(), expected)
    assert ([call.upgrade for _, call in CALLS.items()], tiering.pending_upgrades()) == ([None] * 5, [])


@pytest.mark.quick
@pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
def test_a_size_that_torch_has_run_can_be_captured(calls, request):
    """A convolution is bound for the capture. A norm stays torch's, since binding it runs torch's kernel too."""
    call, expected = calls[-1]
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = call()
    graph.replay()
    torch.testing.assert_close(captured, expected)
    if request.node.callspec.params["calls"] == "norm":
        assert len(CALLS) == 3
    else:
        assert (len(CALLS), CALLS.items()[-1][1].upgrade) == (4, None)
