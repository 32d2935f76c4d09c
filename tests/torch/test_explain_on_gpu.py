"""`explain` with real times, on models of the kinds that people bring."""

import copy

import pytest

torch = pytest.importorskip("torch")

from torch import nn

from pycudnn.torch import explain
from tests.support.command import command
from tests.support.explaining import UNet, assert_names_the_planted_copy
from tests.support.frontend import serving

pytestmark = [pytest.mark.gpu, pytest.mark.quick]


@pytest.fixture(autouse=True)
def on_cuda(request):
    request.getfixturevalue("torch")
    with serving("cuda"):
        yield


def assert_times_every_layer(report, model):
    names = {name for name, each in model.named_modules() if isinstance(each, nn.Conv2d | nn.BatchNorm2d)}
    assert {each.name for each in report.layers} == names
    assert all(each.torch_us > 0 and each.pycudnn_us > 0 and each.floor_us > 0 for each in report.layers)
    assert any(each.algorithm != "torch" for each in report.layers)
    assert min(report.eager_us, report.enabled_us) > 0


def test_it_names_the_copy_that_was_planted_in_a_unet(tmp_path):
    model = UNet(64, is_planted=True).cuda()
    x = torch.randn(8, 64, 64, 64, device="cuda").contiguous(memory_format=torch.channels_last)
    before = copy.deepcopy(model.state_dict()), torch.cuda.get_rng_state()
    with torch.autocast("cuda", torch.bfloat16):
        report = explain(model, x)
    torch.testing.assert_close((model.state_dict(), torch.cuda.get_rng_state()), before, rtol=0, atol=0)
    assert_times_every_layer(report, model)
    assert all(each.backward_algorithm for each in report.layers)
    assert_names_the_planted_copy(report)
    assert report.layout_changes[0].cost_us > 0
    report.save(path := tmp_path / "step.json")
    assert command("diff", path, path).status == 0


def test_a_transformers_model_takes_keywords():
    transformers = pytest.importorskip("transformers")
    config = transformers.ConvNextConfig(num_stages=1, hidden_sizes=[64], depths=[2], num_labels=3)
    model = transformers.ConvNextForImageClassification(config).cuda().train()
    images, labels = torch.randn(8, 3, 128, 128, device="cuda"), torch.zeros(8, dtype=torch.long, device="cuda")
    report = explain(model, pixel_values=images, labels=labels)
    assert_times_every_layer(report, model)
    assert all(each.backward_algorithm for each in report.layers)


@pytest.mark.parametrize("is_training", [False, True])
def test_a_detector_takes_a_list_of_images(is_training):
    detection = pytest.importorskip("torchvision.models.detection")
    backbone = nn.Sequential(nn.Conv2d(3, 32, 4, 4), nn.ReLU(), nn.Conv2d(32, 32, 3, 2, 1))
    backbone.out_channels = 32
    anchors = detection.rpn.AnchorGenerator(((32, 64),), ((1.0,),))
    model = detection.FasterRCNN(backbone, 3, min_size=128, max_size=192, rpn_anchor_generator=anchors)
    images = [torch.rand(3, 100, 140, device="cuda"), torch.rand(3, 120, 90, device="cuda")]
    target = {"boxes": torch.tensor([[5.0, 5, 60, 70]]).cuda(), "labels": torch.tensor([1]).cuda()}
    report = explain(model.cuda().train(is_training), images, [target, target] if is_training else None)
    assert_times_every_layer(report, model)
    assert report.has_backward == is_training
