"""A repeated call of a fused model skips most of Dynamo's guards, and still notices any change."""

import copy
import gc
import os
import types
import weakref
from unittest import mock

import pytest

torch = pytest.importorskip("torch")

from torch import nn
from torch.nn.utils import parametrize

from pycudnn._core.torch_private import guards
from pycudnn.torch._fusion import backend, guarding, layer, tracing
from pycudnn.torch._fusion.derived import derived
from tests.support.fusion import Block, Wired, assert_same, fuse, images, prepared


def wiring(s, x):
    y = s.block(s.m(s.a(x))) * s.numbers[0] * s.table["scale"] * s.settings.scale
    try:
        y = y * s.optional
    except AttributeError:
        y = -y
    try:
        y = y * s.table["optional"]
    except KeyError:
        y = y * int(os.getenv("FUSED_SCALE", "1"))
    return y + 1 if x is s.previous else y


@pytest.fixture(scope="module")
def traced():
    model = Wired(wiring)
    model.block, model.previous = Block(nn.ReLU()), images("cpu")
    model.numbers, model.table, model.settings = [2], {"scale": 3}, types.SimpleNamespace(scale=4)
    return prepared(model, "cpu"), fuse(model, images("cpu"))


@pytest.fixture
def warm(traced):
    """Gives a model, an input, and a fused model that has its snapshot. A call that no trace serves warns."""
    (model, fused), x = copy.deepcopy(traced), images("cpu")
    with mock.patch.object(tracing, "MOST_TRACES", 0):
        while not fused._fusion.snapshots:
            assert_same(fused, model, x)
        # The copies share a trace, which records ever more rarely until a snapshot serves a call.
        assert_same(fused, model, x)
        yield model, x, fused


CHANGES = {
    "class": lambda s: setattr(s.block.activation, "__class__", nn.SiLU),
    "vars": lambda s: setattr(s.m, "__dict__", vars(s.m) | {"eps": 0.5}),
    "number": lambda s: setattr(s.a, "padding", (2, 2)),
    "method": lambda s: setattr(s.m, "forward", torch.tanh),
    "part": lambda s: s.block.project.__setitem__(3, nn.Tanh()),
    "hook": lambda s: s.block.norm.register_forward_hook(lambda _, __, y: -y),
    "pre-hook": lambda s: s.a.register_forward_pre_hook(lambda _, given: -given[0]),
    "bias": lambda s: setattr(s.block.depthwise, "bias", s.a.bias),
    "shape": lambda s: setattr(s.a.weight, "data", s.a.weight.data[:, :, :1]),
    "strides": lambda s: setattr(s.a.weight, "data", s.a.weight.data.mT),
    "gradient": lambda s: s.m.weight.requires_grad_(),
    "parametrization": lambda s: parametrize.register_parametrization(s.a, "weight", nn.Tanh()),
    "list": lambda s: s.numbers.insert(0, 5),
    "dict": lambda s: s.table.update(scale=5),
    "object": lambda s: setattr(s.settings, "scale", 5),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_after_some_calls_is_noticed(warm, change):
    model, x, fused = warm
    change(fused), change(model)
    with pytest.warns(RuntimeWarning, match="has been traced"):
        assert_same(fused, model, x)


@pytest.mark.parametrize(
    ("kind", "name"),
    [(Wired, "forward"), (nn.ReLU, "forward"), (nn.Conv2d, "_conv_forward")],
    ids=["model", "part", "helper"],
)
def test_a_method_that_is_replaced_on_a_class_is_noticed(warm, kind, name):
    model, x, fused = warm
    with (
        mock.patch.object(kind, name, lambda _, x, *__: x.sin()),
        pytest.warns(RuntimeWarning, match="has been traced"),
    ):
        assert_same(fused, model, x)


@pytest.mark.parametrize(
    "change",
    [
        lambda s: setattr(s, "optional", 5),
        lambda s: s.table.update(optional=5),
        lambda _: os.environ.update(FUSED_SCALE="5"),
    ],
    ids=["attribute", "key", "environment"],
)
def test_a_name_that_was_missing_is_noticed(warm, change):
    model, x, fused = warm
    with mock.patch.dict(os.environ):
        change(fused), change(model)
        with pytest.warns(RuntimeWarning, match="has been traced"):
            assert_same(fused, model, x)


def test_an_input_that_the_model_holds_is_noticed(warm):
    model, _, fused = warm
    with pytest.warns(RuntimeWarning, match="has been traced"), torch.no_grad():
        torch.testing.assert_close(fused(fused.previous), model(model.previous))


def test_a_call_in_another_mode_keeps_the_snapshot(warm):
    model, x, fused = warm
    with pytest.warns(RuntimeWarning, match="has been traced"), torch.no_grad(), torch.autocast("cpu"):
        fused(x)
    with mock.patch.object(guarding, "_Snapshot") as snapshot:
        assert_same(fused, model, x)
        with torch.inference_mode():
            fused(x)
    assert (snapshot.call_count, len(fused.fusions)) == (0, 3)


def test_a_tensor_that_keeps_its_own_guards_does_not_spoil_the_snapshot():
    model, x = prepared(Wired(lambda s, x: s.m(s.a(x + s.offset))), "cpu"), images("cpu")
    model.offset, is_shallow = images("cpu"), guards.has_shallow_checks
    with mock.patch.object(guards, "has_shallow_checks", lambda n: "offset" not in n.get_source() and is_shallow(n)):
        fused = fuse(model, x)
    with mock.patch.object(guarding, "_Snapshot", wraps=guarding._Snapshot) as snapshot:
        for _ in range(9):
            assert_same(fused, model, x)
    assert snapshot.call_count <= 1


def test_a_model_that_keeps_changing_is_seldom_recorded(warm):
    _, x, fused = warm
    with mock.patch.object(guarding, "_Snapshot", wraps=guarding._Snapshot) as snapshot, torch.no_grad():
        for step in range(40):
            fused.step = step
            fused(x)
    assert 1 <= snapshot.call_count <= 6


def test_a_snapshot_keeps_nothing_alive(traced):
    fused = copy.deepcopy(traced[1])
    with torch.no_grad():
        while not fused._fusion.snapshots:
            fused(images("cpu"))
    buffer, part = weakref.ref(fused.m.running_mean), weakref.ref(fused.block)
    fused.float()
    assert buffer() is None
    del fused
    gc.collect()
    assert part() is None


def test_the_first_layer_runs_before_the_other_weights_are_checked(warm):
    _, x, fused = warm
    calls = mock.Mock()
    with (
        mock.patch.object(backend, "derived", calls.check) as check,
        mock.patch.object(layer.Layer, "_step_by_step", calls.layer) as run,
        torch.no_grad(),
    ):
        check.side_effect, run.return_value = derived, x
        fused(x)
    assert [name for name, *_ in calls.mock_calls] == ["check", "layer", "check", "layer", "layer"]
