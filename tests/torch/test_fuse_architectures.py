"""`fuse` on public architectures. tools/bench/fusion_sweep.py checks many more."""

import itertools

import pytest

torch = pytest.importorskip("torch")

from torch import nn

import pycudnn.torch
from tools.bench import fusion_sweep


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """On the CPU, torch computes the layers here. The reference would take minutes."""
    if request.param == "cuda":
        request.getfixturevalue("torch")
    return request.param


@pytest.mark.quick_when(name="timm/lcnet_050", device="cuda")
@pytest.mark.parametrize(
    "name", ["timm/lcnet_050", "transformers/DetrForObjectDetection", "transformers/ResNetForImageClassification"]
)
def test_every_norm_is_folded_and_another_size_is_right(device, name):
    pytest.importorskip(name.partition("/")[0])
    verdict = fusion_sweep.check(name, device)
    assert verdict.passes, str(verdict)
    assert verdict.norms > 10


def test_timm_finds_the_models_configuration():
    timm = pytest.importorskip("timm")
    model = timm.create_model("resnet18.a1_in1k").eval()
    fused = pycudnn.torch.fuse(model, torch.randn(2, 3, 64, 64))
    assert timm.data.resolve_model_data_config(fused) == timm.data.resolve_model_data_config(model)


class _Residual(nn.Module):
    def __init__(self, narrow, wide):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(narrow, wide, 3, wide // narrow, 1, bias=False), nn.BatchNorm2d(wide)
        self.conv2, self.bn2 = nn.Conv2d(wide, wide, 3, 1, 1, bias=False), nn.BatchNorm2d(wide)
        shortcut = (nn.Conv2d(narrow, wide, 1, 2, bias=False), nn.BatchNorm2d(wide)) if wide > narrow else ()
        self.downsample = nn.Sequential(*shortcut)

    def forward(self, x):
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.downsample(x)).relu()


def _resnet18():
    """Its layers have timm's names. timm itself needs torchvision, which has no build for every torch."""
    model = nn.Sequential()
    model.conv1, model.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
    model.act1, model.maxpool = nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    for index, (narrow, wide) in enumerate(itertools.pairwise((64, 64, 128, 256, 512)), 1):
        model.add_module(f"layer{index}", nn.Sequential(_Residual(narrow, wide), _Residual(wide, wide)))
    model.pool, model.flatten, model.fc = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000)
    return model.eval()


def test_pretrained_weights_are_folded_in_float32_and_float16():
    hub, safetensors = pytest.importorskip("huggingface_hub"), pytest.importorskip("safetensors.torch")
    try:
        state = safetensors.load_file(hub.hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    except OSError as error:
        pytest.skip(f"needs the model hub: {error}")
    torch.manual_seed(0)
    (model := _resnet18()).load_state_dict(state)
    fused, images = pycudnn.torch.fuse(model, torch.randn(2, 3, 64, 64)), torch.randn(3, 3, 80, 48)
    with torch.inference_mode():
        exact = model(images)
        torch.testing.assert_close(fused(images), exact, rtol=1e-4, atol=1e-4)
        ours, theirs = (each.half()(images.half()) for each in (fused, model))
    assert (ours - exact).norm() <= 1.5 * (theirs - exact).norm()
    assert str(fused).startswith("FusedModel with 20 fusions: 20 batch norms, 8 residuals, 17 activations\n")
