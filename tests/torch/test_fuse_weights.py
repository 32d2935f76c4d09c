"""A fused model follows its weights, by whatever way they change, and costs nothing while they do not."""

import copy
import gc
import weakref
from unittest import mock

import pytest

torch = pytest.importorskip("torch")

from torch import nn
from torch.testing import assert_close

from pycudnn.torch._fusion import backend, derived
from pycudnn.torch._fusion.checksum import Checksum
from tests.support.frontend import only_pycudnn
from tests.support.fusion import Block, assert_same, fuse, images, prepared

on_a_gpu = pytest.mark.parametrize(
    "device", [pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.quick])], indirect=True
)


@pytest.fixture
def block(device):
    """Gives a model, an input, and the fused model."""
    model, x = prepared(Block(nn.ReLU()), device), images(device)
    return model, x, fuse(model, x)


def foreign(tensor):
    """Returns an alias whose writes torch does not connect with the tensor, like an array of another library."""
    return torch.from_dlpack(tensor.detach())


def assert_not_folded_again(fused, model, x):
    with mock.patch.object(backend.Program, "run") as fold:
        assert_same(fused, model, x)
    assert not fold.called


@pytest.mark.quick_when(device="cuda")
def test_weights_are_folded_again_however_they_change(device, block):
    model, x, fused = block
    other = prepared(Block(nn.ReLU()), device).state_dict()
    changes = [
        lambda each: each.load_state_dict(other),
        lambda each: each.norm.weight.data.mul_(2),
        lambda each: setattr(each.depthwise.weight, "data", each.depthwise.weight.flip(0)),
        lambda each: setattr(each.norm, "running_mean", each.norm.running_mean + 1),
        lambda each: each.load_state_dict(copy.deepcopy(other), assign=True),
        torch.inference_mode()(lambda each: each.project[1].running_var.add_(1)),
        lambda each: each.float().double(),
        lambda each: nn.utils.vector_to_parameters(torch.linspace(-1, 1, 176).to(x), each.parameters()),
    ]
    for change in changes:
        change(fused), change(model)
        assert_same(fused, model, x)
        assert len(fused.fusions) == 2
    assert_close(fused.to("cpu", torch.float32)(x.cpu().float()), model(x).cpu().float())


def test_it_may_go_to_the_meta_device_and_be_loaded_again(block):
    model, x, fused = block
    assert fused.to("meta")(x.to("meta")).shape == model(x).shape
    fused.to_empty(device=x.device).load_state_dict(model.state_dict())
    assert_same(fused, model, x)


def test_weights_are_folded_once_and_freed_with_the_model(device):
    model, x, folded = prepared(Block(nn.ReLU()), device), images(device), []
    fused, run = fuse(model, x), backend.Program.run

    def watched(*arguments):
        folded.append(weakref.ref((weights := run(*arguments)).w))
        return weights

    with mock.patch.object(backend.Program, "run", watched):
        assert_same(fused, model, x)
        assert_same(fused, model, x[:1])
    assert len(folded) == 2
    del fused
    gc.collect()
    assert [each() for each in folded] == [None, None]


@pytest.mark.quick_when(device="cuda", then="load")
@pytest.mark.parametrize("then", ["call", "load", "cast", "fuse"])
def test_an_address_may_be_kept_and_written_to_later(block, then):
    model, x, fused = block
    aliases = [foreign(each.project[1].running_var) for each in (fused, model)]
    {
        "call": lambda: fused(x),
        "load": lambda: fused.load_state_dict(model.state_dict()),
        "cast": fused.double,
        "fuse": lambda: fuse(fused, x),
    }[then]()
    for _ in range(2):
        assert_same(fused, model, x)
        assert_not_folded_again(fused, model, x)
        for alias in aliases:
            alias[-1] += 1
    assert_same(fused, model, x)


def test_traces_that_share_weights_notice_a_write_that_was_undone(block):
    model, x, fused = block
    aliases = [foreign(each.norm.bias) for each in (fused, model)]
    for given in (x, x[:1], x):
        assert_same(fused, model, given)
        for alias in aliases:
            alias.neg_()


@pytest.mark.parametrize("source", ["assigned", "borrowed", "shared", "copied"])
def test_weights_from_elsewhere_may_be_written_to_unseen(source):
    model, x = prepared(Block(nn.ReLU()), "cpu"), images("cpu")
    fused, state = fuse(model, x), copy.deepcopy(model.state_dict())
    if source in ("shared", "copied"):
        fused = fused.share_memory() if source == "shared" else copy.deepcopy(fused)
        array = fused.norm.weight.numpy()
    else:
        array = state["norm.weight"].numpy()
        state |= {"norm.weight": torch.from_numpy(array)} if source == "borrowed" else {}
        fused.load_state_dict(state, assign=True)
    assert_same(fused, model, x)
    assert_not_folded_again(fused, model, x)
    array[:] = model.norm.weight.data[:] = 3
    assert_same(fused, model, x)


@pytest.mark.quick_when(device="cuda")
def test_weights_that_nobody_else_can_write_to_are_not_read_again(device):
    model, x = prepared(Block(nn.ReLU()), "cpu", torch.float32), images(device)
    with mock.patch.object(derived, "Checksum", wraps=Checksum) as checksum:
        fused = fuse(model, images("cpu", dtype=torch.float32)).to(x)
        assert_same(fused, model.to(x), x)
        fused.load_state_dict(prepared(model, device).state_dict())
        assert_close(fused.state_dict(), model.state_dict())
        assert_same(fused, model, x[:1])
        assert_same(fuse(model, x), model, x)
    assert not checksum.called


@pytest.mark.quick_when(device="cuda")
def test_a_checksum_covers_each_element_of_any_view(device):
    whole = torch.randn(3, 5, 40_000, device=device).half()
    views = [whole[0], whole[1, :, 1::7].T, whole[2, 0, 3], whole[2, 1:2].expand(2, -1), whole[2, :0]]
    checksum = Checksum(views)
    for view in views[:-1]:
        for corner in (0, -1):
            assert checksum.matches(views)
            (element := view[(corner,) * view.dim()]).neg_()
            assert not checksum.matches(views)
            element.neg_()


@on_a_gpu
@pytest.mark.parametrize("write", ["load", "step"])
def test_a_cuda_graph_may_write_the_weights(block, write):
    model, x, fused = block
    state = model.state_dict()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        fused.load_state_dict(state) if write == "load" else fused.norm.bias.copy_(state["norm.bias"])
    for _ in range(2):
        assert_same(fused, model, x)
        state["norm.bias"].normal_()
        graph.replay()
    assert_same(fused, model, x)


@on_a_gpu
@pytest.mark.parametrize("is_exclusive", [True, False])
def test_it_is_captured_and_replayed_with_new_weights(block, is_exclusive):
    model, x, fused = block
    fused = fused if is_exclusive else copy.deepcopy(fused)
    fused(x)
    with only_pycudnn(), torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = fused(x)
    for change in ("none", "load", "write and call", "load"):
        if change == "load":
            fused.load_state_dict(prepared(model, "cuda").state_dict())
        elif change == "write and call":
            fused.norm.bias.copy_(model.norm.bias.data.normal_())
            fused(x)
        x.normal_()
        graph.replay()
        assert_close(y, model(x))


def test_loading_folds_at_once_what_a_capture_has_read(block):
    model, x, fused = block
    with mock.patch.object(backend, "is_capturing", return_value=True):
        fused(x), fused(x)
    with mock.patch.object(backend.Program, "run", autospec=True, side_effect=backend.Program.run) as fold:
        fused.load_state_dict(prepared(model, x.device).state_dict())
    assert fold.call_count == 2
    assert all(map(derived.is_exclusive, fused.parameters()))
    assert_not_folded_again(fused, model, x)


@pytest.mark.parametrize("change", ["cast", "assign"])
def test_a_capture_does_not_keep_weights_that_the_model_has_replaced(block, change):
    model, x, fused = block
    with mock.patch.object(backend, "is_capturing", return_value=True):
        fused(x)
    old = weakref.ref(fused.depthwise.weight.untyped_storage())
    if change == "cast":
        fused.float().double()
    fused.load_state_dict(copy.deepcopy(model.state_dict()), assign=change == "assign")
    assert_same(fused, model, x)
    gc.collect()
    assert old() is None
