"""Public architectures with random weights, and two calls to each that differ in batch and size."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch


class Architecture(NamedTuple):
    build: Callable[[], Any]
    # Gives the keywords of the first call, 0, or of the second, 1.
    keywords: Callable[[int], dict[str, Any]]


def _tensor(name: str, first: tuple[int, ...], second: tuple[int, ...]) -> Callable[[int], dict[str, Any]]:
    return lambda call: {name: torch.randn((first, second)[call])}


def _images(name: str) -> Callable[[int], dict[str, Any]]:
    return _tensor(name, (2, 3, 128, 128), (3, 3, 192, 160))


def _list_of_images(call: int) -> dict[str, Any]:
    return {"images": list(torch.rand(((2, 3, 128, 128), (3, 3, 192, 160))[call]))}


def _timm(name: str) -> Any:
    import timm

    return timm.create_model(name)


def _torchvision(name: str, **keywords: Any) -> Any:
    import torchvision

    return torchvision.models.get_model(name, **keywords)


def _detector(name: str) -> Any:
    """Only a pretrained detector comes with frozen batch norms."""
    from torchvision.models import detection
    from torchvision.ops import FrozenBatchNorm2d

    backbone = partial(
        detection.backbone_utils.resnet_fpn_backbone,
        backbone_name="resnet18",
        weights=None,
        norm_layer=FrozenBatchNorm2d,
        trainable_layers=5,
    )
    proposals = {"rpn_post_nms_top_n_test": 20} if "RCNN" in name else {"score_thresh": 0.0, "topk_candidates": 20}
    return getattr(detection, name)(backbone(), num_classes=3, min_size=128, max_size=256, **proposals)


def _transformers(name: str, **settings: Any) -> Any:
    import transformers

    kind = getattr(transformers, name)
    if backbone := settings.pop("resnet_stages", None):
        settings["backbone_config"] = transformers.ResNetConfig(depths=[1, 1, 1, 1], out_features=backbone)
    return kind(kind.config_class(**settings))


_TIMM = (
    *("resnet18", "resnet26d", "resnext26ts", "seresnet18", "resnest14d", "skresnet18", "resnetblur18", "regnety_002"),
    *("mobilenetv2_050", "mobilenetv3_small_050", "mobilenetv4_conv_small", "tf_efficientnet_lite0", "lcnet_050"),
    *("ghostnet_050", "repvgg_a0", "cs3darknet_s", "darknet17", "ese_vovnet19b_dw", "dla34", "convnext_atto"),
    *("nf_resnet26", "mobilevit_xxs", "vgg11_bn", "hgnetv2_b0"),
)
_TORCHVISION = ("resnet34", "shufflenet_v2_x0_5", "squeezenet1_1", "mnasnet0_5", "efficientnet_b0")
# With the name of each one's argument.
_SEGMENTERS = {"lraspp_mobilenet_v3_large": "input", "deeplabv3_mobilenet_v3_large": "x", "fcn_resnet50": "x"}
_STAGES = ["stage1", "stage2", "stage3", "stage4"]
_PIXELS = _images("pixel_values")
_SOUND = _tensor("input_values", (2, 4000), (3, 5200))
_TRANSFORMERS: dict[str, tuple[dict[str, Any], Callable[[int], dict[str, Any]]]] = {
    "DetrForObjectDetection": ({"resnet_stages": _STAGES[3:], "encoder_layers": 1, "decoder_layers": 1}, _PIXELS),
    "UperNetForSemanticSegmentation": (
        {"resnet_stages": _STAGES, "hidden_size": 64, "use_auxiliary_head": False},
        _PIXELS,
    ),
    "SegformerForSemanticSegmentation": ({"depths": [1, 1, 1, 1]}, _PIXELS),
    "ResNetForImageClassification": ({"depths": [1, 1, 1, 1]}, _PIXELS),
    "MobileNetV1ForImageClassification": ({"depth_multiplier": 0.25}, _PIXELS),
    "Wav2Vec2Model": ({"num_hidden_layers": 1}, _SOUND),
    "Wav2Vec2ConformerModel": ({"num_hidden_layers": 1}, _SOUND),
    "SpeechT5HifiGan": ({"upsample_initial_channel": 64}, _tensor("spectrogram", (2, 12, 80), (3, 17, 80))),
}

ARCHITECTURES = {
    **{
        f"torchvision/{name}": Architecture(partial(_detector, name), _list_of_images)
        for name in ("FasterRCNN", "MaskRCNN", "RetinaNet")
    },
    **{
        f"transformers/{name}": Architecture(partial(_transformers, name, **settings), keywords)
        for name, (settings, keywords) in _TRANSFORMERS.items()
    },
    **{
        f"torchvision/{name}": Architecture(partial(_torchvision, name, weights_backbone=None), _images(argument))
        for name, argument in _SEGMENTERS.items()
    },
    **{f"torchvision/{name}": Architecture(partial(_torchvision, name), _images("x")) for name in _TORCHVISION},
    "torchvision/r3d_18": Architecture(
        partial(_torchvision, "r3d_18"), _tensor("x", (2, 3, 12, 32, 32), (3, 3, 16, 48, 40))
    ),
    **{f"timm/{name}": Architecture(partial(_timm, name), _images("x")) for name in _TIMM},
}
