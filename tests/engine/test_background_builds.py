"""Fallbacks and background builds as a program meets them, with an empty disk cache and the real builder."""

import copy

import pytest

import pycudnn
from pycudnn._engine import tiering
from pycudnn._engine.builder import BUILDER
from pycudnn._engine.calls.binding import CALLS
from pycudnn._engine.calls.call import DeferredCall
from tests.support.building import with_the_builder

pytest.importorskip("torch")
from tests.support.frontend import only_pycudnn, serving
from tests.support.specializing import ANY_SIZE, SPECIALISED, cold, convolve, keep_calling, whole_numbers

pytestmark = pytest.mark.gpu


@pytest.fixture
def chosen(torch):
    """A builder that is running has the cache folder of an earlier test."""
    keep_calling(lambda: None, lambda: BUILDER._process is None or BUILDER._process.returncode is not None)
    with serving("cuda"), cold(period_ns=100_000_000) as names, with_the_builder():
        yield names
        keep_calling(lambda: None, lambda: not BUILDER.unfinished())


def deferred():
    return sum(type(call) is DeferredCall for _, call in CALLS.items())


def training_step(torch):
    """Returns a step of a grouped layer, a depthwise one and a norm, and the results that it must have."""
    nn = torch.nn
    layers = nn.Conv2d(48, 48, 3, groups=4, bias=False), nn.Conv2d(48, 48, 3, groups=48, bias=False), nn.BatchNorm2d(48)
    model, x = nn.Sequential(*layers).cuda().bfloat16(), torch.randn(4, 48, 14, 15, device="cuda").bfloat16()
    dy = torch.randn(4, 48, 10, 11, device="cuda").bfloat16()

    def step(model=model, x=x):
        y = model(x)
        return [each.detach().double() for each in (y, *torch.autograd.grad(y, model.parameters(), dy.to(y.dtype)))]

    return step, step(copy.deepcopy(model).double(), x.double())


def assert_near(results, expected):
    """Each of the three layers rounds to bfloat16."""
    for result, exact in zip(results, expected, strict=True):
        assert (result - exact).norm() <= 2**-6 * exact.norm()


@pytest.mark.quick
def test_torch_computes_the_first_step_and_our_kernels_take_over_unasked(torch, chosen):
    step, expected = training_step(torch)
    with pycudnn.torch.enable(), only_pycudnn():
        assert_near(step(), expected)
        assert (chosen, deferred()) == ([], 6)
        keep_calling(lambda: assert_near(step(), expected), lambda: not tiering.pending_upgrades())
    assert ({"grouped", SPECIALISED, "norm"} <= set(chosen), deferred()) == (True, 0)


@pytest.mark.quick
def test_a_capture_after_one_step_gets_the_best_kernels(torch, chosen):
    step, expected = training_step(torch)
    with pycudnn.torch.enable():
        step()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            captured = step()
    graph.replay()
    assert_near(captured, expected)
    assert (set(chosen), deferred()) == ({"grouped", SPECIALISED, "fused", "norm"}, 0)


def test_a_function_climbs_the_tiers(chosen):
    keep_calling(lambda: convolve("cuda"), lambda: SPECIALISED in chosen)
    assert chosen in (["general", ANY_SIZE, SPECIALISED], ["general", SPECIALISED])


@pytest.mark.quick_when(groups=1)
@pytest.mark.parametrize("groups", [1, 16])
@pytest.mark.parametrize("search", ["heuristic", "exhaustive"])
def test_a_call_that_was_evicted_can_be_captured(torch, monkeypatch, groups, search):
    x, w = whole_numbers("cuda", 2, 16, 9, 9), whole_numbers("cuda", 16, 16 // groups, 3, 3)
    with serving("cuda"), cold(), pycudnn.torch.enable(pycudnn.Options(search=search)), only_pycudnn():
        for name in ("calls", "plans"):
            monkeypatch.setattr(pycudnn._core.cache.NAMED_CACHES[name], "limit", 2)
        expected = torch.conv2d(x, w, groups=groups)
        for side in range(3, 6):
            pycudnn.conv(whole_numbers("cuda", 1, 16, side, side), w, groups=groups)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            captured = torch.conv2d(x, w, groups=groups)
    graph.replay()
    torch.testing.assert_close(captured, expected, rtol=0, atol=0.01)
